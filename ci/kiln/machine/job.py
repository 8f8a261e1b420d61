"""The main job as the command line runs it, from the stack to the output folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kiln.build import output
from kiln.build.context import DEFAULT_PARALLEL, Context
from kiln.build.receipt import Receipt, make_receipt
from kiln.build.runner import require_secrets, run_plan
from kiln.errors import InputError
from kiln.images.reference import Reference
from kiln.images.registry import Registries
from kiln.machine import scopes, wiring
from kiln.machine.delivery import Delivery, Order, deliver
from kiln.machine.reporting import Reporter
from kiln.machine.state import open_stores
from kiln.plan.locking import locked_plan
from kiln.plan.pending import force
from kiln.plan.planner import Request
from kiln.release.built import NO_EXTRAS, Extras, require_stageable, stage_build
from kiln.release.layout import Layout
from kiln.report.progress import Progress
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore


@dataclass(frozen=True)
class Job:
    stack: LoadedStack
    request: Request
    out: Path
    builder: str | None = None
    tag: str | None = None
    push: str | None = None
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    store: str | None = None
    read_stores: Sequence[str] = ()
    image_store: str | None = None
    read_image_stores: Sequence[str] = ()
    sccache: str | None = None
    check: bool = True
    force: Sequence[str] = ()
    memory: int | None = None
    jobs: int | None = None
    parallel: int = DEFAULT_PARALLEL
    locked: bool = False
    # Where its images are staged, if they are.
    stage: Layout | None = None
    extras: Extras = NO_EXTRAS
    layer_cache: str | None = None
    # Whether an image that is not pushed is handed to Docker.
    load: bool = True
    # A folder that gets the reports even if the build fails, and whether CI's page gets one.
    report: Path | None = None
    annotate: bool = False


async def run_job(job: Job) -> Receipt:
    progress = Progress()
    tag = Reference.to_write(job.tag or f"localhost/{job.stack.stack.name}", "--tag")
    push = Reference.to_write(job.push, "--push") if job.push else None
    stores = open_stores(job.store, job.read_stores)
    output.check_writable(job.out)
    if job.report:
        job.report.mkdir(parents=True, exist_ok=True)
    layer_cache = scopes.layer_cache(job.layer_cache, job.stack) if job.layer_cache else None
    settings = wiring.build_settings(job.secrets, job.jobs, job.sccache)
    fetcher = wiring.host_fetcher(settings)
    registries = Registries(settings.tls, fetcher.logins)
    images = ImageStore.open(registries, job.image_store, job.read_image_stores)
    if job.stack.stack.notice:
        progress.say(job.stack.stack.notice.strip())
    plan = await locked_plan(job.stack, job.request, fetcher, progress.say, frozen=job.locked)
    plan = force(plan, job.force)
    require_secrets(plan, settings)
    if push and not plan.image_targets:
        raise InputError(
            f"--target {plan.target} makes no image to push", "Leave out --push or --target."
        )
    if job.extras != NO_EXTRAS and not (push or job.stage):
        raise InputError("there is no pushed image to attach to", "Pass --push or --stage.")
    if job.extras.toolchain and not images.own:
        raise InputError("only a toolchain that was kept can be attached", "Pass --image-store.")
    if plan.release and "toolchain" in plan.steps and not images.own:
        progress.warn("without --image-store, nobody can get this toolchain to reproduce the build")
    commit = plan.revision.commit
    if job.stage:
        require_stageable(plan)
        if commit is None:
            raise InputError(
                "staging needs a commit, and the source is not in a git checkout", "Build from one."
            )

    logs = wiring.new_log_folder(f"{plan.stack}-{plan.variant}")
    builder, reason = wiring.choose_builder(job.builder, settings, logs, layer_cache)
    progress.say("\n".join([f"Building {plan} with {reason}", *plan.skips]))
    local = job.load and bool(job.tag or not (push or job.stage))
    order = Order(tag, push, local, job.check, job.extras)
    reporter = Reporter(plan, progress, logs, job.report, job.annotate)
    with reporter.watching(), wiring.work_folder() as work:
        context = Context(
            builder, stores, images, fetcher, progress, work, logs, job.parallel, job.memory
        )
        last = ["check", "push"] if push else ["check"] if plan.image_targets else []
        last += ["stage"] if job.stage else []
        staged: dict[str, str] = {}
        async with registries:
            # A wrong address or login is better found now than after the build.
            for repository in filter(None, (push, job.stage.staging if job.stage else None)):
                await registries.check_push(repository)
            with progress.showing([*plan.steps, *last]):
                results = await run_plan(plan, context)
                delivery = await deliver(results, context, order) if last else Delivery()
                if job.stage and commit:
                    with progress.running("stage"):
                        staged = await stage_build(results, context, job.stage, commit, job.extras)
        receipt = make_receipt(results, delivery.loaded, delivery.pushed, staged)
        output.write_output(job.out, results, receipt, delivery.archives, reporter.passed(receipt))
    return receipt
