"""A whole build, from the plan to the output folder and the reports."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from anyio import from_thread, to_thread
from packaging.requirements import Requirement

from kiln.checks import installed
from kiln.checks.wheel import check_native_cpu, native_flags_in_env
from kiln.errors import DependenciesError, InputError, MissingRequirementsError, choices, first_leaf
from kiln.execute import output
from kiln.execute.context import Context
from kiln.execute.delivery import (
    NO_EXTRAS,
    Delivery,
    Destination,
    LoadImages,
    deliver,
    require_stageable,
    stage_build,
)
from kiln.execute.executor import executed, require_secrets
from kiln.execute.output import make_receipt
from kiln.execute.results import Output, Results
from kiln.execute.wheels import shared_as
from kiln.plan.actions import force
from kiln.plan.steps import Plan
from kiln.receipt import Receipt
from kiln.release.images.layout import Layout
from kiln.report.build_report import BuildReport, write_reports
from kiln.report.profile import Activity, Profile, recording, timed
from kiln.report.progress import Progress
from kiln.sources import declared
from kiln.tasks import in_thread

_NOWHERE = Destination()


@dataclass(frozen=True)
class Outputs:
    """Where the results go. Whatever is left out is not done."""

    folder: Path | None = None
    images: Destination = _NOWHERE
    stage: Layout | None = None
    # The commit to stage the images under, if not the plan's.
    commit: str | None = None
    # The steps whose wheels go to the folder, if not all.
    wheels: Collection[str] | None = None
    # Whether the caller adds the other wheels to the folder.
    adds_wheels: bool = False


class Reporter:
    """Writes a build's reports beside its logs, whether it passes or not."""

    def __init__(self, plan: Plan, progress: Progress, logs: Path) -> None:
        self.plan = plan
        self.progress = progress
        self.logs = logs
        self.report: BuildReport | None = None
        self._whole: Activity

    def passed(self, receipt: Receipt, *, has_all_wheels: bool = True) -> dict[str, Path]:
        """Returns the reports' files, for the output folder."""
        spans, profile = self.progress.spans(), Profile.of(self._whole)
        self.report = BuildReport(self.plan, "passed", spans, profile, receipt, "", has_all_wheels)
        return write_reports(self.report, self.logs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Nothing is announced before the block ends, as it may still fail."""
        try:
            with recording() as self._whole:
                yield
        except BaseException as raised:
            error, spans = first_leaf(raised), self.progress.spans()
            profile = Profile.of(self._whole)
            self.report = (
                BuildReport(self.plan, "failed", spans, profile, error=str(error))
                if isinstance(error, Exception)
                else BuildReport(self.plan, "interrupted", spans, profile)
            )
            with suppress(OSError):
                write_reports(self.report, self.logs)
                self._announce(self.report)
            raise
        if self.report:
            self._announce(self.report)

    def _announce(self, report: BuildReport) -> None:
        """A front end that can show the final report elsewhere does so here."""


async def build(
    plan: Plan,
    context: Context,
    outputs: Outputs,
    load: LoadImages,
    reporter: Reporter | None = None,
) -> tuple[Results, Receipt]:
    progress, push, stage = context.progress, outputs.images.push, outputs.stage
    commit = outputs.commit or plan.revision.commit
    _refuse_mistakes(plan, context, outputs, commit)
    builder = f" with {context.builder_choice}" if context.builder_choice else ""
    progress.say("\n".join([f"Building {plan}{builder}", *plan.skips]))
    last = ["check", "push"] if push else ["check"] if plan.image_targets else []
    last += ["stage"] if stage else []
    reporter = reporter or Reporter(plan, progress, context.logs)
    with reporter.watching():
        # A wrong address or login is better found now than after the build.
        for repository in filter(None, (push, stage.staging if stage else None)):
            with timed("try the registry"):
                await context.registries.check_push(repository)
        delivery, staged = Delivery(), dict[str, str]()
        async with AsyncExitStack() as held:
            held.enter_context(progress.showing([*plan.steps, *last]))
            wanted = _wanted(plan, outputs)
            results = await _run(plan, replace(context, wanted=wanted), reporter, held)
            with timed("compare the wheels"):
                shared = await in_thread(_shared_files, results)
            for warning in installed.conflict_warnings(shared, plan.checks.shared_files):
                progress.warn(warning)
            if plan.image_targets:
                results, delivery = await deliver(results, context, outputs.images, load)
            if stage and commit:
                with progress.running("stage"), timed("push the images", "stage"):
                    extras = outputs.images.extras
                    staged = await stage_build(results, context, stage, commit, extras)
        receipt = make_receipt(results, delivery.loaded, delivery.pushed, staged)
        if outputs.folder:
            has_all = outputs.wheels is None or outputs.adds_wheels
            reports = partial(reporter.passed, receipt, has_all_wheels=has_all)
            write = partial(
                output.write_output, outputs.folder, results, receipt, only=outputs.wheels
            )
            check = from_thread.check_cancelled
            await to_thread.run_sync(write, delivery.archives, reports, progress.say, check)
    return results, receipt


async def build_shard(plan: Plan, context: Context, reporter: Reporter) -> Output:
    """Run a plan whose target is a shard. An output that is not new is the stored compile."""
    require_secrets(plan, context.fetcher.settings)
    with reporter.watching(), context.progress.showing(plan.steps):
        async with AsyncExitStack() as held:
            results = await _run(plan, replace(context, wanted=()), reporter, held)
    return results.outputs[plan.target]


async def _run(plan: Plan, context: Context, reporter: Reporter, held: AsyncExitStack) -> Results:
    """Execute the plan. Plan again if a build back end or the engine's wheel asks for packages.

    Finished steps are stored by then. The last run's entries stay in use until `held` is closed.
    """
    while True:
        run = await held.enter_async_context(AsyncExitStack())
        try:
            results = await run.enter_async_context(executed(plan, context))
        except Exception as raised:
            error = first_leaf(raised)
            if not (isinstance(error, MissingRequirementsError) and context.replan):
                raise
            if (again := await context.replan(error)) is None:
                raise
        else:
            asked = _dependencies(results) if plan.dynamic_dependencies else None
            if not (asked and context.replan and (again := await context.replan(asked))):
                return results
        await run.aclose()
        plan = reporter.plan = force(again, plan.forced)
        context = replace(context, work=Path(tempfile.mkdtemp(prefix=".", dir=context.work)))


def _dependencies(results: Results) -> DependenciesError | None:
    """What the engine's wheel requires of the image, beside the wheels of this build."""
    wheels = results.wheels
    if "system" not in results.plan.steps or "engine" not in wheels:
        return None
    headers = "".join(f"Requires-Dist: {text}\n" for text in wheels["engine"].wheel.requires)
    asked = DependenciesError("the engine's wheel has dependencies", "Lock them.")
    asked.step, built = "engine", {each.wheel.name for each in wheels.values()}
    asked.requirements = tuple(
        text
        for text in declared.in_metadata(headers)
        if declared.DIRECT not in text and Requirement(text).name not in built
    )
    return asked


def _wanted(plan: Plan, outputs: Outputs) -> Collection[str]:
    if outputs.folder is None:
        return ()
    steps = plan.build_steps
    files = [step.name for step in steps if step.name == plan.target and step.output != "wheels"]
    wheels = [step.name for step in steps if step.is_public or step.name == plan.target]
    return {*files, *(wheels if outputs.wheels is None else outputs.wheels)}


def _shared_files(results: Results) -> dict[str, list[str]]:
    """The files that two wheels hold. Only wheels that share a top-level name are opened."""
    wheels = results.wheels
    tops = {name: {*output.wheel.tops} for name, output in wheels.items()}
    names = [a for a in tops if any(tops[a] & tops[b] for b in tops if b != a)]
    return installed.files_in_conflict([wheels[name].files.path() for name in names])


def _refuse_mistakes(plan: Plan, context: Context, outputs: Outputs, commit: str | None) -> None:
    known = [step.name for step in plan.build_steps if step.is_public]
    for name in {*(outputs.wheels or ())} - {*known}:
        raise InputError(f'--wheels: this build has no wheel of "{name}"', choices(name, known))
    push, extras = outputs.images.push, outputs.images.extras
    require_secrets(plan, context.fetcher.settings)
    for step in plan.build_steps:
        check_native_cpu(step, native_flags_in_env(step), shared_as(plan, context))
    if push and not plan.image_targets:
        raise InputError(
            f"--target {plan.target} makes no image to push", "Leave out --push or --target."
        )
    if extras != NO_EXTRAS and not (push or outputs.stage):
        raise InputError("attachments need an image that is pushed", "Pass --push or --stage.")
    if extras.toolchain and not context.images.own:
        raise InputError(
            "the toolchain can be attached only from an image store", "Pass --image-store."
        )
    if plan.release and "toolchain" in plan.steps and not context.images.own:
        context.progress.warn(
            "without --image-store, nobody can get this toolchain to reproduce the build"
        )
    if outputs.stage:
        require_stageable(plan)
        if commit is None:
            raise InputError(
                "staging needs a commit, and the source is not in a git checkout",
                "Build from a git checkout.",
            )
