"""Takes one build step from its sources to the store: container, gates and stamp."""

import json
import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from kiln.builders.protocol import Task
from kiln.errors import KilnError, hints
from kiln.execute import named_refs, needs, refused
from kiln.execute.context import Context
from kiln.execute.lookup import reads_key
from kiln.execute.postprocess import PostProcessor, Report
from kiln.execute.results import Results
from kiln.execute.storing import new_record, packages_digest, store_in_thread, take_report
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.report import failure
from kiln.sources.kinds import FolderSource
from kiln.stack.fields import PLATFORMS
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread
from kiln.wheels import rewrite

# A container ends itself at its timeout, with a whole log. This much later, kiln stops waiting.
_GRACE_SECONDS = 60
_OF_COMPILERS = ("sccache", "jobs", "hip", "uncached")


class _VerbatimReadError(Exception):
    """The container's build read these placeholders, so it made nothing."""

    def __init__(self, names: list[str]) -> None:
        self.names = names


class Compiler:
    def __init__(self, results: Results, context: Context) -> None:
        self._plan, self._results, self._context = results.plan, results, context
        self._postprocessor = PostProcessor(results, context)
        # Known once the toolchain is there, which every step that compiles waits for.
        self.toolchain: ImageRecipe | None = None
        # Set when the image store holds the toolchain, which goes on beside the first compilers.
        self.toolchain_stored = anyio.Event()
        self.built_before: Collection[str] = ()

    def needs_container(self, step: BuildStep) -> bool:
        results = self._results
        is_spared = step.name in results.unstamped or step.name in results.compiled
        is_spared |= step.name == "engine" and results.without_kernels is not None
        return step.name in results.reasons and not (step.prebuilt or is_spared)

    async def recheck(self, step: BuildStep) -> None:
        await named_refs.recheck(step, self._results.records[step.name], self._context)
        try:
            await in_thread(self._postprocessor.recheck, [step.name])
        except KilnError as error:
            if entry := self._results.entries.get(step.name):
                await self._set_aside(error, step, entry.folder)
            raise

    async def fetch(self, step: BuildStep, task: Task) -> None:
        fetcher = self._context.fetcher
        if step.prebuilt:
            await fetcher.fetch(step.source, task.out / "wheels")
            # The download was held to that hash.
            task.hashes[f"wheels/{next(task.out.glob('wheels/*')).name}"] = step.source.pin
        if self.needs_container(step):
            for warning in await fetcher.fetch_all((step.unstamped or step).sources, task.source):
                self._context.progress.warn(warning)
        if step.verbatim and isinstance(step.source, FolderSource):
            await in_thread(step.source.verbatim_files.copy_to, task.verbatim)

    async def build(
        self, step: BuildStep, task: Task, await_pins: Callable[[], Awaitable[None]]
    ) -> Entry:
        """`await_pins` is called between the container and the stamp of an unstamped wheel."""
        try:
            return await self._build(step, task, await_pins)
        except _VerbatimReadError as error:
            names = error.names
        context, report = self._context, {"verbatim_read": names}
        record = Record(
            step=f"{step.name}-reads", builder=context.builder.name, seconds=0, inputs={}
        )
        note = Entry(record.model_copy(update={"report": report}), context.work)
        await in_thread(
            context.stores.put, reads_key(step), note, context.work, context.progress.warn
        )
        more = f" and {len(names) - 1} more" if names[1:] else ""
        context.progress.say(
            f"note: {step.name}: its build reads {names[0]}{more}, so it runs again with the real "
            "files. To save the first run, take them out of the source's `verbatim`."
        )
        step = self._plan.steps[step.name] = step.reading(names)
        (task := replace(task, folder=task.folder / "again")).folder.mkdir()
        await self.fetch(step, task)
        return await self.build(step, task, await_pins)

    async def _build(
        self, step: BuildStep, task: Task, await_pins: Callable[[], Awaitable[None]]
    ) -> Entry:
        started = time.monotonic()
        if step.prebuilt:
            return await self._finish(step, task, started, Report(), keep_refused=False)
        results = self._results
        bare = results.without_kernels if step.name == "engine" else None
        if kept := results.unstamped.get(step.name) or results.compiled.get(step.name) or bare:
            await named_refs.recheck(step, kept.record, self._context)
        if step.unstamped is None:
            return await self._compile(step, task, started)
        if unstamped := self._results.unstamped.get(step.name):
            report = _without_compilers(unstamped.record)
        else:
            unstamped = await self._compile(step.unstamped, task, started)
            report, took = unstamped.record.report, time.monotonic() - started
            await await_pins()
            started = time.monotonic() - took
        try:
            fill = self._postprocessor.fill
            report = await in_thread(fill, step, unstamped, task, report)
        except KilnError as error:
            await self._set_aside(error, step, task.out if task.out.exists() else unstamped.folder)
            raise
        toolchain = unstamped.record.toolchain
        record = new_record(step, self._context, started, report=report, toolchain=toolchain)
        like = step.unstamped.key, unstamped
        return await store_in_thread(
            self._plan, step, record, task.out, self._context, hashes=task.hashes, like=like
        )

    async def _compile(self, step: BuildStep, task: Task, started: float) -> Entry:
        if earlier := self._results.compiled.get(step.name):
            return await self._judge_again(step, task, earlier)
        has_kernels, context = "kernels" in step.sees, self._context
        if has_kernels and (bare := self._results.without_kernels):
            report, toolchain = _without_compilers(bare.record), bare.record.toolchain
            await in_thread(refused.link_files, bare.folder, task.out)
        else:
            report, toolchain = await self._run_container(step.contained, task)
        if has_kernels:
            if step.contained is not step and not self._results.without_kernels:
                record = new_record(
                    step.contained, context, started, report=report, toolchain=toolchain
                )
                await self._keep_without_kernels(step.contained, record, task)
            report = report | {"kernel_files": await in_thread(self._add_kernels, task)}
        return await self._finish(step, task, started, report, toolchain=toolchain)

    async def _keep_without_kernels(self, step: BuildStep, record: Record, task: Task) -> None:
        """So that new kernels start no container for the engine. The gates judge it with those."""
        try:
            await in_thread(refused.refuse_secrets, task.out, self._context)
        except KilnError:
            return
        folder = await in_thread(refused.link_files, task.out, task.folder / "without-kernels")
        await store_in_thread(self._plan, step, record, folder, self._context)

    def _add_kernels(self, task: Task) -> list[str]:
        (wheel,) = task.out.glob("wheels/*")
        wheel = wheel.rename(task.folder / wheel.name)
        files, machine = self._results.entries["kernels"].folder, PLATFORMS[self._plan.platform]
        return rewrite.add_kernels(wheel, files / "files", machine, task.out / "wheels")[1]

    async def _run_container(self, step: BuildStep, task: Task) -> tuple[Report, str | None]:
        """Returns its report, and the digest of its toolchain."""
        task = await in_thread(needs.lay_out, step, task, self._results, self._context)
        assert self.toolchain is not None
        with anyio.move_on_after(step.timeout and step.timeout + _GRACE_SECONDS) as scope:
            await self._context.builder.run(step.on(self.toolchain), task)
        if scope.cancelled_caught and step.timeout:
            raise failure.timed_out(f'step "{step.name}"', step.timeout, task.log)
        shutil.move(task.out / "build.log", task.log)
        if read := json.loads((task.out / "report.json").read_bytes()).get("verbatim_read"):
            raise _VerbatimReadError(read)
        ran_before = step.name in self.built_before
        report = take_report(step, task.out, self._context, ran_before=ran_before)
        await self.toolchain_stored.wait()
        image = self._results.images.get("toolchain")
        return report, image.digest if image else packages_digest(report)

    async def _judge_again(self, step: BuildStep, task: Task, earlier: Entry) -> Entry:
        record = earlier.record
        await in_thread(refused.link_files, earlier.folder, task.out)
        started, report = time.monotonic() - record.seconds, _without_compilers(record)
        try:
            entry = await self._finish(
                step, task, started, report, keep_refused=False, toolchain=record.toolchain
            )
        except KilnError as error:
            error.next_step += hints().force(step.name)
            raise
        await in_thread(self._context.stores.own.discard, refused.key_of(step))
        return entry

    async def _finish(
        self,
        step: BuildStep,
        task: Task,
        started: float,
        report: Report,
        *,
        keep_refused: bool = True,
        **facts: Any,
    ) -> Entry:
        """Gate, stamp and store `task.out`. `keep_refused` stores it even if a gate refuses it."""
        context = self._context
        as_built = await in_thread(refused.link_files, task.out, task.folder / "as-built")
        try:
            passed = await in_thread(self._postprocessor.finish, step, task, report)
        except KilnError as error:
            record = new_record(step, context, started, report=report, **facts)
            await self._set_aside(error, step, as_built, record if keep_refused else None)
            raise
        record = new_record(step, context, started, report=passed, **facts)
        return await store_in_thread(
            self._plan, step, record, task.out, context, hashes=task.hashes
        )

    async def _set_aside(
        self, error: KilnError, step: BuildStep, output: Path, record: Record | None = None
    ) -> None:
        await in_thread(refused.set_aside, error, step, output, self._context, record)


def _without_compilers(record: Record) -> Report:
    """The report of an output, for a build in which no compiler ran."""
    return {key: value for key, value in record.report.items() if key not in _OF_COMPILERS}
