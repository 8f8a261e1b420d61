"""Plans a pipeline's run from this checkout and the stores."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kiln.errors import InputError, choices
from kiln.host import checkout
from kiln.host.builders import parse_builder
from kiln.host.ci_event import Event
from kiln.host.clients import host_registries
from kiln.host.state import HostState
from kiln.host.stores import open_stores
from kiln.local.plan import stored_images
from kiln.masking import find_logins
from kiln.pipelines import jobs as graph
from kiln.pipelines.commands import is_forced
from kiln.pipelines.jobs import Job, Target
from kiln.pipelines.places import Places
from kiln.pipelines.run import Inputs, Run
from kiln.plan.pending import pending
from kiln.plan.planner import Request, make_plan
from kiln.release.channel import Channel
from kiln.sources.wants import describe
from kiln.stack.document import shown
from kiln.stack.load import load
from kiln.stack.lock import read_locks
from kiln.stack.soundness import TEST
from kiln.testing import selection
from kiln.testing.changes import changes_of

Say = Callable[[str], None]

_SHOWN = "which anyone could read in the pipeline"


def open_run(
    stack: str | None, source: Path, store: str | None, image_store: str | None, inputs: Inputs
) -> Run:
    loaded = load(stack, source)
    if first := next(iter(loaded.stack.ci.variants), None):
        loaded = loaded.select(first, None)
    home, folder = checkout.home_of(loaded), source.resolve()
    top = checkout.top_of(folder) or Path.cwd()
    if stack and Path(stack).is_absolute() and Path(stack).is_relative_to(top):
        stack = os.path.relpath(stack, folder)
    where = [f"--stack={stack}"] if stack else []
    where += [f"--source={os.path.relpath(folder, top)}"] if folder != top else []
    if inputs.version is None:
        inputs = replace(
            inputs, version=checkout.revision_of(loaded, None, with_changes=False).version
        )
    for option, text in {"--stack": stack, "--store": store, "--image-store": image_store}.items():
        if find_logins(text or ""):
            raise InputError(f"{option} holds a login, {_SHOWN}", "Leave the login out.")
    commit = checkout.resolved(home, "HEAD") or "no-commit"
    run = Run(loaded, Event.of(os.environ), commit, inputs, where, store, image_store)
    if inputs.release:
        run.require_releasable(checkout.tags_of(home, None, None))
    return run


def jobs_of(run: Run) -> list[Job]:
    loaded, lock = run.loaded, read_locks(run.loaded)
    image_overrides = HostState.load().image_overrides()
    revision = checkout.revision_of(loaded, run.inputs.version, with_changes=False)
    targets = []
    for variant in loaded.stack.ci.variants or loaded.stack.variants:
        for platform in loaded.select(variant, None).stack.variants[variant].platforms:
            own = loaded.select(variant, platform)
            if any(map(find_logins, own.stack.ci.setup)):
                raise own.root.find("ci", "setup").error(
                    f"ci.setup holds a login, {_SHOWN}",
                    "Write $NAME in its place, and give the job that variable as a secret.",
                )
            if builder := own.stack.ci.builder:
                parse_builder(builder)
            gpu_archs = run.inputs.gpu_archs_of(own.toolchain.backend)
            # The test image needs all that the runtime image does.
            last = TEST if own.stack.tests else None
            request = Request(variant, gpu_archs, platform, last, revision=revision)
            targets.append(Target(own, make_plan(own, lock, request, image_overrides)))
    if loaded.stack.ci.pypi and not loaded.stack.default_variant:
        raise loaded.root.find("ci", "pypi").error(
            "PyPI takes the default variant's wheels, and the stack has none",
            "Set default_variant.",
        )
    return graph.all_jobs(targets)


def job_named(run: Run, name: str) -> Job:
    """Refuses a job that this run may not have."""
    jobs = {each.id: each for each in jobs_of(run)}
    if name not in jobs:
        raise InputError(f'the pipeline has no job "{name}"', choices(name, jobs))
    found = jobs[name]
    channel = Channel.release if run.inputs.release else Channel.nightly
    if found.channels and not run.is_trusted:
        raise InputError(
            f'"{name}" is not for a pull request or a side branch', "Run it on the main branch."
        )
    if found.channels and channel not in found.channels:
        raise InputError(
            f'"{name}" is not part of this kind of run', "A release's jobs take --release."
        )
    return found


async def due_jobs(run: Run, say: Say) -> list[Job]:
    """Those of this run, less the steps that are stored and the tests that nothing affects."""

    def warn(text: str) -> None:
        say(f"warning: {text}")

    jobs = jobs_of(run)
    changes = selection.Changes(everything="all that may be published is tested")
    if not run.is_trusted and any(job.kind == "test" for job in jobs):
        changes = changes_of(run.loaded, None, warn)
    if not any((run.store, run.loaded.stack.ci.store, os.environ.get("KILN_STORE"))):
        warn("there is no shared store, so each runner builds all that it needs. Set ci.store")
    due = {job.id for job in jobs if not job.channels or run.channel in job.channels}
    if run.inputs.awaits_release:
        due -= {job.id for job in jobs if job.kind == "index"}
    for target in (job.targets[0] for job in jobs if job.kind == "wheels"):
        _require_lock(run, target, warn)
        own = [job for job in jobs if job.targets[0] is target]
        places, tests = Places.of(run, target.loaded), target.loaded.stack.tests
        steps = await _unstored(target, places, warn)
        if not (tests or run.channel):
            steps.discard("system")
        due -= {
            j.id for j in own if j.kind == "step" and not (j.name in steps or is_forced(run, j))
        }
        choices = selection.choose(tests, changes) if tests else []
        if tests and target.plan.gpu_archs and not target.loaded.stack.ci.gpu_runner:
            for name in (name for name, area in tests.areas.items() if area.gpus):
                warn(f'"{name}" is not tested for {target.plan}, which has no ci.gpu_runner')
        idle = {choice.area for choice in choices if not choice.runs}
        due -= {job.id for job in own if job.kind == "test" and job.name in idle}
        if tests and (not places.image_store or await has_test_image(run, target)):
            due -= {job.id for job in own if job.kind == "test-image"}
    return graph.only(jobs, due)


async def has_test_image(run: Run, target: Target) -> bool:
    if (image := Places.of(run, target.loaded).test_image(run, target)) is None:
        return False
    async with host_registries() as registries:
        return await registries.resolve(image.tagged(f"{image.tag}-test")) is not None


async def _unstored(target: Target, places: Places, warn: Say) -> set[str]:
    stores = open_stores(places.store, _listed(places.read_store))
    others = _listed(places.read_image_store)
    images = await stored_images(target.plan, places.image_store, others, warn)
    steps = pending(target.plan, lambda s: s.name in images or stores.record(s.key) is not None)
    # Only an image store can hand a toolchain on.
    return steps if places.image_store and "toolchain" not in images else steps - {"toolchain"}


def _listed(place: str | None) -> Sequence[str]:
    return [place] if place else []


def _require_lock(run: Run, target: Target, warn: Say) -> None:
    """Jobs that each resolved the pins could disagree."""
    if unlocked := target.plan.unlocked:
        cause = f"{shown(run.loaded.lock_file)} does not pin {describe(unlocked[:3])}"
        if run.event.host:
            raise InputError(cause, "Run `kiln lock`, and commit the result.")
        warn(f"{cause}, and jobs refuse that. Run `kiln lock`")
