"""`test`: chooses the test areas, runs them in the images that it is given, and reports."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.commands.environment import AnnotationStyle, Environment
from kiln.commands.options import BuildOptions
from kiln.errors import InputError, hints
from kiln.files import write_text
from kiln.stack.loaded import LoadedStack
from kiln.stack.model import Benchmark, Runnable, Tests
from kiln.stack.validation import TEST
from kiln.testing.against import ImageComparison
from kiln.testing.areas import (
    AreaRunner,
    Changes,
    Choice,
    Shard,
    choose_areas,
    named_areas,
    run_shards,
    with_arguments,
)
from kiln.testing.sandbox import Gpus
from kiln.testing.verdict import Verdict

_JUNIT, _SUMMARY, RUNS = "junit.xml", "summary.md", "runs"

# Gets a run's images into a container engine: the one under test, and then that of `--against`.
OpenRunners = Callable[["TestRun"], AbstractAsyncContextManager[Sequence[AreaRunner]]]


@dataclass(frozen=True)
class TestOptions:
    areas: Sequence[str] = ()
    shard: int | None = None
    everything: bool = False
    base: str | None = None
    gpus: str | None = None
    image: str | None = None
    against: str | None = None
    max_broken: int = 0
    arguments: Sequence[str] = ()


class TestRun:
    """One run of the tests. `build` is for the test image, and `out` gets the results."""

    def __init__(
        self,
        env: Environment,
        loaded: LoadedStack,
        build: BuildOptions,
        options: TestOptions,
        out: Path,
    ) -> None:
        self.env, self.loaded, self.options, self.out = env, loaded, options, out
        self.build = replace(build, target=TEST, annotate=False)
        self._annotates = build.annotate
        self.tests = loaded.stack.tests or Tests()
        if not (self.tests.areas or (options.against and self.tests.benchmarks)):
            raise InputError("the stack has no test areas", "Add tests.areas: see docs/testing.md.")
        self.gpus = Gpus.parse(options.gpus, loaded.toolchain.backend) if options.gpus else None
        self.choices = list(map(self._if_possible, self._wanted()))
        self.shards = self._shards()
        self.benchmarks: dict[str, Benchmark] = {}
        if options.against and not options.areas:
            every = self.tests.benchmarks.items()
            self.benchmarks = {name: spec for name, spec in every if self.gpus or not spec.gpus}

    @property
    def variables(self) -> dict[str, str]:
        """The variables that every test command gets."""
        return {"KILN_VARIANT": self.loaded.variant, "KILN_BACKEND": self.loaded.toolchain.backend}

    async def run(self, open_runners: OpenRunners) -> Verdict:
        for name, spec in (*((s.area, s.spec) for s in self.shards), *self.benchmarks.items()):
            self._require(name, spec)
        _clear(self.out)
        title = f"{self.loaded.stack.name} {self.loaded.variant} on {self.loaded.platform}"
        verdict = Verdict(title, self.choices)
        if self.shards or self.benchmarks:
            async with open_runners(self) as runners:
                verdict = await self._run_in(runners, verdict)
        write_text(self.out / _JUNIT, verdict.junit())
        write_text(self.out / _SUMMARY, verdict.markdown())
        if self._annotates:
            styles: dict[str, AnnotationStyle] = {"failed": "error", "failed softly": "warning"}
            style = styles.get(verdict.status, "success")
            self.env.annotate(verdict.markdown(), style, f"tests {title}")
        return verdict

    def _wanted(self) -> list[Choice]:
        options = self.options
        if options.areas:
            return named_areas(self.tests.areas, options.areas)
        if options.everything or (options.against and not options.base):
            return choose_areas(self.tests, Changes(everything="all were asked for"))
        return choose_areas(self.tests, self.env.changes(self.loaded, options.base))

    def _if_possible(self, choice: Choice) -> Choice:
        if not choice.runs or self.gpus or not self.tests.areas[choice.area].gpus:
            return choice
        if self.options.areas:
            raise InputError(f'"{choice.area}" needs a GPU', hints().pass_gpus())
        return Choice(choice.area, False, f"it needs a GPU{hints().without_gpus()}")

    def _shards(self) -> list[Shard]:
        areas = {each.area: self.tests.areas[each.area] for each in self.choices if each.runs}
        areas = {name: with_arguments(spec, self.options.arguments) for name, spec in areas.items()}
        shards = [Shard(name, spec, n) for name, spec in areas.items() for n in range(spec.shards)]
        if (only := self.options.shard) is None:
            return shards
        if len(self.options.areas) != 1 or only >= len(shards):
            raise InputError(
                f"--shard {only} is not a shard of one area",
                "Name one with --area. Its shards are counted from 0.",
            )
        return [shards[only]]

    def _require(self, name: str, spec: Runnable) -> None:
        if self.gpus:
            self.gpus.require(name, spec.gpus)
        for secret in spec.secrets:
            if secret not in self.build.secrets:
                raise InputError(f'"{name}" needs the secret {secret}', hints().pass_secret(secret))

    async def _run_in(self, runners: Sequence[AreaRunner], verdict: Verdict) -> Verdict:
        runs, options, say = self.out / RUNS, self.options, self.env.say
        if not options.against:
            return replace(verdict, outcomes=await run_shards(runners[0], self.shards, runs, say))
        here = await run_shards(runners[0], self.shards, runs / "here", say)
        say(f"The same in {options.against}")
        there = await run_shards(runners[1], self.shards, runs / "there", say)
        comparison = ImageComparison(options.against, options.max_broken)
        comparison.add_tests(here, there)
        for name in () if options.areas else self.tests.benchmarks:
            if name not in self.benchmarks:
                comparison.notes.append(f"{name} was not run: it needs --gpus.")
        await comparison.add_benchmarks((runners[0], runners[1]), self.benchmarks, runs, say)
        return replace(verdict, outcomes=here, comparison=comparison)


def _clear(out: Path) -> None:
    """Removes the results of an earlier run. Their .gitignore marks them as kiln's."""
    marker, text = out / RUNS / ".gitignore", "# kiln test writes this folder.\n*\n"
    is_ours = marker.is_file() and marker.read_text(errors="replace") == text
    for name in (_JUNIT, _SUMMARY, RUNS):
        if (out / name).exists() and not is_ours:
            raise InputError(f"{out / name} is not from kiln test", "Choose another --out.")
    for name in (_JUNIT, _SUMMARY):
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(out / RUNS, ignore_errors=True)
    write_text(marker, text)
