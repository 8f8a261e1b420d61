"""`build` and `shell`: plan a build, give the executor what it needs, and run it.

`run_build` is the whole command. A caller that wants something else than an output folder opens
a `Job`, and runs that.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.builders.protocol import Task
from kiln.commands.environment import AnnotationStyle, Environment
from kiln.commands.options import BuildOptions
from kiln.commands.plan import request_for
from kiln.errors import MissingRequirementsError, hints
from kiln.execute import executor, output
from kiln.execute.build import Outputs, Reporter, build
from kiln.execute.check import Trial
from kiln.execute.context import Context
from kiln.execute.delivery import Destination, Extras
from kiln.execute.results import Results
from kiln.lock import locked_plan, replanned
from kiln.oci.reference import Reference
from kiln.plan.actions import force
from kiln.plan.planner import Request
from kiln.plan.steps import SDIST, BuildStep, Plan
from kiln.receipt import Receipt
from kiln.release.images.layout import layouts
from kiln.report.build_report import (
    PAGE,
    BuildReport,
    render_markdown,
    summary_parts,
    write_reports,
)
from kiln.report.profile import recording, timed
from kiln.report.progress import Progress
from kiln.s3.location import S3Location
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.stack.fields import PLATFORMS
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore
from kiln.store.layered import Stores
from kiln.wheels.tags import Target

if TYPE_CHECKING:
    from kiln.builders.dagger import DaggerBuilder


@dataclass(frozen=True)
class Clients:
    """What a command has opened before it has a plan, so that a wrong address is found first."""

    stores: Stores
    images: ImageStore
    fetcher: Fetcher
    progress: Progress


@dataclass(frozen=True)
class Job:
    """One build that is planned and ready to run."""

    env: Environment
    loaded: LoadedStack
    options: BuildOptions
    request: Request
    plan: Plan
    context: Context

    async def run(self, outputs: Outputs) -> tuple[Results, Receipt]:
        reporter = PostingReporter(self)
        return await build(self.plan, self.context, outputs, self.env.load_images, reporter)

    def require_shell(self) -> None:
        """Raises unless the target has a container, and every step has its secrets."""
        executor.require_container(self.plan)
        executor.require_secrets(self.plan, self.context.fetcher.settings)

    async def prepare_shell(self) -> tuple[BuildStep, Task]:
        """Builds the target's dependencies, and returns what its own container would be given."""
        self.require_shell()
        return await executor.prepare_container(self.plan, self.context)


class PostingReporter(Reporter):
    """Also copies the reports to the folder of `--report`, and posts the summary in CI."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.plan, job.context.progress, job.context.logs)
        self._env, self._options = job.env, job.options

    def _announce(self, report: BuildReport) -> None:
        passed, folder = report.status == "passed", self._options.report
        if self._options.annotate:
            style: AnnotationStyle = "success" if passed else "error"
            self._env.annotate(render_markdown(report), style, report.title)
        if folder:
            write_reports(report, Path(folder))
            summary_parts(report).write(Path(folder))
        if not passed and (where := hints().report_page(Path(folder or self.logs, PAGE))):
            self.progress.say(where)


async def run_build(
    env: Environment, loaded: LoadedStack, options: BuildOptions, request: Request | None = None
) -> Receipt:
    """Builds into the output folder, and returns the receipt of the variant's first Python.

    Each other Python gets only its wheels, in a folder inside the output folder. If the first
    Python's image is checked, so is one for each other Python, which is then dropped. A release's
    sdist gets such a folder too.
    """
    out = output_folder(loaded, options)
    with recording():
        # The first build may add pins to the lock, which must not count as a change for the others.
        request = request or build_request(env, loaded, options)
        results, receipt = await _build_one(env, loaded, replace(options, out=out), request)
    output.remove_other_pythons(out)
    writes_wheels = options.wheels is None or options.wheels
    if receipt.target not in ("runtime", "wheels") or not writes_wheels:
        return receipt
    is_checked, built = receipt.target == "runtime" and options.check, [results]
    for other in loaded.other_pythons():
        python = other.toolchain.python
        own = _for_wheels_alone(options, out, f"python{python}")
        asked = replace(request, target="runtime" if is_checked else "wheels")
        if reused := next(filter(None, (_steps_for(python, each) for each in built)), None):
            env.say(f"Python {python} takes the wheels that are already built")
            if not is_checked:
                continue
            own, asked = replace(own, out=None, force=()), replace(asked, reused=reused)
        with recording(anew=True):
            results, _ = await _build_one(env, other, own, asked, keeps_images=False)
        built += [] if reused else [results]
    if request.release and releases_sdist(loaded):
        own = replace(_for_wheels_alone(options, out, SDIST), wheels=None)
        own = replace(own, force=[SDIST] if "engine" in options.force else [])
        with recording(anew=True):
            await _build_one(env, loaded, own, replace(request, target=SDIST))
    return receipt


def releases_sdist(loaded: LoadedStack) -> bool:
    """Whether a release of this variant and platform comes with the engine's sdist.

    Only the default variant's first platform has one, as PyPI takes one for each version.
    """
    stack, engine = loaded.stack, loaded.stack.engine
    is_first = loaded.platform == stack.variants[loaded.variant].platforms[0]
    if not (engine and is_first and loaded.variant == stack.default_variant):
        return False
    if SDIST in stack.components or engine.source.wheel:
        return False
    if engine.sdist is not None:
        return engine.sdist
    # pip would run no `build` command, and compile no kernels.
    return not (engine.build or engine.kernels) and (stack.ci.pypi or not stack.release.index)


def output_folder(loaded: LoadedStack, options: BuildOptions) -> Path:
    return Path(options.out or Path("dist", loaded.variant))


def build_request(env: Environment, loaded: LoadedStack, options: BuildOptions) -> Request:
    with timed("read the checkout's state"):
        request = request_for(env, loaded, options, with_changes=True)
    return replace(request, release=options.release)


async def outputs_for(env: Environment, loaded: LoadedStack, options: BuildOptions) -> Outputs:
    """Where the results go. A wrong name, key or folder raises here, before anything is built."""
    tag = Reference.to_write(options.tag, "--tag") if options.tag else None
    push = Reference.to_write(options.push, "--push") if options.push else None
    stages = options.stage or options.staging
    stage = layouts(loaded, [loaded.variant], options.staging)[0] if stages else None
    extras = Extras(
        options.attach_toolchain,
        await env.sbom_writer() if options.sbom else None,
        await env.signer(options.sign) if options.sign else None,
    )
    if folder := Path(options.out) if options.out else None:
        output.check_writable(folder)
    if options.report:
        Path(options.report).mkdir(parents=True, exist_ok=True)
    local = options.load and bool(tag or not (push or stage))
    images = Destination(tag, push, local, options.check, extras)
    return Outputs(folder, images, stage, wheels=options.wheels)


@asynccontextmanager
async def open_job(
    env: Environment, loaded: LoadedStack, options: BuildOptions, request: Request
) -> AsyncIterator[Job]:
    """Plans a build. Unless it is locked or a release, the pins that it lacks are added."""
    async with open_clients(env, options) as clients:
        fetcher, say = clients.fetcher, clients.progress.say
        if loaded.stack.notice:
            say(loaded.stack.notice.strip())
        with timed("plan, and lock missing pins"):
            plan = force(await pinned_plan(env, loaded, options, request, fetcher), options.force)

        async def replan(asked: MissingRequirementsError) -> Plan | None:
            if any(step.is_sdist and step.name == asked.step for step in plan.build_steps):
                asked.step = "engine"
            async with env.resolving_pins(loaded):
                return await replanned(loaded, request, fetcher, say, asked)

        with env.work_folder() as work:
            label = f"{plan.stack}-{plan.variant}"
            context = await make_context(
                env, loaded, options, clients, work, label, plan.base_images
            )
            context = replace(context, replan=None if _is_frozen(options) else replan)
            yield Job(env, loaded, options, request, plan, context)


async def pinned_plan(
    env: Environment, loaded: LoadedStack, options: BuildOptions, request: Request, fetcher: Fetcher
) -> Plan:
    """A plan with every pin in place."""
    if _is_frozen(options):
        return await locked_plan(loaded, request, fetcher, env.say, frozen=True)
    async with env.resolving_pins(loaded):
        plan = await locked_plan(loaded, request, fetcher, env.say)
    env.note_pins(plan)
    return plan


@asynccontextmanager
async def open_clients(env: Environment, options: BuildOptions) -> AsyncIterator[Clients]:
    progress = env.progress()
    with timed("open the caches"):
        stores = await env.stores(options, release=options.release)
        settings = settings_for(env, options)
    async with env.registries(settings) as registries:
        images = ImageStore.open(registries, options.image_store, options.read_image_stores)
        yield Clients(stores, images, env.fetcher(settings), progress)


def settings_for(env: Environment, options: BuildOptions) -> Settings:
    settings = replace(env.settings(), secrets=dict(options.secrets or {}), jobs=options.jobs)
    if not options.sccache:
        return settings
    # It imports boto3, which takes long.
    from kiln.store.sccache import SccacheBucket

    return settings.with_sccache(SccacheBucket(S3Location.parse(options.sccache)))


async def make_context(
    env: Environment,
    loaded: LoadedStack,
    options: BuildOptions,
    clients: Clients,
    work: Path,
    label: str,
    pulls: Sequence[str],
    *,
    lend_logins: bool = True,
) -> Context:
    """Assembles what the executor is handed. No other code makes a `Context`.

    `label` names the folder of the logs. `pulls` names the images that the builder may pull.
    Without `lend_logins`, containers get the mirrors' addresses without their logins.
    """
    settings, logs = clients.fetcher.settings, env.log_folder(label)
    lent = settings if lend_logins else settings.without_logins()
    with timed("choose the builder"):
        choice = await env.builder(loaded, options, lent, pulls, work, logs)
    return Context(
        builder=choice.builder,
        stores=clients.stores,
        images=clients.images,
        fetcher=clients.fetcher,
        progress=clients.progress,
        work=work,
        logs=logs,
        parallel=options.parallel,
        memory=options.memory,
        builder_choice=choice.reason,
        keep_going=options.keep_going,
        refused=env.refused_folder(label),
        source_copies=env.source_copies(label),
        builder_has=choice.has,
        builder_disk=choice.free_disk,
    )


async def check_on_dagger(
    builder: "DaggerBuilder", results: Results, context: Context, trial: Trial
) -> None:
    """Hands the target's image to a Dagger engine, and checks it there."""
    from kiln.builders.dagger import run_in

    with context.progress.running("check"):
        async with builder.connect():
            image = results.images[results.plan.target]
            container = await builder.pulled(image, context.registries, context.work)
            await trial(partial(run_in, container))


async def _build_one(
    env: Environment,
    loaded: LoadedStack,
    options: BuildOptions,
    request: Request,
    *,
    keeps_images: bool = True,
) -> tuple[Results, Receipt]:
    outputs = await outputs_for(env, loaded, options)
    if not keeps_images:
        outputs = replace(outputs, images=Destination(only_checked=True))
    async with open_job(env, loaded, options, request) as job:
        return await job.run(outputs)


def _is_frozen(options: BuildOptions) -> bool:
    return options.locked or options.release


def _steps_for(python: str, results: Results) -> dict[str, BuildStep]:
    """The steps of a build that also serve that Python, if all its public wheels do, as abi3's."""
    target = Target.of(python, PLATFORMS[results.plan.platform])
    unfit = {name for name, each in results.wheels.items() if not target.takes(each.filename, None)}
    if unfit & results.public_wheels.keys():
        return {}
    return {step.name: step for step in results.plan.build_steps if step.name not in unfit}


def _for_wheels_alone(options: BuildOptions, out: Path, folder: str) -> BuildOptions:
    """The same options for a build that keeps no image, and writes to a folder inside `out`."""
    return replace(
        options,
        out=out / folder,
        report=options.report and Path(options.report, folder),
        force=[name for name in options.force if name not in ("system", "base", "runtime")],
        tag=None,
        push=None,
        stage=False,
        staging=None,
        sbom=False,
        sign=None,
        attach_toolchain=False,
    )
