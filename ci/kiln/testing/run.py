"""`kiln test`, from the choice of areas to the reports."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from anyio import to_thread

from kiln.build import workspace
from kiln.errors import InputError
from kiln.files import write_text
from kiln.host import annotations, engines
from kiln.host.clients import host_fetcher
from kiln.host.mirrors import host_settings
from kiln.host.work import work_folder
from kiln.local.build import Job
from kiln.lock import locked_plan
from kiln.plan import test_image as planning
from kiln.plan.steps import Plan
from kiln.stack.automation import Benchmark, Run, Tests
from kiln.testing import selection, test_images
from kiln.testing.against import Comparison
from kiln.testing.areas import Shard, run_shards, with_arguments
from kiln.testing.changes import changes_of
from kiln.testing.gpus import Gpus
from kiln.testing.sandbox import Sandbox, docker_errors
from kiln.testing.selection import Changes, Choice
from kiln.testing.verdict import Verdict

JUNIT, SUMMARY, RUNS = "junit.xml", "summary.md", "runs"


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
    """`job` builds the test image, and its `out` gets the results."""

    def __init__(self, job: Job, options: TestOptions, say: Callable[[str], None]) -> None:
        self.job, self.options, self.say, self.loaded = job, options, say, job.stack
        self.tests = self.loaded.stack.tests or Tests()
        if not (self.tests.areas or (options.against and self.tests.benchmarks)):
            raise InputError("the stack has no test areas", "Add tests.areas: see docs/testing.md.")
        self.gpus = (
            Gpus.parse(options.gpus, self.loaded.toolchain.backend) if options.gpus else None
        )
        self.settings = host_settings(job.secrets)
        self.choices = list(map(self._if_possible, self._wanted()))
        self.shards = self._shards()
        self.benchmarks: dict[str, Benchmark] = {}
        if options.against and not options.areas:
            every = self.tests.benchmarks.items()
            self.benchmarks = {name: spec for name, spec in every if self.gpus or not spec.gpus}
        self._plan: Plan | None = None

    def _warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def _wanted(self) -> list[Choice]:
        options = self.options
        if options.areas:
            return selection.named(self.tests.areas, options.areas)
        if options.everything or (options.against and not options.base):
            return selection.choose(self.tests, Changes(everything="all were asked for"))
        return selection.choose(self.tests, changes_of(self.loaded, options.base, self._warn))

    def _if_possible(self, choice: Choice) -> Choice:
        if not choice.runs or self.gpus or not self.tests.areas[choice.area].gpus:
            return choice
        if self.options.areas:
            raise InputError(f'"{choice.area}" needs a GPU', "Pass --gpus all.")
        return Choice(choice.area, False, "it needs a GPU, and --gpus was not given")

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

    def _require(self, name: str, spec: Run) -> None:
        if self.gpus:
            self.gpus.require(name, spec.gpus)
        for secret in spec.secrets:
            if secret not in self.job.secrets:
                raise InputError(f'"{name}" needs the secret {secret}', f"Pass --secret {secret}.")

    async def run(self) -> Verdict:
        for name, spec in (*((s.area, s.spec) for s in self.shards), *self.benchmarks.items()):
            self._require(name, spec)
        out, loaded = self.job.out, self.loaded
        _clear(out)
        verdict = Verdict(
            f"{loaded.stack.name} {loaded.variant} on {loaded.platform}", self.choices
        )
        if self.shards or self.benchmarks:
            with work_folder() as work, docker_errors():
                async with AsyncExitStack() as images:
                    verdict = await self._run_in(await self._sandboxes(images, work), verdict)
        write_text(out / JUNIT, verdict.junit())
        write_text(out / SUMMARY, verdict.markdown())
        if self.job.annotate:
            styles: dict[str, annotations.Style] = {"failed": "error", "failed softly": "warning"}
            style = styles.get(verdict.status, "success")
            annotations.post(verdict.markdown(), style, f"tests {verdict.title}", self._warn)
        return verdict

    async def _run_in(self, sandboxes: Sequence[Sandbox], verdict: Verdict) -> Verdict:
        runs, options = self.job.out / RUNS, self.options
        if not options.against:
            return replace(
                verdict, outcomes=await run_shards(sandboxes[0], self.shards, runs, self.say)
            )
        here = await run_shards(sandboxes[0], self.shards, runs / "here", self.say)
        self.say(f"The same in {options.against}")
        there = await run_shards(sandboxes[1], self.shards, runs / "there", self.say)
        comparison = Comparison(options.against, options.max_broken)
        comparison.add_tests(here, there)
        for name in () if options.areas else self.tests.benchmarks:
            if name not in self.benchmarks:
                comparison.notes.append(f"{name} was not run: it needs --gpus.")
        await comparison.add_benchmarks(
            (sandboxes[0], sandboxes[1]), self.benchmarks, runs, self.say
        )
        return replace(verdict, outcomes=here, comparison=comparison)

    async def _sandboxes(self, images: AsyncExitStack, work: Path) -> list[Sandbox]:
        """This checkout's or the given image, and then the one to compare with."""
        client, options, loaded = engines.connect_docker(), self.options, self.loaded
        env = {"KILN_VARIANT": loaded.variant, "KILN_BACKEND": loaded.toolchain.backend}
        empty = Sandbox(
            client, "", self.settings, engines.build_network(client), self.gpus, env=env
        )

        async def given(name: str, option: str) -> Sandbox:
            image = await test_images.given(client, name, option, loaded.platform, self.say)
            sandbox, is_ours = replace(empty, image=image), test_images.has_tests(client, image)
            if not is_ours:
                adding = test_images.with_tools(
                    sandbox, await self._planned(), self.tests, work, self.say
                )
                sandbox = replace(sandbox, image=await images.enter_async_context(adding))
            if is_ours and not options.against:
                return sandbox
            files = await to_thread.run_sync(workspace.pack, planning.files(loaded), work)
            return replace(sandbox, workspace=files)

        # First, so that a wrong name is found before the build.
        other = [await given(options.against, "--against")] if options.against else []
        if options.image:
            return [await given(options.image, "--image"), *other]
        job = replace(self.job, annotate=False)
        building = test_images.built(client, job, await self._planned(), work, self.say)
        return [replace(empty, image=await images.enter_async_context(building)), *other]

    async def _planned(self) -> Plan:
        if self._plan is None:
            job, fetcher = self.job, host_fetcher(self.settings)
            self._plan = await locked_plan(
                job.stack, job.request, fetcher, self.say, frozen=job.locked
            )
        return self._plan


def _clear(out: Path) -> None:
    """Remove the results of an earlier run, which its .gitignore marks as kiln's."""
    marker, text = out / RUNS / ".gitignore", "# kiln test writes this folder.\n*\n"
    is_ours = marker.is_file() and marker.read_text(errors="replace") == text
    for name in (JUNIT, SUMMARY, RUNS):
        if (out / name).exists() and not is_ours:
            raise InputError(f"{out / name} is not from kiln test", "Choose another --out.")
    for name in (JUNIT, SUMMARY):
        (out / name).unlink(missing_ok=True)
    shutil.rmtree(out / RUNS, ignore_errors=True)
    write_text(marker, text)
