"""`kiln build`: gathers what the build needs from this machine, and runs it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kiln.commands import cache_scopes
from kiln.commands.delivery import load_images
from kiln.commands.reporting import LocalReporter
from kiln.execute import output
from kiln.execute.build import Outputs, build
from kiln.execute.context import DEFAULT_PARALLEL, Context
from kiln.execute.delivery import NO_EXTRAS, Destination, Extras
from kiln.host.builders import choose_builder
from kiln.host.engines import work_folder
from kiln.host.environment import build_settings, host_fetcher, open_stores
from kiln.host.state import new_log_folder, refused_folder
from kiln.lock import locked_plan, replanned
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.plan.actions import force
from kiln.plan.planner import Request
from kiln.receipt import Receipt
from kiln.release.images.layout import Layout
from kiln.report.progress import Progress
from kiln.stack.fields import PLATFORMS
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore
from kiln.wheels.tags import Target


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
    read_stores: Sequence[str] | None = ()
    image_store: str | None = None
    read_image_stores: Sequence[str] | None = ()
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
    keep_going: bool = False
    # The steps whose wheels go to `out`, if not all.
    wheels: Sequence[str] | None = None


async def run_job(job: Job) -> Receipt:
    """Returns the receipt of the first Python. Each other one gets a folder inside `out`."""
    receipts = [await _run_one(job)]
    output.remove_other_pythons(job.out)
    if receipts[0].target not in ("runtime", "wheels") or not (job.wheels is None or job.wheels):
        return receipts[0]
    for loaded in job.stack.other_pythons():
        python = loaded.toolchain.python
        if any(_serves(each, python) for each in receipts):
            Progress().say(f"Python {python} takes the wheels that are already built")
            continue
        request, out = replace(job.request, target="wheels"), job.out / f"python{python}"
        wheels_only = replace(job, tag=None, push=None, stage=None, extras=NO_EXTRAS)
        forced = [name for name in job.force if name not in ("system", "base", "runtime")]
        report = job.report and job.report / out.name
        own = replace(wheels_only, stack=loaded, request=request, out=out, force=forced)
        receipts.append(await _run_one(replace(own, report=report)))
    return receipts[0]


def _serves(receipt: Receipt, python: str) -> bool:
    """Whether that Python can install every wheel, as with the stable ABI."""
    target = Target.of(python, PLATFORMS[receipt.platform])
    return all(target.takes(wheel.filename, None) for wheel in receipt.wheels)


def _free_in_docker() -> int | None:
    """None unless the engine's folder is on this machine."""
    from kiln.host import engines

    with suppress(OSError):
        if (client := engines.find_docker()) and client.api.base_url == "http+docker://localhost":
            return shutil.disk_usage(client.info()["DockerRootDir"]).free
    return None


async def _run_one(job: Job) -> Receipt:
    progress = Progress()
    tag = Reference.to_write(job.tag, "--tag") if job.tag else None
    push = Reference.to_write(job.push, "--push") if job.push else None
    stores = open_stores(job.store, job.read_stores)
    output.check_writable(job.out)
    if job.report:
        job.report.mkdir(parents=True, exist_ok=True)
    layer_cache = cache_scopes.layer_cache(job.layer_cache, job.stack) if job.layer_cache else None
    settings = build_settings(job.secrets, job.jobs, job.sccache)
    fetcher = host_fetcher(settings)
    registries = Registries(settings.tls, fetcher.logins)
    images = ImageStore.open(registries, job.image_store, job.read_image_stores)
    if job.stack.stack.notice:
        progress.say(job.stack.stack.notice.strip())
    plan = await locked_plan(job.stack, job.request, fetcher, progress.say, frozen=job.locked)
    plan = force(plan, job.force)
    logs = new_log_folder(f"{plan.stack}-{plan.variant}")
    local = job.load and bool(job.tag or not (push or job.stage))
    outputs = Outputs(job.out, Destination(tag, push, local, job.check, job.extras), job.stage)
    outputs = replace(outputs, wheels=job.wheels)
    reporter = LocalReporter(plan, progress, logs, job.report, job.annotate)
    with work_folder() as work:
        builder, choice = choose_builder(
            job.builder, settings, logs, layer_cache, plan.base_images, work
        )
        context = Context(builder, stores, images, fetcher, progress, work, logs)
        context = replace(context, parallel=job.parallel, memory=job.memory, builder_choice=choice)
        refused = refused_folder(f"{plan.stack}-{plan.variant}")
        context = replace(context, keep_going=job.keep_going, refused=refused)
        if builder.name == "bake" and job.builder in (None, "bake"):
            context = replace(context, builder_disk=_free_in_docker)
        if not (job.locked or plan.release):
            again = partial(replanned, job.stack, job.request, fetcher, progress.say)
            context = replace(context, replan=again)
        async with registries:
            return (await build(plan, context, outputs, load_images, reporter))[1]
