"""Runs a plan: each step as soon as its needs and the budget allow, unless a store holds it."""

import json
import shutil
import time
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace

import anyio
from anyio import to_thread

from kiln.build.budget import Budget, path_lengths
from kiln.build.context import Context
from kiln.build.lookup import look_up
from kiln.build.results import Results
from kiln.builders.protocol import Capacity, ContainerError, Task
from kiln.errors import InputError, KilnError
from kiln.files import link_or_copy
from kiln.images.assemble import assemble, normalised
from kiln.images.layers import WheelLayer, wheel_layers
from kiln.plan.pending import is_stored, pending
from kiln.plan.steps import AssemblyStep, BuildStep, ImageStep, Plan, Step
from kiln.report import failure
from kiln.report.reasons import reasons
from kiln.report.summary import outcome
from kiln.settings import Settings
from kiln.store import history
from kiln.store.history import Past
from kiln.store.layered import Stores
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
        self.finished = {name: anyio.Event() for name in plan.steps}
        # Known once the toolchain is there, which every step that compiles waits for.
        self.budget: Budget | None = None
        self.layers: dict[str, list[WheelLayer]] = {}
        self.assembling = anyio.Lock()

    async def run(self) -> None:
        plan, results = self.plan, self.results
        await look_up(results, self.context.stores, self.context.work, self._warn)
        todo = pending(plan, lambda step: step.name in results.entries)
        for name in todo:
            why = (
                ["forced"]
                if name in plan.forced
                else reasons(plan.steps[name], self.past.get(name))
            )
            results.reasons[name] = why
        containers = any(isinstance(plan.steps[name], ImageStep) for name in todo)
        connection = self.context.builder.connect() if containers else nullcontext()
        async with connection, anyio.create_task_group() as tasks:
            for step in plan.steps.values():
                tasks.start_soon(self._step, step)

    def _warn(self, text: str) -> None:
        self.progress.say(f"warning: {text}")

    async def _step(self, step: Step) -> None:
        name, results = step.name, self.results
        if name in results.reasons or isinstance(step, AssemblyStep):
            task = Task(self.context.work / name, self.context.logs / f"{name}.log")
            task.folder.mkdir()
            if isinstance(step, BuildStep):
                # At once, so that the user can go on editing, and a bad download shows early.
                target = task.out / "wheels" if step.prebuilt else task.source
                await self.context.fetcher.fetch(step.source, target)
            for need in step.needs:
                await self.finished[need].wait()
            async with self._turn(step) as jobs:
                self.progress.describe(name, ", ".join(results.reasons.get(name, [])))
                with self.progress.running(name):
                    await self._perform(step, replace(task, jobs=jobs))
                    self.progress.describe(name, outcome(results, name))
        else:
            self.progress.describe(name, outcome(results, name))
            self.progress.mark(name, "stored" if name in results.records else "not needed")
        record = results.records.get(name)
        self.done.setdefault(name, Past.of(step, record.seconds if record else self._took(name)))
        self.finished[name].set()

    def _turn(self, step: Step) -> AbstractAsyncContextManager[int]:
        if self.budget and isinstance(step, BuildStep) and not step.prebuilt:
            return self.budget.claim(step)
        return nullcontext(1)

    def _took(self, name: str) -> float | None:
        return self.past[name].seconds if name in self.past else None

    async def _perform(self, step: Step, task: Task) -> None:
        if isinstance(step, AssemblyStep):
            await self._assemble(step)
            return
        builder, started = self.context.builder, time.monotonic()
        try:
            if isinstance(step, BuildStep):
                await self._build(step, task)
            elif is_stored(self.plan, step):
                normalised(await builder.export(step.image, task)).write_layout(task.out)
            else:
                self._set_budget(await builder.prepare(step.image, task))
        except ContainerError:
            raise failure.explain(f'step "{step.name}"', task.log) from None
        seconds = round(time.monotonic() - started, 1)
        if is_stored(self.plan, step):
            entry = await to_thread.run_sync(
                self._keep, step, task, seconds, abandon_on_cancel=True
            )
            self.results.add(step.name, entry)
        elif step.name not in self.past or self.past[step.name].key != step.key:
            self.done[step.name] = Past.of(step, seconds)

    def _set_budget(self, capacity: Capacity) -> None:
        context = self.context
        capacity = replace(capacity, memory=context.memory or capacity.memory)
        lengths = path_lengths(self.plan, {name: self._took(name) for name in self.plan.steps})
        self.budget = Budget(capacity, context.fetcher.settings.jobs, context.parallel, lengths)
        for step in self.plan.build_steps:
            if step.name in self.results.reasons and not step.prebuilt:
                self.budget.require_room(step)

    async def _build(self, step: BuildStep, task: Task) -> None:
        if step.prebuilt:
            return
        task.needs.mkdir()
        for need in step.sees:
            entry = self.results.entries[need]
            for name in entry.record.files:
                link_or_copy(entry.folder / name, task.needs / need / name)
        await self.context.builder.run(step, task)
        shutil.move(task.out / "build.log", task.log)

    def _keep(self, step: Step, task: Task, seconds: float) -> Entry:
        """Store a step's output, and free the disk of all else in its folder."""
        context, report = self.context, {}
        if (file := task.out / "report.json").exists():
            report = json.loads(file.read_bytes())
            file.unlink()
        for warning in report.get("warnings", []):
            self._warn(f"{step.name}: {warning}")
        output = task.out.rename(context.work / f"{step.name}--output")
        shutil.rmtree(task.folder)
        record = Record(
            step=step.name,
            builder=context.builder.name,
            seconds=seconds,
            inputs=step.inputs,
            report=report,
        )
        entry = Entry(record.of(output), output)
        if step.name in self.plan.forced and (
            stored := Stores(context.stores.own).record(step.key)
        ):
            if stored.files != entry.record.files:
                self._warn(
                    f"{step.name} came out differently, and the store keeps what it had. To "
                    f"replace that, first run: kiln store rm {step.key[:12]}"
                )
            return entry
        return context.stores.put(step.key, entry, context.work, self._warn)

    async def _assemble(self, step: AssemblyStep) -> None:
        results = self.results
        # The base and the runtime image share their layers, which are packed once.
        async with self.assembling:
            for name in step.wheels:
                if name not in self.layers:
                    kernels = results.records[name].report.get("kernel_files", [])
                    self.layers[name] = await to_thread.run_sync(
                        wheel_layers, results.wheels[name], step.python, kernels, self.context.work
                    )
        layers = [layer for name in step.wheels for layer in self.layers[name]]
        results.images[step.name] = assemble(results.images["system"], layers, step)
