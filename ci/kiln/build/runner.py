"""Runs a plan: each step as soon as what it needs is there, unless the store holds it."""

import shutil
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio import to_thread
from packaging.utils import canonicalize_name

from kiln.build.results import Results, report_of, wheel_of
from kiln.builders.protocol import Builder, ContainerError, Task
from kiln.errors import InputError, KilnError
from kiln.files import link_or_copy
from kiln.images.assemble import assemble, normalised
from kiln.images.layers import WheelLayer, wheel_layers
from kiln.images.oci import Image
from kiln.plan.pending import is_stored, pending
from kiln.plan.steps import AssemblyStep, BuildStep, ImageStep, Plan, Step
from kiln.report import failure
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.store.directory import DamagedEntryError, DirectoryStore, Record

DEFAULT_PARALLEL = 4


@dataclass(frozen=True)
class Context:
    """All that a build is handed. It touches nothing else."""

    builder: Builder
    store: DirectoryStore
    fetcher: Fetcher
    progress: Progress
    work: Path
    logs: Path
    parallel: int = DEFAULT_PARALLEL


def require_secrets(plan: Plan, settings: Settings) -> None:
    for step in plan.build_steps:
        for name in step.secrets:
            if name not in settings.secrets:
                raise InputError(
                    f'"{step.name}" needs the secret {name}',
                    f"Pass --secret {name} to kiln build, or --secrets to dagger call.",
                )


async def run_plan(plan: Plan, context: Context) -> Results:
    return await _Run(plan, context).run()


class _Run:
    def __init__(self, plan: Plan, context: Context) -> None:
        self.plan = plan
        self.context = context
        self.progress = context.progress
        self.results = Results(plan, context.builder.name)
        self.finished = {name: anyio.Event() for name in plan.steps}
        self.slots = anyio.CapacityLimiter(context.parallel)
        self.layers: dict[str, list[WheelLayer]] = {}
        self.assembling = anyio.Lock()

    async def run(self) -> Results:
        steps = self.plan.steps.values()
        self.context.store.create()
        for step in steps:
            if is_stored(self.plan, step):
                await to_thread.run_sync(self._look_up, step)
        todo = pending(self.plan, lambda step: step.name in self.results.entries)
        containers = any(isinstance(step, ImageStep) and step.name in todo for step in steps)
        connection = self.context.builder.connect() if containers else nullcontext()
        async with connection, anyio.create_task_group() as tasks:
            for step in steps:
                tasks.start_soon(self._step, step, step.name in todo)
        return self.results

    def _look_up(self, step: Step) -> None:
        try:
            if entry := self.context.store.get(step.key):
                self.results.entries[step.name] = entry
        except DamagedEntryError as error:
            self.progress.say(f"warning: {error.cause}, so {step.name} is built again")
            self.context.store.discard(step.key)

    async def _step(self, step: Step, todo: bool) -> None:
        if todo or isinstance(step, AssemblyStep):
            task = Task(self.context.work / step.name, self.context.logs / f"{step.name}.log")
            task.folder.mkdir()
            if isinstance(step, BuildStep):
                # At once, so that the user can go on editing, and a bad download shows early.
                target = task.out / "wheels" if step.prebuilt else task.source
                await self.context.fetcher.fetch(step.source, target)
            for need in step.needs:
                await self.finished[need].wait()
            async with self.slots:
                with self.progress.running(step.name):
                    await self._perform(step, task)
                    self._collect(step)
        else:
            self._collect(step)
            self.progress.mark(
                step.name, "stored" if step.name in self.results.entries else "not needed"
            )
        if todo:
            self.results.ran.add(step.name)
        self.finished[step.name].set()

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
                await builder.prepare(step.image, task)
                return
        except ContainerError:
            raise failure.explain(f'step "{step.name}"', task.log) from None
        seconds = round(time.monotonic() - started, 1)
        record = Record(step=step.name, builder=builder.name, seconds=seconds, inputs=step.inputs)
        self.results.entries[step.name] = await to_thread.run_sync(
            self.context.store.put, step.key, record, task.out
        )
        await to_thread.run_sync(shutil.rmtree, task.folder)

    async def _build(self, step: BuildStep, task: Task) -> None:
        if step.prebuilt:
            return
        task.needs.mkdir()
        for need in step.sees:
            entry = self.results.entries[need]
            for name in entry.record.files:
                if name.startswith(("wheels/", "files/")):
                    link_or_copy(entry.folder / name, task.needs / need / name)
        await self.context.builder.run(step, task)
        shutil.move(task.out / "build.log", task.log)

    def _collect(self, step: Step) -> None:
        """Take note of a finished step, whether it ran or was found in the store."""
        entry = self.results.entries.get(step.name)
        if entry and isinstance(step, ImageStep):
            self.results.images[step.name] = Image.read_layout(entry.folder)
        if image := self.results.images.get(step.name):
            megabytes = sum(layer.size for layer in image.layers) / 1e6
            self.progress.describe(step.name, f"{len(image.layers)} layers, {megabytes:.0f} MB")
        elif entry and (wheel := wheel_of(entry)):
            self._refuse_twin(step.name, wheel)
            self.progress.describe(step.name, wheel.name)

    def _refuse_twin(self, step: str, wheel: Path) -> None:
        project = canonicalize_name(wheel.name.partition("-")[0])
        for other, entry in self.results.entries.items():
            twin = wheel_of(entry)
            if other != step and twin and canonicalize_name(twin.name.partition("-")[0]) == project:
                raise KilnError(
                    f'"{other}" and "{step}" both yield a wheel of {project}',
                    "Remove one, or keep them to different variants.",
                )

    async def _assemble(self, step: AssemblyStep) -> None:
        # The base and the runtime image share their layers, which are packed once.
        async with self.assembling:
            for name in step.wheels:
                entry = self.results.entries[name]
                if name not in self.layers and (wheel := wheel_of(entry)):
                    kernels = report_of(entry).get("kernel_files", [])
                    self.layers[name] = await to_thread.run_sync(
                        wheel_layers, wheel, step.python, kernels, self.context.work
                    )
        layers = [layer for name in step.wheels for layer in self.layers[name]]
        self.results.images[step.name] = assemble(self.results.images["system"], layers, step)
