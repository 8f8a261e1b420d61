"""Runs a plan: each step as soon as its needs and the budget allow, unless a store holds it."""

import shutil
import time
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from kiln.build.assembly import Assembler
from kiln.build.budget import Budget, path_lengths
from kiln.build.context import Context
from kiln.build.image_config import normalised
from kiln.build.layers import WheelLayer, as_image
from kiln.build.lookup import look_up
from kiln.build.postprocess import PostProcessor, Report
from kiln.build.results import Results, outcome
from kiln.build.storing import packages_digest, store_output, take_report
from kiln.builders.protocol import Capacity, ContainerError, Task
from kiln.errors import InputError, KilnError
from kiln.files import link_or_copy
from kiln.gates import image as image_gates
from kiln.gates.leaks import Secrets
from kiln.oci.image import Image
from kiln.plan.pending import is_stored, pending
from kiln.plan.steps import AssemblyStep, BuildStep, ImageRecipe, ImageStep, Plan, Step
from kiln.report import failure
from kiln.report.reasons import reasons
from kiln.settings import Settings
from kiln.sources.kinds import FolderSource
from kiln.store import history
from kiln.store.history import Past
from kiln.store.protocol import Entry, Record


def require_secrets(plan: Plan, settings: Settings) -> None:
    for step in plan.build_steps:
        for name in step.secrets:
            if name not in settings.secrets:
                raise InputError(
                    f'"{step.name}" needs the secret {name}',
                    f"Pass --secret {name} to kiln build, or --secrets to dagger call.",
                )


async def run_plan(plan: Plan, context: Context) -> Results:
    await to_thread.run_sync(context.stores.own.check_writable)
    await context.images.check_writable()
    run = _Run(plan, context, await to_thread.run_sync(history.read, context.stores, plan))
    try:
        await run.run()
    finally:
        # After a failure too, so that the next plan compares with the steps that did finish.
        with suppress(KilnError, OSError):
            history.write(context.stores.own, plan, run.done)
    return run.results


class _Run:
    def __init__(self, plan: Plan, context: Context, past: dict[str, Past]) -> None:
        self.plan = plan
        self.context = context
        self.progress = context.progress
        self.past = past
        self.done: dict[str, Past] = {}
        self.results = Results(plan, context.builder.name)
        self.assembler = Assembler(self.results, context)
        self.postprocessor = PostProcessor(self.results, context)
        self.finished = {name: anyio.Event() for name in plan.steps}
        # These two are known once the toolchain is there, which every step that compiles waits for.
        self.budget: Budget | None = None
        self.toolchain: ImageRecipe | None = None
        # Set when the image store holds the toolchain, which goes on beside the first compilers.
        self.toolchain_stored = anyio.Event()

    async def run(self) -> None:
        plan, results = self.plan, self.results
        await look_up(results, self.context)
        await to_thread.run_sync(self.postprocessor.recheck)
        todo = pending(plan, results.holds)
        for name in todo:
            why = (
                ["forced"]
                if name in plan.forced
                else reasons(plan.steps[name], self.past.get(name))
            )
            results.reasons[name] = why
        self.progress.reasons = results.reasons
        containers = any(isinstance(plan.steps[name], ImageStep) for name in todo)
        connection = self.context.builder.connect() if containers else nullcontext()
        async with connection, anyio.create_task_group() as self.tasks:
            for step in plan.steps.values():
                self.tasks.start_soon(self._step, step)

    async def _step(self, step: Step) -> None:
        name, results = step.name, self.results
        if name in results.reasons or isinstance(step, AssemblyStep):
            log = self.context.logs / f"{name}.log"
            task = Task(self.context.work / name, log, without_sccache=self.context.without_sccache)
            task.folder.mkdir()
            if isinstance(step, BuildStep):
                # At once, so that the user can go on editing, and a bad download shows early.
                await self._fetch(step, task)
            first = step.unstamped if isinstance(step, BuildStep) and self._compiles(step) else None
            await self._wait_for(first or step)
            async with AsyncExitStack() as turn:
                jobs = await turn.enter_async_context(self._turn(step))
                self.progress.describe(name, ", ".join(results.reasons.get(name, [])))
                with self.progress.running(name):
                    await self._perform(step, replace(task, jobs=jobs), turn)
                    self.progress.describe(name, outcome(results, name))
        else:
            if isinstance(step, ImageStep) and name in results.entries:
                await self._store_image(step)
            self.progress.describe(name, outcome(results, name))
            stored = name in results.records or name in results.images
            self.progress.mark(name, "stored" if stored else "not needed")
        record = results.records.get(name)
        self.done.setdefault(name, Past.of(step, record.seconds if record else self._took(name)))
        self.finished[name].set()

    async def _wait_for(self, step: Step) -> None:
        for need in step.needs:
            await self.finished[need].wait()

    def _compiles(self, step: Step) -> bool:
        """Whether a step runs a container in the toolchain."""
        return (
            isinstance(step, BuildStep)
            and step.name in self.results.reasons
            and not (step.prebuilt or step.name in self.results.unstamped)
        )

    async def _fetch(self, step: BuildStep, task: Task) -> None:
        fetcher = self.context.fetcher
        if step.prebuilt:
            await fetcher.fetch(step.source, task.out / "wheels")
        if self._compiles(step):
            await fetcher.fetch_all((step.unstamped or step).sources, task.source)
        if step.verbatim and isinstance(step.source, FolderSource):
            await to_thread.run_sync(step.source.verbatim_files.copy_to, task.verbatim)

    def _turn(self, step: Step) -> AbstractAsyncContextManager[int]:
        if self.budget and isinstance(step, BuildStep) and self._compiles(step):
            return self.budget.claim(step)
        return nullcontext(1)

    def _took(self, name: str) -> float | None:
        return self.past[name].seconds if name in self.past else None

    async def _perform(self, step: Step, task: Task, turn: AsyncExitStack) -> None:
        started = time.monotonic()
        try:
            if isinstance(step, AssemblyStep):
                await self.assembler.assemble(step)
            elif isinstance(step, BuildStep):
                self.results.add(step.name, await self._build(step, task, turn))
                await to_thread.run_sync(shutil.rmtree, task.folder)
            elif is_stored(self.plan, step):
                await self._export(step, task, started)
            else:
                await self._prepare(step, task)
        except ContainerError:
            error = failure.explain(f'step "{step.name}"', task.log)
            if isinstance(step, BuildStep) and not task.without_sccache:
                error.step = step.name
            raise error from None
        is_new = step.name not in self.past or self.past[step.name].key != step.key
        if isinstance(step, ImageStep) and is_new:
            self.done[step.name] = Past.of(step, _since(started))

    async def _export(self, step: ImageStep, task: Task, started: float) -> None:
        if step.parent:
            image = await self._export_top(step.image, self.results.images[step.parent], task)
        else:
            image = normalised(await self.context.builder.export(step.image, task))
        secrets = Secrets.of(self.context.fetcher.settings)
        if step.name == "system":
            image = await to_thread.run_sync(image_gates.check_system, self.plan, image, secrets)
            registries = self.context.registries
            await image_gates.check_size(self.plan, step.name, image, registries, task.folder)
        else:
            await to_thread.run_sync(image_gates.check_toolchain, image, secrets, step.name)
        if self.context.images.own:
            self.results.images[step.name] = image
            await self._store_image(step)
        else:
            image.write_layout(task.out)
            self.results.add(step.name, await self._store(step, task.out, started))
            await to_thread.run_sync(shutil.rmtree, task.folder)

    async def _export_top(self, recipe: ImageRecipe, parent: Image, task: Task) -> Image:
        """The last layer of a recipe, built on the parent itself if a registry has that."""
        if parent.address:
            recipe = replace(recipe, base=str(parent.address), layers=recipe.layers[-1:])
        whole = await self.context.builder.export(recipe, task)
        *below, top = whole.config["rootfs"]["diff_ids"]
        if below != parent.config["rootfs"]["diff_ids"]:
            self.progress.warn(
                "the tests' packages were installed on another build of the system image. "
                "--image-store rules that out"
            )
        layer = WheelLayer(whole.layers[-1], top, "the tests' packages")
        return as_image([layer], recipe.platform)

    async def _store_image(self, step: ImageStep) -> None:
        context, images = self.context, self.results.images
        images[step.name] = await context.images.put(
            step.name, step.key, images[step.name], context.work
        )

    async def _prepare(self, step: ImageStep, task: Task) -> None:
        stored = self.results.images.get(step.name)
        self.toolchain = step.image
        if stored:
            self.toolchain = replace(step.image, base=str(stored.address), layers=())
        self._set_budget(await self.context.builder.prepare(self.toolchain, task))
        if self.context.images.own and not stored:
            self.tasks.start_soon(self._store_toolchain, step, task)
        else:
            self.toolchain_stored.set()

    async def _store_toolchain(self, step: ImageStep, task: Task) -> None:
        task = replace(task, log=task.log.with_suffix(".export.log"))
        try:
            await self._export(step, task, time.monotonic())
        except ContainerError:
            raise failure.explain("the export of the toolchain", task.log) from None
        self.toolchain_stored.set()

    def _set_budget(self, capacity: Capacity) -> None:
        context = self.context
        capacity = replace(capacity, memory=context.memory or capacity.memory)
        lengths = path_lengths(self.plan, {name: self._took(name) for name in self.plan.steps})
        self.budget = Budget(capacity, context.fetcher.settings.jobs, context.parallel, lengths)
        for step in filter(self._compiles, self.plan.build_steps):
            self.budget.require_room(step)

    async def _build(self, step: BuildStep, task: Task, turn: AsyncExitStack) -> Entry:
        started = time.monotonic()
        if step.prebuilt:
            report = await to_thread.run_sync(self.postprocessor.finish, step, task, Report())
            return await self._store(step, task.out, started, report=report)
        if step.unstamped is None:
            return await self._compile(step, task, started)
        if unstamped := self.results.unstamped.get(step.name):
            # No compiler ran this time.
            report = {
                k: v for k, v in unstamped.record.report.items() if k not in ("sccache", "jobs")
            }
        else:
            unstamped = await self._compile(step.unstamped, task, started)
            report, took = unstamped.record.report, time.monotonic() - started
            # The steps that it pins may be waiting for its memory.
            await turn.aclose()
            await self._wait_for(step)
            started = time.monotonic() - took
        report = await to_thread.run_sync(self.postprocessor.fill, step, unstamped, task, report)
        return await self._store(
            step, task.out, started, report=report, toolchain=unstamped.record.toolchain
        )

    async def _compile(self, step: BuildStep, task: Task, started: float) -> Entry:
        task.needs.mkdir()
        for need in step.sees:
            entry = self.results.entries[need]
            for name in entry.record.files:
                link_or_copy(entry.folder / name, task.needs / need / name)
        assert self.toolchain is not None
        await self.context.builder.run(step.on(self.toolchain), task)
        shutil.move(task.out / "build.log", task.log)
        report = take_report(step, task.out, self.context)
        report = await to_thread.run_sync(self.postprocessor.finish, step, task, report)
        await self.toolchain_stored.wait()
        image = self.results.images.get("toolchain")
        toolchain = image.digest if image else packages_digest(report)
        return await self._store(step, task.out, started, report=report, toolchain=toolchain)

    async def _store(self, step: Step, output: Path, started: float, **facts: Any) -> Entry:
        record = Record(
            step=step.name,
            builder=self.context.builder.name,
            seconds=_since(started),
            inputs=step.inputs,
            **facts,
        )
        forced = step.name in self.plan.forced
        return await to_thread.run_sync(
            partial(store_output, step, record, output, self.context, forced=forced),
            abandon_on_cancel=True,
        )


def _since(started: float) -> float:
    return round(time.monotonic() - started, 1)
