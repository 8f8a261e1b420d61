"""Runs a plan: each step as soon as its needs and the budget allow, unless a store holds it."""

import shutil
import time
from collections.abc import Iterator
from contextlib import (
    AsyncExitStack,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace

import anyio
from anyio import to_thread

from kiln.builders.protocol import SESSION_LOG, Capacity, ContainerError, Task
from kiln.errors import InputError, KilnError, first_leaf, hints
from kiln.execute import advice, disk
from kiln.execute.assembly import Assembler
from kiln.execute.budget import Budget, path_lengths
from kiln.execute.compiling import Compiler
from kiln.execute.context import Context
from kiln.execute.exporting import Exporter
from kiln.execute.lookup import look_up, take
from kiln.execute.results import Results, outcome
from kiln.plan.actions import is_stored, pending, scoped
from kiln.plan.steps import AssemblyStep, BuildStep, ImageStep, Plan, Step
from kiln.report import failure
from kiln.report.progress import LiveStatus
from kiln.report.reasons import reasons
from kiln.settings import Settings
from kiln.store import history
from kiln.store.history import LastBuild
from kiln.tasks import in_thread


def require_secrets(plan: Plan, settings: Settings) -> None:
    for step in plan.build_steps:
        for name in step.secrets:
            if name not in settings.secrets:
                raise InputError(
                    f'"{step.name}" needs the secret {name}', hints().pass_secret(name)
                )


async def run_plan(plan: Plan, context: Context) -> Results:
    stores = context.stores
    # This copy is the run's own. A step in it is replaced once its build has read a verbatim file.
    plan = scoped(plan, stores.own.location)
    await to_thread.run_sync(stores.own.check_writable, abandon_on_cancel=True)
    await context.images.check_writable()
    past = await to_thread.run_sync(history.read, stores, plan, abandon_on_cancel=True)
    run = _Run(plan, context, past)

    def write_notes() -> None:
        # After a failure too, so that the next plan compares with the steps that did finish.
        if last := run.done.get(plan.target):
            last.derived = sorted(stores.held - history.keys_of(plan))
        with suppress(KilnError, OSError):
            history.write(stores.own, plan, run.done)
        stores.release()

    try:
        await to_thread.run_sync(stores.hold, history.keys_of(plan))
        await run.run()
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(write_notes)
    return run.results


class _Blocked(BaseException):
    """A step that this one needs has failed. It is no Exception, as this one has not."""


class _Run:
    def __init__(self, plan: Plan, context: Context, past: dict[str, LastBuild]) -> None:
        self.plan = plan
        self.context = context
        self.progress = context.progress
        self.past = past
        self.done: dict[str, LastBuild] = {}
        self.results = Results(plan, context.builder.name)
        self.assembler = Assembler(self.results, context)
        self.compiler = Compiler(self.results, context)
        self.compiler.built_before = past.keys()
        self.exporter = Exporter(self.results, context)
        self.finished = {name: anyio.Event() for name in plan.steps}
        # These two are filled only by a build that keeps going.
        self.failures: dict[str, KilnError] = {}
        self.blocked: set[str] = set()
        # Known once the toolchain is there, which every step that compiles waits for.
        self.budget: Budget | None = None
        # The steps that are still to be counted against the builder's disk.
        self.todo = set[str]()

    async def run(self) -> None:
        plan, results = self.plan, self.results
        await look_up(results, self.context, self.past)
        for stored in (step for step in plan.build_steps if step.name in results.records):
            with self._noting_failure(stored.name):
                await self.compiler.recheck(stored)
        todo = pending(plan, results.holds, results.compiled)
        for name in todo:
            step, past = plan.steps[name], self.past.get(name)
            results.reasons[name] = ["forced"] if name in plan.forced else reasons(step, past)
        self.progress.reasons = results.reasons
        containers = any(isinstance(plan.steps[name], ImageStep) for name in todo)
        self.todo = todo
        if containers and (free := await in_thread(self.context.builder_disk)) is not None:
            self._check_disk(free)
        connection = self.context.builder.connect() if containers else nullcontext()
        async with connection, anyio.create_task_group() as self.tasks:
            for step in plan.steps.values():
                self.tasks.start_soon(self._step, step)
        if self.failures:
            failed = {name: self.failures[name] for name in plan.steps if name in self.failures}
            raise failure.of_several(failed, [name for name in plan.steps if name in self.blocked])

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except _Blocked:
            self.blocked.add(name)
            self.progress.mark(name, "blocked")
        except Exception as raised:
            if not (self.context.keep_going and isinstance(error := first_leaf(raised), KilnError)):
                raise
            self.failures[name] = error
            self.progress.mark(name, "failed")

    async def _step(self, step: Step) -> None:
        name, results = step.name, self.results
        if name not in self.failures:
            with self._noting_failure(name):
                is_due = name in results.reasons or isinstance(step, AssemblyStep)
                await (self._make(step) if is_due else self._take_stored(step))
                record = results.records.get(name)
                seconds = record.seconds if record else self._took(name)
                self.done.setdefault(name, LastBuild.of(self.plan.steps[name], seconds))
        self.finished[name].set()

    async def _take_stored(self, step: Step) -> None:
        name, results = step.name, self.results
        if isinstance(step, ImageStep) and name == "system":
            await self.exporter.recheck(step)
        if isinstance(step, ImageStep) and name in results.records:
            await self.exporter.store(step)
        self.progress.describe(name, outcome(results, name))
        stored = name in results.records or name in results.images
        self.progress.mark(name, "stored" if stored else "not needed")

    async def _make(self, step: Step) -> None:
        name, context = step.name, self.context
        task = Task(context.work / name, context.logs / f"{name}.log")
        task.folder.mkdir()
        compiling = (
            step if isinstance(step, BuildStep) and self.compiler.needs_container(step) else None
        )
        if isinstance(step, BuildStep):
            # At once, so that the user can go on editing, and a bad download shows early.
            await self.compiler.fetch(step, task)
        await self._wait_for((compiling and compiling.unstamped) or step)
        async with AsyncExitStack() as turn:
            jobs = 1
            if compiling and self.budget:
                self.progress.describe(name, "needs memory, or a place among --parallel")
                jobs = await turn.enter_async_context(self.budget.claim(compiling))
            task = replace(task, jobs=jobs, without_sccache=context.without_sccache)
            task = replace(task, measures=self.budget is None)
            with self.progress.running(name):
                if compiling:
                    logs = [task.log, context.logs / SESSION_LOG]
                    self.progress.follow(name, LiveStatus(name, logs).latest)
                await self._perform(step, task, turn)
                self.progress.describe(name, outcome(self.results, name))

    async def _wait_for(self, step: Step) -> None:
        """A need that is stored does not wait for its own needs, so this waits for those too."""
        indirect = step.sees if isinstance(step, BuildStep) else {}
        for need in (*step.needs, *indirect):
            self.progress.describe(step.name, f"needs {need}")
            await self.finished[need].wait()
            self.progress.describe(step.name, "")
            if need in self.failures or need in self.blocked:
                raise _Blocked

    def _took(self, name: str) -> float | None:
        return self.past[name].seconds if name in self.past else None

    async def _perform(self, step: Step, task: Task, turn: AsyncExitStack) -> None:
        async def await_pins() -> None:
            # The steps that it pins may be waiting for its memory.
            await turn.aclose()
            with self.progress.paused(step.name):
                await self._wait_for(step)

        started = time.monotonic()
        try:
            if isinstance(step, AssemblyStep):
                await self.assembler.assemble(step)
            elif isinstance(step, BuildStep):
                entry = await self.compiler.build(step, task, await_pins)
                take(step.name, entry, self.results, self.context)
                await to_thread.run_sync(shutil.rmtree, task.folder)
            elif is_stored(self.plan, step):
                await self.exporter.export(step, task)
            else:
                await self._prepare(step, task)
        except ContainerError:
            error = await in_thread(failure.explain, f'step "{step.name}"', task.log)
            if isinstance(step, BuildStep) and not task.without_sccache:
                error.step = step.name
                await in_thread(advice.add_switches, error, step, task)
            raise error from None
        except KilnError as error:
            if isinstance(step, BuildStep):
                await in_thread(advice.add_switches, error, step, task)
            raise
        is_new = step.name not in self.past or self.past[step.name].key != step.key
        if isinstance(step, ImageStep) and is_new:
            self.done[step.name] = LastBuild.of(step, round(time.monotonic() - started, 1))

    async def _prepare(self, step: ImageStep, task: Task) -> None:
        stored = self.results.images.get(step.name)
        recipe = replace(step.image, base=str(stored.address), layers=()) if stored else step.image
        self.compiler.toolchain = recipe
        if not self._can_start_at_once(step, is_stored=bool(stored)):
            self._set_budget(await self.context.builder.prepare(recipe, task))
        if self.context.images.own and not stored:
            self.tasks.start_soon(self._store_toolchain, step, task)
        else:
            self.compiler.toolchain_stored.set()

    def _can_start_at_once(self, toolchain: ImageStep, *, is_stored: bool) -> bool:
        """Whether only one step compiles, on a toolchain that is known to build.

        That step then measures the builder itself, which saves a container.
        """
        context, past = self.context, self.past.get(toolchain.name)
        steps = list(filter(self.compiler.needs_container, self.plan.build_steps))
        was_built = not context.images.own and past is not None and past.key == toolchain.key
        has_limits = context.memory or context.fetcher.settings.jobs
        has_limits = has_limits or any(s.timeout or s.memory_per_job or s.disk for s in steps)
        is_known = (is_stored or was_built) and toolchain.name not in self.plan.forced
        return len(steps) <= 1 and is_known and not has_limits

    async def _store_toolchain(self, step: ImageStep, task: Task) -> None:
        task = replace(task, log=task.log.with_suffix(".export.log"))
        try:
            await self.exporter.export(step, task)
        except ContainerError:
            raise failure.explain("the export of the toolchain", task.log) from None
        self.compiler.toolchain_stored.set()

    def _set_budget(self, capacity: Capacity) -> None:
        context = self.context
        capacity = replace(capacity, memory=context.memory or capacity.memory)
        lengths = path_lengths(self.plan, {name: self._took(name) for name in self.plan.steps})
        self.budget = Budget(capacity, context.fetcher.settings.jobs, context.parallel, lengths)
        for step in filter(self.compiler.needs_container, self.plan.build_steps):
            self.budget.require_room(step)
        if self.todo and capacity.disk is not None:
            self.todo.discard("toolchain")
            self._check_disk(capacity.disk)

    def _check_disk(self, free: int) -> None:
        """Before anything runs where the builder's disk is at hand, and else on the toolchain."""
        steps = filter(self.compiler.needs_container, self.plan.build_steps)
        needed, self.todo = disk.need(self.plan, self.todo, self.past), set()
        disk.check(steps, needed, free, self.context)
