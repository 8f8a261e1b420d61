"""Runs a plan's graph of actions: each as soon as its dependencies and the memory budget allow."""

import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import replace

import anyio
from anyio import to_thread

from kiln.builders.protocol import Capacity, ContainerError, Task
from kiln.errors import InputError, KilnError, ServiceError, choices, first_leaf, hints
from kiln.execute.budget import Budget, check_disk, disk_needed, path_lengths
from kiln.execute.compile import Compile, add_switches
from kiln.execute.context import Context
from kiln.execute.images import Assemble, BuildImage
from kiln.execute.layers import pull_for_bytecode
from kiln.execute.results import Output, Results
from kiln.execute.runner import Run, Runner
from kiln.execute.shard import CompileShard
from kiln.execute.system import image_runner
from kiln.execute.wheels import Bundle, Download, Finalize
from kiln.plan import actions
from kiln.plan.actions import Action, Hit, Kind, Work
from kiln.plan.steps import VERSION, BuildStep, ImageStep, Plan, Step
from kiln.receipt import current_revision
from kiln.report import failure
from kiln.report.profile import timed
from kiln.report.reasons import reasons
from kiln.settings import Settings
from kiln.sources.kinds import GitSource
from kiln.store import history
from kiln.store.history import LastBuild
from kiln.tasks import in_thread

RUNNERS: dict[Kind, Callable[[Run, Action, Task], Runner]] = {
    "image": image_runner,
    "download": Download,
    "compile": Compile,
    "shard": CompileShard,
    "bundle": Bundle,
    "finalize": Finalize,
    "assemble": Assemble,
}


async def execute(plan: Plan, context: Context) -> Results:
    async with executed(plan, context) as results:
        return results


@asynccontextmanager
async def executed(plan: Plan, context: Context) -> AsyncIterator[Results]:
    """Run the plan. Entries that the block uses, such as a check's, count as this build's too."""
    async with _executor(plan, context) as executor:
        with timed("start and end the steps"):
            await executor.run(list(plan.steps))
        yield executor.results


async def prepare_container(plan: Plan, context: Context) -> tuple[BuildStep, Task]:
    """Build what the target needs, and return what the builder would get to compile the target."""
    require_container(plan)
    # Nothing replaces a placeholder in what the user builds there.
    told = {s.name: s.reading([VERSION]) for s in plan.build_steps if s.name == plan.target}
    plan = replace(plan, steps=plan.steps | told)
    with context.progress.showing(plan.steps):
        async with _executor(actions.force(plan, [plan.target]), context) as executor:
            return await executor.run_up_to(plan.target)


def require_container(plan: Plan) -> None:
    name, compiled = plan.target, [step.name for step in plan.build_steps if not step.prebuilt]
    if name not in compiled:
        raise InputError(f'"{name}" runs no compiler, so it has no shell', choices(name, compiled))


def require_secrets(plan: Plan, settings: Settings) -> None:
    for step in plan.build_steps:
        for name in step.secrets:
            if name not in settings.secrets:
                raise InputError(
                    f'"{step.name}" needs the secret {name}', hints().pass_secret(name)
                )


@asynccontextmanager
async def _executor(plan: Plan, context: Context) -> AsyncIterator["_Executor"]:
    """Keeps `kiln store gc` away from the plan's entries, and notes what was built at the end."""
    stores = context.stores
    plan = actions.scoped(plan, stores.own.location)
    with timed("open the caches"):
        executor = _Executor(plan, context, await _open_caches(plan, context))
    keys = actions.keys_of(plan)

    def write_notes() -> None:
        # After a failure too, so that the next plan compares with the steps that did finish.
        if last := executor.built.get(plan.target):
            last.derived = sorted({*last.derived, *(stores.held - keys)})
        with suppress(KilnError, OSError):
            history.write(stores.own, plan, executor.built)
        stores.release()

    try:
        with timed("look in the caches"):
            await to_thread.run_sync(stores.hold, keys)
            await executor.look_up()
        yield executor
    finally:
        with anyio.CancelScope(shield=True), timed("write the store's notes"):
            await to_thread.run_sync(write_notes)


async def _open_caches(plan: Plan, context: Context) -> dict[str, LastBuild]:
    """Prove that the caches can be written to, and read what was built last, all at once."""
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(context.images.check_writable)
            tasks.start_soon(in_thread, current_revision)
            await in_thread(context.stores.own.check_writable)
            last_builds = await in_thread(history.read, context.stores, plan)
    except ExceptionGroup as group:
        raise first_leaf(group) from None
    return last_builds


class _Blocked(BaseException):
    """A dependency failed. As a BaseException, it does not mark the step itself as failed."""


class _Executor:
    def __init__(self, plan: Plan, context: Context, last_builds: dict[str, LastBuild]) -> None:
        self.plan, self.context, self.progress = plan, context, context.progress
        self.last_builds = last_builds
        self.outputs: dict[str, Output] = {}
        self.reasons: dict[str, list[str]] = {}
        self.results = Results(plan, context.builder.name, self.outputs, self.reasons)
        self.shared = Run(self.results, context, last_builds)
        # What the caches answered, by key, and what is then left to do of each needed step.
        self.found: dict[str, Output | None] = {}
        self.work: dict[str, Work] = {}
        # For the history's note.
        self.built: dict[str, LastBuild] = {}
        self.finished = {name: anyio.Event() for name in plan.steps}
        # These two are filled only by a build that keeps going.
        self.failures: dict[str, KilnError] = {}
        self.blocked: set[str] = set()
        # Known once the builder has the toolchain, unless the only compile measures it itself.
        self.budget: Budget | None = None
        self.is_disk_checked = False

    @property
    def compiling(self) -> list[BuildStep]:
        """The steps that need a container."""
        return [
            s for s in self.plan.build_steps if s.name in self.work and self.work[s.name].compiles
        ]

    async def look_up(self) -> None:
        """Ask the caches, and judge the wheels that they have before anything runs."""
        plan = self.plan
        async with anyio.create_task_group() as tasks:
            # The receipt names the toolchain's image, even if no step needs it.
            if "toolchain" in plan.steps.keys() - plan.forced:
                tasks.start_soon(self._find, actions.actions_of(plan.steps["toolchain"])[0])
            self.work = await actions.survey(plan, self._find)
        for step in plan.build_steps:
            with self._noting_failure(step.name):
                await self._take_cached(step)
        for name in actions.steps_to_run(plan, self.work):
            forced = name in plan.forced
            last = self.last_builds.get(name)
            self.reasons[name] = ["forced"] if forced else reasons(plan.steps[name], last)
        self.progress.reasons = self.reasons

    async def run(self, names: Sequence[str]) -> None:
        """Finish these steps, which must include all that they need."""
        containers = any(isinstance(self.plan.steps[name], ImageStep) for name in self.reasons)
        if containers and (free := await in_thread(self.context.builder_disk)) is not None:
            self._check_disk(free)
        connection = self.context.builder.connect() if containers else nullcontext()
        async with connection, anyio.create_task_group() as self.tasks:
            for name in names:
                self.tasks.start_soon(self._step, self.plan.steps[name])
            if "base" in names and any(s.stamp and s.name != "engine" for s in self.compiling):
                self.tasks.start_soon(self._pull_ahead)
        if self.failures:
            failed = {name: self.failures[name] for name in names if name in self.failures}
            raise failure.of_several(failed, [name for name in names if name in self.blocked])

    async def run_up_to(self, name: str) -> tuple[BuildStep, Task]:
        runner = Compile(self.shared, self.work[name].due[0], self._task(name))
        runner.task.folder.mkdir()
        await runner.fetch()
        await self.run([other for other in self.plan.steps if other != name])
        async with runner.turn(self.budget):
            return await runner.prepare()

    async def _pull_ahead(self) -> None:
        await self.finished["system"].wait()
        await pull_for_bytecode(self.shared, self._task("system+pull"))

    async def _find(self, action: Action) -> Hit | None:
        async with self.shared.locks[action.key]:
            if action.key not in self.found:
                step, wanted = action.step, self.context.wanted
                is_read = wanted is None or step.name in wanted
                # A later action reads these files, so damage to them must show now, as a miss.
                is_input = not action.is_last or step.name == "kernels"
                self.found[action.key] = await self._runner(action).find(
                    download=is_read or is_input
                )
        output = self.found[action.key]
        return Hit(output.facts.verbatim_read) if output else None

    async def _take_cached(self, step: BuildStep) -> None:
        work = self.work.get(step.name)
        if work is None:
            # The receipt and the checks take the kernels' record, even if no action needs them.
            runner = self._runner(actions.actions_of(step)[-1])
            if record := await in_thread(self.context.stores.record, step.key):
                self._finish(step, await runner.perform(runner.stored(record)))
        elif work.cached:
            runner = self._runner(work.cached)
            async with self._explaining(step, self._task(step.name)):
                output = await runner.perform(self.found[work.cached.key])
            if not work.due:
                self._finish(step, output)

    async def _step(self, step: Step) -> None:
        name = step.name
        if name not in self.failures:
            with self._noting_failure(name):
                work, started = self.work.get(name), time.monotonic()
                if isinstance(step, ImageStep) and not actions.is_wanted(self.plan, step):
                    await self._prepare_toolchain(step)
                elif work and work.due:
                    await self._make(step, work)
                else:
                    await self._keep(step, work)
                self._note_built(step, time.monotonic() - started)
        self.finished[name].set()

    async def _keep(self, step: Step, work: Work | None) -> None:
        """Finish a step that has nothing to run. A build step's output is judged by now."""
        if work and work.cached and isinstance(step, ImageStep):
            with timed("look in the caches"):
                self._finish(step, await self._runner(work.cached).perform(self.found[step.key]))
        output = self.outputs.get(step.name)
        self.progress.describe(step.name, str(output or ""))
        self.progress.mark(step.name, "stored" if output else "not needed")

    async def _make(self, step: Step, work: Work) -> None:
        name, task, due = step.name, self._task(step.name), work.due
        output = self.found[work.cached.key] if work.cached else None
        with timed("set up and clean up", name), ExitStack() as running:
            while True:
                task.folder.mkdir()
                output = await self._perform(due, task, output, running)
                if not (output.facts.verbatim_read and isinstance(due[0].step, BuildStep)):
                    break
                self.progress.say(_reads_note(name, output.facts.verbatim_read))
                due = actions.actions_of(due[0].step.reading(output.facts.verbatim_read))
                task = replace(task, folder=task.folder / "again")
            self._finish(step, output)
            self.progress.describe(name, str(output))
            if isinstance(step, BuildStep):
                await to_thread.run_sync(shutil.rmtree, self._task(name).folder)

    async def _perform(
        self, due: Sequence[Action], task: Task, output: Output | None, running: ExitStack
    ) -> Output:
        """Run a step's actions, up to the last one or to a compile that read a verbatim file."""
        step = due[0].step
        runners = [RUNNERS[action.kind](self.shared, action, task) for action in due]
        with timed("get the sources"):
            for runner in runners:
                await runner.fetch()
        for action, runner in zip(due, runners, strict=True):
            is_running = self.progress.is_running(step.name)
            with self.progress.paused(step.name) if is_running else nullcontext():
                await self._wait_for(action)
            if output:
                runner.previous = output
            async with runner.turn(self.budget):
                if not is_running:
                    running.enter_context(self.progress.running(step.name))
                async with self._explaining(step, task):
                    output = await runner.perform(None)
            if output.facts.verbatim_read:
                break
        assert output is not None
        return output

    async def _wait_for(self, action: Action) -> None:
        name = action.step.name
        for need in action.needs:
            self.progress.describe(name, f"needs {need}")
            if not self.finished[need].is_set():
                with timed(f"wait for {need}", awaited=need):
                    await self.finished[need].wait()
            self.progress.describe(name, "")
            if need in self.failures or need in self.blocked:
                raise _Blocked

    def _task(self, name: str) -> Task:
        folder, log = self.context.work / name, self.context.logs / f"{name}.log"
        return Task(folder, log, without_sccache=self.context.without_sccache, measures=True)

    def _runner(self, action: Action) -> Runner:
        return RUNNERS[action.kind](self.shared, action, self._task(action.step.name))

    def _finish(self, step: Step, output: Output) -> None:
        self.outputs[step.name] = output
        projects: dict[str, str] = {}
        for name, each in self.results.wheels.items() if output.facts.wheel else ():
            if (first := projects.setdefault(each.wheel.name, name)) != name:
                raise KilnError(
                    f'"{first}" and "{name}" both yield a wheel of {each.wheel.name}',
                    "Remove one, or put them in different variants.",
                )

    def _note_built(self, step: Step, took: float) -> None:
        """Keep the time of the run that made the output, to plan the next build by."""
        if isinstance(step, BuildStep) and step.shard:
            return
        output, last = self.outputs.get(step.name), self.last_builds.get(step.name)
        seconds = last.seconds if last else None
        if output and output.stored:
            seconds = output.stored.record.seconds
        elif isinstance(step, ImageStep) and step.name in self.reasons:
            seconds = seconds if last and last.key == step.key else round(took, 1)
        self.built[step.name] = LastBuild.of(step, seconds)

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

    @asynccontextmanager
    async def _explaining(self, step: Step, task: Task) -> AsyncIterator[None]:
        """Turn a failed container into its error, and add what the user can do about an error."""
        try:
            yield
        except ContainerError:
            error = await in_thread(failure.explain, f'step "{step.name}"', task.log)
            if isinstance(step, BuildStep) and not task.without_sccache:
                error.step = step.name
                await in_thread(add_switches, error, step, task)
            raise error from None
        except KilnError as error:
            if isinstance(step, BuildStep) and not isinstance(error, ServiceError):
                await in_thread(add_switches, error, step, task)
                if (cached := self.work[step.name].cached) and cached.kind in ("compile", "bundle"):
                    error.next_step += hints().force(step.name)
            raise

    async def _prepare_toolchain(self, step: ImageStep) -> None:
        """Get the toolchain into the builder. It is exported only for an image store."""
        if stored := self.found.get(step.key):
            self._finish(step, stored)
        if step.name not in self.reasons:
            await self._keep(step, None)
            return
        task, image = self._task(step.name), stored.image if stored else None
        task.folder.mkdir()
        recipe = replace(step.image, base=str(image.address), layers=()) if image else step.image
        self.shared.toolchain = recipe
        doing = "pull the image" if image else "build the image, or find it in the builder"
        with self.progress.running(step.name), timed(doing, step.name):
            if not self._can_start_at_once(step, is_stored=bool(image)):
                async with self._explaining(step, task):
                    self._set_budget(await self.context.builder.prepare(recipe, task))
            self.progress.describe(step.name, str(stored or ""))
        if self.context.images.own and not image:
            self.tasks.start_soon(self._export_toolchain, step, task)
        else:
            self.shared.toolchain_stored.set()

    async def _export_toolchain(self, step: ImageStep, task: Task) -> None:
        task = replace(task, log=task.log.with_suffix(".export.log"))
        (action,) = actions.actions_of(step)
        try:
            with timed("export the image", step.name):
                self._finish(step, await BuildImage(self.shared, action, task).perform(None))
        except ContainerError:
            raise await in_thread(
                failure.explain, "the export of the toolchain", task.log
            ) from None
        self.shared.toolchain_stored.set()

    def _can_start_at_once(self, toolchain: ImageStep, *, is_stored: bool) -> bool:
        """Whether only one step compiles, on a toolchain that is known to build.

        That step then measures the builder itself, which saves a container. But a clone takes
        longer than that, so a stored toolchain is pulled beside it.
        """
        context, last, steps = self.context, self.last_builds.get(toolchain.name), self.compiling
        was_built = not context.images.own and last is not None and last.key == toolchain.key
        has_limits = context.memory or context.fetcher.settings.jobs
        has_limits = has_limits or any(s.timeout or s.memory_per_job or s.disk for s in steps)
        is_known = (is_stored or was_built) and toolchain.name not in self.plan.forced
        clones = any(isinstance(each, GitSource) for s in steps for each in s.sources.values())
        return len(steps) <= 1 and is_known and not has_limits and not (clones and is_stored)

    def _set_budget(self, capacity: Capacity) -> None:
        context = self.context
        capacity = replace(capacity, memory=context.memory or capacity.memory)
        seconds = {name: last.seconds for name, last in self.last_builds.items()}
        lengths = path_lengths(self.plan, seconds)
        self.budget = Budget(capacity, context.fetcher.settings.jobs, context.parallel, lengths)
        for step in self.compiling:
            self.budget.require_room(step)
        if capacity.disk is not None and not self.is_disk_checked:
            self._check_disk(capacity.disk, done={"toolchain"})

    def _check_disk(self, free: int, done: Collection[str] = ()) -> None:
        """Once: at the start if the builder's disk is local, and else when it has the toolchain."""
        self.is_disk_checked = True
        needed = disk_needed(self.plan, self.reasons.keys() - {*done}, self.last_builds)
        check_disk(self.compiling, needed, free, self.context)


def _reads_note(step: str, names: Sequence[str]) -> str:
    if not (names := [name for name in names if name != VERSION]):
        return (
            f"note: {step}: its build uses the version, so it starts again with the real one, and "
            "will run for each new version."
        )
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return (
        f"note: {step}: its build reads {names[0]}{more}, so it runs again with the real files. "
        "To save the first run, take them out of the source's `verbatim`."
    )
