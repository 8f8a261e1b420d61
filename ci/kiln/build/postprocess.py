"""Takes what a container built through the gates, and makes the wheel that is stored of it."""

from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kiln.binaries import contents
from kiln.binaries.library import Library
from kiln.build.context import Context
from kiln.build.results import Results, libraries_in
from kiln.builders.protocol import Task
from kiln.errors import InputError, KilnError
from kiln.gates import wheel as gates
from kiln.gates.leaks import Secrets
from kiln.plan.steps import PREFIX_FILE, BuildStep
from kiln.store.protocol import Entry
from kiln.wheels import tags, verbatim
from kiln.wheels.stamp import TAG_WARNING, stamp

Report = dict[str, Any]


class PostProcessor:
    """Its functions block, and each returns the report to store with the output."""

    def __init__(self, results: Results, context: Context) -> None:
        self._results = results
        self._plan = results.plan
        self._warn = context.progress.warn
        self._secrets = Secrets.of(context.fetcher.settings)

    def recheck(self, only: Collection[str] | None = None) -> None:
        """Check stored outputs against the current limits, which are in no key."""
        results = self._results
        for step in (s for s in self._plan.build_steps if only is None or s.name in only):
            if record := results.records.get(step.name):
                gates.check_libraries(self._plan, step, libraries_in(record.report))
            if wheel := results.wheels.get(step.name):
                gates.check_wheel(self._plan, step, wheel)

    def finish(self, step: BuildStep, task: Task, report: Report) -> Report:
        """Gate the output in `task.out`, and stamp it there if the step says so."""
        if step.output != "wheels":
            return report | {"libraries": list(map(asdict, self._check_files(step, task.out)))}
        (wheel,) = task.out.glob("wheels/*")
        if step.placeholders:
            verbatim.check_unstamped(wheel, step.placeholders)
        libraries = self._inspect(step, wheel, [])
        if step.stamp:
            wheel = wheel.rename(task.folder / wheel.name)
            return self._stamp(step, wheel, libraries, task, report)
        if step.prebuilt:
            gates.check_wheel(self._plan, step, wheel)
            report = report | {"warnings": gates.check_libraries(self._plan, step, libraries)}
            for warning in report["warnings"]:
                self._warn(f"{step.name}: {warning}")
        return report | {"libraries": list(map(asdict, libraries))}

    def fill(self, step: BuildStep, unstamped: Entry, task: Task, report: Report) -> Report:
        """Make the step's wheel in `task.out`, from its unstamped wheel."""
        (name,) = unstamped.record.files
        wheel, filled = unstamped.folder / name, set[str]()
        if step.verbatim:
            wheel = task.folder / wheel.name
            filled = verbatim.fill(unstamped.folder / name, task.verbatim, step.verbatim, wheel)
        libraries = self._inspect(step, wheel, libraries_in(report), filled)
        report = report | {"verbatim_files": sorted(filled)}
        return self._stamp(step, wheel, libraries, task, report)

    def _check_files(self, step: BuildStep, out: Path) -> list[Library]:
        for path in filter(Path.is_file, sorted((out / step.output).rglob("*"))):
            with path.open("rb") as stream:
                self._secrets.refuse_in(stream, f'{path.name} of "{step.name}"')
        if step.prefix:
            libraries = _built(step, lambda: contents.of_tar(out / PREFIX_FILE))
        else:
            libraries = _built(step, lambda: contents.of_folder(out / "files"))
        gates.check_libraries(self._plan, step, libraries)
        return libraries

    def _inspect(
        self,
        step: BuildStep,
        wheel: Path,
        known: list[Library],
        only: Collection[str] | None = None,
    ) -> list[Library]:
        libraries = known + _built(step, lambda: contents.of_wheel(wheel, only))
        gates.check_libraries(self._plan, step, libraries)
        gates.check_for_secrets(wheel, self._secrets, only)
        return libraries

    def _stamp(
        self, step: BuildStep, wheel: Path, libraries: list[Library], task: Task, report: Report
    ) -> Report:
        assert step.stamp is not None
        wheels, records, warnings = self._results.wheels, self._results.records, list[str]()
        pinned = [wheels[name] for name in step.pins]
        held = [each for name in step.pins for each in libraries_in(records[name].report)]
        out = task.out / "wheels"
        wheel = stamp(
            wheel,
            libraries,
            step.stamp,
            step.content_key,
            pinned,
            tags.names_of(held),
            out,
            warnings.append,
        )
        for warning in warnings:
            self._warn(f"{step.name}: {warning}")
        gates.check_wheel(self._plan, step, wheel)
        earlier = [w for w in report.get("warnings", []) if not w.startswith(TAG_WARNING)]
        return report | {
            "libraries": list(map(asdict, libraries)),
            "warnings": list(dict.fromkeys([*earlier, *warnings])),
        }


def _built(step: BuildStep, read: Callable[[], list[Library]]) -> list[Library]:
    """A file that a build made unreadable is a failed check, and not bad input."""
    try:
        return read()
    except InputError as error:
        raise KilnError(
            f'"{step.name}": {error.cause}', "Fix the part of the build that makes that file."
        ) from None
