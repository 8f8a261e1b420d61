"""Takes what a container built through the gates, and makes the wheel that is stored of it."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kiln.binaries import library
from kiln.binaries.library import Library
from kiln.builders.protocol import Task
from kiln.checks import installed
from kiln.checks import wheel as gates
from kiln.checks.leaks import Secrets
from kiln.checks.wheel import check_native_cpu, unmatched_patterns
from kiln.errors import InputError, KilnError
from kiln.execute.context import Context
from kiln.execute.lookup import entry_of
from kiln.execute.results import Results, libraries_in
from kiln.plan.steps import PREFIX_FILE, BuildStep, Plan
from kiln.stack.fields import PLATFORMS
from kiln.store.directory import DirectoryStore
from kiln.store.protocol import Entry
from kiln.wheels import linking, metadata, rewrite, tags
from kiln.wheels.stamp import TAG_WARNING, stamp

Report = dict[str, Any]


class PostProcessor:
    """Its functions block, and each returns the report to store with the output."""

    def __init__(self, results: Results, context: Context) -> None:
        self._results, self._context = results, context
        self._plan = results.plan
        self._warn = context.progress.warn
        self._secrets = Secrets.of(context.fetcher.settings)
        self._shared_as = shared_as(self._plan, context)

    def recheck(self, only: Collection[str] | None = None) -> None:
        """Check stored outputs against the current limits, which are in no key."""
        results = self._results
        for step in (s for s in self._plan.build_steps if only is None or s.name in only):
            if record := results.records.get(step.name):
                libraries = libraries_in(record.report)
                gates.check_libraries(self._plan, step, libraries)
                self._judge(step, record.report, libraries)
            if wheel := results.outlines.get(step.name):
                if results.records[step.name].size > (self._plan.checks.wheel_size or math.inf):
                    wheel = self._wheel(step.name)
                gates.check_wheel(self._plan, step, wheel)

    def finish(self, step: BuildStep, task: Task, report: Report) -> Report:
        """Gate the output in `task.out`, and stamp it there if the step says so."""
        if step.output != "wheels":
            libraries = self._check_files(step, task.out)
            self._judge(step, report, libraries)
            return report | {"libraries": [each.document() for each in libraries]}
        (wheel,) = task.out.glob("wheels/*")
        if step.placeholders:
            rewrite.check_placeholders(wheel, step.placeholders)
        libraries = self._inspect(step, wheel, [])
        report = report | self._findings(step, wheel, libraries)
        self._judge(step, report, libraries, say=step is self._plan.steps[step.name])
        if step.stamp:
            wheel = wheel.rename(task.folder / wheel.name)
            return self._stamp(step, wheel, libraries, task, report)
        if step.prebuilt:
            gates.check_wheel(self._plan, step, wheel)
            report = report | {"warnings": gates.check_libraries(self._plan, step, libraries)}
            for warning in report["warnings"]:
                self._warn(f"{step.name}: {warning}")
        return report | {"libraries": [each.document() for each in libraries]}

    def fill(self, step: BuildStep, unstamped: Entry, task: Task, report: Report) -> Report:
        """Make the step's wheel in `task.out`, from its unstamped wheel."""
        (name,) = unstamped.record.files
        wheel, filled = unstamped.folder / name, set[str]()
        if step.verbatim:
            wheel = task.folder / wheel.name
            filled = rewrite.fill_verbatim(
                unstamped.folder / name, task.verbatim, step.verbatim, wheel
            )
        libraries = self._inspect(step, wheel, libraries_in(report), filled)
        self._judge(step, report, libraries)
        # These get a layer of their own, which an edit to a verbatim file leaves as it is.
        apart = {*report.get("kernel_files", []), *(e.path for e in libraries if step.verbatim)}
        names = rewrite.kernels_in_package(wheel, apart - filled)
        report = report | {"verbatim_files": sorted(filled), "kernel_files": names}
        report["kernels_hash"] = rewrite.kernels_hash(wheel, names)
        return self._stamp(step, wheel, libraries, task, report)

    def _findings(self, step: BuildStep, wheel: Path, libraries: list[Library]) -> Report:
        """What is measured once, and judged in every build by the stack of that day."""
        results, machine = self._results, PLATFORMS[self._plan.platform]
        own = [each for each in libraries if each.machine == machine]
        seen = {name: results.libraries(name) for name in results.outlines if name in step.sees}
        needed = {name for each in own for name in each.needed}
        # Their symbols are read only if it links to one of their libraries.
        is_linked = any(needed & {*each.names} for held in seen.values() for each in held)
        others = {self._wheel(n) if is_linked else results.outlines[n]: seen[n] for n in seen}
        found: Report = {"unloadable": list(map(asdict, linking.problems(wheel, own, others)))}
        if "kernels" in step.sees:
            found["native_kernels"] = results.records["kernels"].report.get("native", [])
        return {name: value for name, value in found.items() if value}

    def _wheel(self, name: str) -> Path:
        entry_of(name, self._results, self._context)
        return self._results.wheels[name]

    def _judge(
        self,
        step: BuildStep,
        report: Mapping[str, Any],
        libraries: list[Library],
        *,
        say: bool = True,
    ) -> None:
        compiles = report.get("native", [])
        # The kernels' own step warns of theirs, but a store may hold only the engine's wheel.
        check_native_cpu(step, report.get("native_kernels", []), self._shared_as)
        warnings = check_native_cpu(step, compiles, self._shared_as)
        found = (linking.Problem(**each) for each in report.get("unloadable", []))
        problems = installed.unexcused(found, step.optional_libraries)
        # Nobody here can mend a vendor's wheel. The image's check has the last word on it.
        installed.refuse_unloadable(
            step.name, [e for e in problems if e.is_certain and not step.prebuilt]
        )
        tried = (linking.Problem(*each) for each in report.get("load_failures", []))
        installed.refuse_unloadable(step.name, installed.unexcused(tried, step.optional_libraries))
        warnings += [
            f"{each}. {installed.LOADING_OVERRIDE}".removesuffix(".") for each in problems[:5]
        ]
        warnings += unmatched_patterns(step, libraries)
        for warning in warnings if say else ():
            self._warn(f"{step.name}: {warning}")

    def _check_files(self, step: BuildStep, out: Path) -> list[Library]:
        for path in filter(Path.is_file, sorted((out / step.output).rglob("*"))):
            with path.open("rb") as stream:
                self._secrets.refuse_in(stream, f'{path.name} of "{step.name}"')
        if step.prefix:
            libraries = _built(step, lambda: library.of_tar(out / PREFIX_FILE))
        else:
            libraries = _built(step, lambda: library.of_folder(out / "files"))
        gates.check_libraries(self._plan, step, libraries)
        return libraries

    def _inspect(
        self,
        step: BuildStep,
        wheel: Path,
        known: list[Library],
        only: Collection[str] | None = None,
    ) -> list[Library]:
        libraries = known + _built(step, lambda: library.of_wheel(wheel, only, linkage=not only))
        gates.check_libraries(self._plan, step, libraries)
        # Nothing of this build went into a wheel that was downloaded.
        if not step.prebuilt:
            gates.check_for_secrets(wheel, self._secrets, only)
        return libraries

    def _stamp(
        self, step: BuildStep, wheel: Path, libraries: list[Library], task: Task, report: Report
    ) -> Report:
        assert step.stamp is not None
        wheels, records, warnings = self._results.outlines, self._results.records, list[str]()
        pinned = [wheels[name] for name in step.pins]
        held = [each for name in step.pins for each in libraries_in(records[name].report)]
        out, hashes = task.out / "wheels", dict[str, str]()
        wheel = stamp(
            wheel,
            libraries,
            step.stamp,
            step.content_key,
            pinned,
            tags.names_of(held),
            out,
            warnings.append,
            hashes,
        )
        task.hashes[f"wheels/{wheel.name}"] = hashes[wheel.name]
        if step.stamp.is_engine and (problem := metadata.version_disagreement(wheel)):
            warnings.append(f"{problem}. Read it with importlib.metadata.version()")
        for warning in warnings:
            self._warn(f"{step.name}: {warning}")
        gates.check_wheel(self._plan, step, wheel)
        earlier = [w for w in report.get("warnings", []) if not w.startswith(TAG_WARNING)]
        return report | {
            "libraries": [each.document() for each in libraries],
            "warnings": list(dict.fromkeys([*earlier, *warnings])),
        }


def shared_as(plan: Plan, context: Context) -> str | None:
    """How other machines would come by this build's outputs, if they would."""
    if plan.release:
        return "a release"
    return None if isinstance(context.stores.own, DirectoryStore) else "a shared store"


def _built(step: BuildStep, read: Callable[[], list[Library]]) -> list[Library]:
    """A file that a build made unreadable is a failed check, and not bad input."""
    try:
        return read()
    except InputError as error:
        raise KilnError(
            f'"{step.name}": {error.cause}', "Fix the part of the build that makes that file."
        ) from None
