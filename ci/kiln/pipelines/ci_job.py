"""Plans a pipeline's run from the checkout and the stores, and runs one of its jobs."""

import json
import math
import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import anyio

from kiln import process
from kiln.commands.options import PlanOptions
from kiln.commands.plan import stored_images
from kiln.errors import InputError, KilnError, ServiceError, choices
from kiln.files import own_folder
from kiln.host import checkout, ci
from kiln.host.builders import parse_builder
from kiln.host.ci import Event
from kiln.host.engines import work_folder
from kiln.host.environment import Host, host_registries, open_stores
from kiln.host.state import HostState
from kiln.masking import find_logins
from kiln.pipelines import jobs as graph
from kiln.pipelines.commands import Command, Places, artifacts, command_line, commands, is_forced
from kiln.pipelines.github import HOSTED_SECONDS
from kiln.pipelines.jobs import CiJob, CiRun, CiTarget, Inputs, is_for_pypi, is_for_signing
from kiln.plan.actions import steps_to_run
from kiln.plan.planner import Request, make_plan
from kiln.release.channel import Channel
from kiln.report.build_report import SUMMARY, Summary
from kiln.report.text import duration, markdown_code, markdown_document, markdown_text
from kiln.sources.kinds import describe
from kiln.stack.document import shown
from kiln.stack.load import load
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import read_locks
from kiln.stack.validation import TEST
from kiln.store.history import work_left
from kiln.testing import areas

_SHOWN = "which anyone could read in the pipeline"
# A command gets its stores as options. It must not find others in these variables.
_UNSET = dict.fromkeys(("KILN_STORE", "KILN_IMAGE_STORE", "KILN_SCCACHE", "KILN_LAYER_CACHE"), "")
_PAUSE_SECONDS = 5

Say = Callable[[str], None]


def open_run(
    stack: str | None, source: Path, store: str | None, image_store: str | None, inputs: Inputs
) -> CiRun:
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
    run = CiRun(loaded, Event.of(os.environ), commit, inputs, where, store, image_store)
    if inputs.release:
        run.require_releasable(checkout.tags_of(home, None, None))
    return run


def jobs_of(run: CiRun) -> list[CiJob]:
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
            targets.append(CiTarget(own, make_plan(own, lock, request, image_overrides)))
    if loaded.stack.ci.pypi and not loaded.stack.default_variant:
        raise loaded.root.find("ci", "pypi").error(
            "PyPI takes the default variant's wheels, and the stack has none",
            "Set default_variant.",
        )
    return graph.all_jobs(targets)


def job_named(run: CiRun, name: str) -> CiJob:
    """The job with this ID. Refuses a job that this kind of run must not have."""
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


async def due_jobs(run: CiRun, say: Say) -> list[CiJob]:
    """The jobs of this run, without stored steps and without tests that no change affects."""

    def warn(text: str) -> None:
        say(f"warning: {text}")

    jobs = jobs_of(run)
    changes = areas.Changes(everything="all that may be published is tested")
    if not run.is_trusted and any(job.kind == "test" for job in jobs):
        changes = checkout.changes_of(run.loaded, None, warn)
    if not _has_shared_store(run, run.loaded):
        warn("there is no shared store, so each runner builds all that it needs. Set ci.store")
    due = {job.id for job in jobs if not job.channels or run.channel in job.channels}
    if run.inputs.awaits_release:
        due -= {job.id for job in jobs if job.kind == "index"}
    for target in (job.targets[0] for job in jobs if job.kind == "wheels"):
        _require_lock(run, target, warn)
        own = [job for job in jobs if job.targets[0] is target]
        places, tests = Places.of(run, target.loaded), target.loaded.stack.tests
        steps, compiling = await _unstored(target, places, warn)
        if not (tests or run.channel):
            steps.discard("system")
        due -= {
            j.id for j in own if j.kind == "step" and not (j.name in steps or is_forced(run, j))
        }
        compiling |= {job.name for job in own if is_forced(run, job)}
        sharded = _worth_sharding(run, target, compiling, warn)
        due -= {job.id for job in own if job.kind == "shard" and job.name not in sharded}
        choices = areas.choose_areas(tests, changes) if tests else []
        if tests and target.plan.gpu_archs and not target.loaded.stack.ci.gpu_runner:
            for name in (name for name, area in tests.areas.items() if area.gpus):
                warn(f'"{name}" is not tested for {target.plan}, which has no ci.gpu_runner')
        idle = {choice.area for choice in choices if not choice.runs}
        due -= {job.id for job in own if job.kind == "test" and job.name in idle}
        if tests and (not places.image_store or await _has_test_image(run, target)):
            due -= {job.id for job in own if job.kind == "test-image"}
    return graph.only(jobs, due)


async def perform(run: CiRun, job: CiJob, retries: int, say: Say) -> int:
    """Runs a job's commands, and posts the result on the build's page.

    Returns the exit code of the first command that fails, or 0.
    """
    if job.kind == "test-image" and await _has_test_image(run, job.targets[0]):
        say("This commit's test image exists.")
        return 0
    own_folder()
    Summary.remove(kept := Path(artifacts(job)))
    with work_folder() as work, anyio.move_on_after(limit := _time_limit(job)) as timer:
        todo, code, printed = commands(run, job, work / "out"), 0, ""
        for command in todo:
            code, printed = await _attempts(command, _unset(job, command), retries, work, say)
            print(printed, end="", flush=True)
            if code:
                break
    if timer.cancelled_caught:
        say(f"This shard was stopped after {duration(limit)}, before its job's time limit.")
        code = KilnError.exit_code
    if job.kind == "shard" and code:
        note = f"{markdown_text(job.label)} did not finish. The step's own job compiles the rest.\n"
        ci.annotate(note, "warning", job.id, say)
        return code
    # `kiln test` has posted its own summary.
    if job.kind == "test" and (kept / SUMMARY).is_file():
        return code
    summary = Summary.read(kept)
    if (
        text := _failure(job, command, code, summary)
        if code
        else _success(job, todo, printed, summary)
    ):
        ci.annotate(text, "error" if code else "success", job.id, say)
    elif ci.is_retry():
        # This annotation replaces the failure that the earlier attempt posted.
        ci.annotate(f"{markdown_text(job.label)} passed on a retry.\n", "success", job.id, say)
    return code


def _time_limit(job: CiJob) -> float:
    """A shard stops by itself, because a job that its CI provider cancels can fail the build."""
    if job.kind != "shard":
        return math.inf
    is_hosted = os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"
    seconds = min(job.timeout, HOSTED_SECONDS) if is_hosted else job.timeout
    # The rest is for the checkout and ci.setup, which came before.
    return seconds - min(graph.OVERHEAD_SECONDS / 2, seconds / 4)


def _has_shared_store(run: CiRun, loaded: LoadedStack) -> bool:
    return any((run.store, loaded.stack.ci.store, os.environ.get("KILN_STORE")))


def _worth_sharding(
    run: CiRun, target: CiTarget, compiling: Collection[str], warn: Say
) -> set[str]:
    """The steps whose shards are due. Warns of those that have to compile without theirs."""
    found = set()
    for step in target.plan.build_steps:
        if step.name in target.shards and step.name in compiling:
            problem = Places.of(run, target.loaded).shard_problem(run)
            shared = _has_shared_store(run, target.loaded)
            if not (problem or shared) and any(name in compiling for name in step.needs):
                problem = "each shard would build its dependencies again. Set ci.store"
            if problem:
                warn(f'"{step.name}" of {target.plan} compiles in one job: {problem}')
            else:
                found.add(step.name)
    return found


async def _has_test_image(run: CiRun, target: CiTarget) -> bool:
    if (image := Places.of(run, target.loaded).test_image(run, target)) is None:
        return False
    async with host_registries() as registries:
        return await registries.resolve(image.tagged(f"{image.tag}-test")) is not None


async def _unstored(target: CiTarget, places: Places, warn: Say) -> tuple[set[str], set[str]]:
    """The steps that have work left, and those of them that must compile."""
    stores = open_stores(places.store, _listed(places.read_store))
    others = _listed(places.read_image_store)
    options = PlanOptions(image_store=places.image_store, read_image_stores=others)
    images = await stored_images(Host(), target.plan, options, warn)
    work = await work_left(target.plan, stores, images)
    steps = steps_to_run(target.plan, work)
    # Only an image store can hand a toolchain on.
    if not places.image_store or "toolchain" in images:
        steps.discard("toolchain")
    return steps, {name for name, left in work.items() if left.compiles}


def _listed(place: str | None) -> Sequence[str]:
    return [place] if place else []


def _require_lock(run: CiRun, target: CiTarget, warn: Say) -> None:
    """Refuses an incomplete lock in CI, where each job could resolve different pins."""
    if unlocked := target.plan.unlocked:
        cause = f"{shown(run.loaded.lock_file)} does not pin {describe(unlocked[:3])}"
        if run.event.provider:
            raise InputError(cause, "Run `kiln lock`, and commit the result.")
        warn(f"{cause}, and jobs refuse that. Run `kiln lock`")


def _unset(job: CiJob, command: Command) -> dict[str, str]:
    """The variables to empty for a command: the stores, and secrets that are for other commands.

    A Buildkite agent gives every job the same variables.
    """
    is_pypi = command[:2] == ["publish", "pypi"]
    uploads = is_pypi and "--dry-run" not in command
    signs = any(word.startswith("--sign=") for word in command)
    names = [
        name
        for name in os.environ
        if (is_for_pypi(name) and not uploads) or (is_for_signing(job.ci, name) and not signs)
    ]
    kept = {name for name in names if f"--secret={name}" in command}
    kept |= {graph.PYPI_ADDRESS} if is_pypi else set()
    return _UNSET | {name: "" for name in names if name not in kept}


async def _attempts(
    command: Command, env: dict[str, str], retries: int, work: Path, say: Say
) -> tuple[int, str]:
    """Runs a command, again if a service failed. Returns its exit code and standard output."""
    output = work / "printed"
    # -P, as the project may have a folder named like one of kiln's imports.
    program = [sys.executable, "-P", "-m", "kiln", *command]
    for attempt in range(retries + 1):
        await anyio.sleep(_PAUSE_SECONDS * attempt**3)
        say(f"$ {command_line(command)}")
        code = await process.run_logged(program, env=env, cwd=Path(), log=output, errors=False)
        if code != ServiceError.exit_code:
            break
    # A shell reports a signal as 128 plus its number.
    return (code if code >= 0 else 128 - code), output.read_text(errors="replace")


def _failure(job: CiJob, command: Command, code: int, summary: Summary | None) -> str:
    if command[0] == "build" and summary and not summary.passed:
        return summary.markdown()
    return markdown_document(
        f"### Failed: {markdown_text(job.label)}",
        f"This ended with exit code {code}, and the job's log says why:",
        markdown_code(command_line(command), "sh"),
    )


def _success(
    job: CiJob, done: Sequence[Command], printed: str, summary: Summary | None
) -> str | None:
    """The annotation of a job that passed. Only a job with something to install or pull has one."""
    built = summary.body if summary else ""
    title = f"### Published: {markdown_text(job.label)}"
    if job.kind == "wheels" and (len(done) == 1 or "--dry-run" in done[-1]):
        return summary.markdown("In this job's artifacts:") if summary else None
    if job.kind in ("wheels", "index"):
        published = json.loads(printed)
        lines = [f"# {target}\n{command}" for target, command in published["commands"].items()]
        notes = map(markdown_text, (*published["views"], *published["notes"]))
        head = built.rstrip() if job.kind == "wheels" else title
        return markdown_document(head, *notes, markdown_code("\n".join(lines), "sh"))
    if job.kind == "promote":
        report = json.loads(printed)
        pulls = "\n".join(f"docker pull {name}" for name in report["written"])
        notes = map(markdown_text, report["notes"])
        return markdown_document(title, markdown_code(pulls, "sh") if pulls else None, *notes)
    return built if job.kind in ("images", "test-image") else None
