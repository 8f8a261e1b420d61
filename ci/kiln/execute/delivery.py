"""Delivers a build's images: checks them, hands them to the user, pushes and stages them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from kiln.errors import InputError, ServiceError
from kiln.execute.check import Check, RunInImage, Trial
from kiln.execute.context import Context
from kiln.execute.images import setting_aside
from kiln.execute.output import make_receipt
from kiln.execute.results import Output, Results
from kiln.execute.runner import Run
from kiln.files import sha256_json
from kiln.oci import attachments
from kiln.oci.image import MANIFEST, Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import DamagedImageError
from kiln.oci.session import RefusedError
from kiln.plan.steps import AssemblyStep, Plan
from kiln.release.images import staging
from kiln.release.images.layout import Layout
from kiln.report.profile import timed
from kiln.tasks import each

# A hash of what a receipt says of the build's sources.
_SOURCES = "kiln.sources"
_TRIES = 3


@dataclass(frozen=True)
class Extras:
    """What is attached beside the receipt."""

    toolchain: bool = False
    # Lists what an image holds, given its layout and its name.
    sbom: Callable[[Path, Reference], Awaitable[bytes]] | None = None
    sign: Callable[[Reference], Awaitable[None]] | None = None


NO_EXTRAS = Extras()


@dataclass(frozen=True)
class Destination:
    # The images' name on the user's machine. The default is localhost/STACK.
    tag: Reference | None = None
    push: Reference | None = None
    # Whether the user wants them on their machine, which takes all their layers.
    local: bool = False
    check: bool = True
    extras: Extras = NO_EXTRAS
    # Whether only the target's image is pushed, under the very tag that was given.
    target_only: bool = False
    # Whether the images are dropped after the check, as those of a variant's further Pythons are.
    only_checked: bool = False


@dataclass
class Delivery:
    """Where each step's image went. `archives` maps a name in the output folder to its file."""

    loaded: dict[str, str] = field(default_factory=dict)
    pushed: dict[str, str] = field(default_factory=dict)
    archives: dict[str, Path] = field(default_factory=dict)


# Gives the images to a container engine, which keeps them as the destination says. If there is a
# trial, it runs in the target's image before any image gets its name.
LoadImages = Callable[[Results, Context, Destination, Trial | None], Awaitable[Delivery]]


async def deliver(
    results: Results, context: Context, destination: Destination, load: LoadImages
) -> tuple[Results, Delivery]:
    """Returns the results with the images that have passed marked, and where the images went."""
    with timed("look for earlier checks", "check"):
        results, delivery = await _check_and_load(results, context, destination, load)
    plan = results.plan
    if push := destination.push:
        tags = {step: plan.tag(step, push.tag) for step in results.deliverable}
        if destination.target_only:
            tags = {plan.target: push.tag or tags[plan.target]}
        with context.progress.running("push"), timed("push the images", "push"):
            for step, tag in tags.items():
                target = replace(push, tag=tag)
                pushed = await push_built(results, context, step, target, destination.extras)
                delivery.pushed[step] = str(pushed)
    return results, delivery


async def _check_and_load(
    results: Results, context: Context, destination: Destination, load: LoadImages
) -> tuple[Results, Delivery]:
    plan, delivery, run = results.plan, Delivery(), Run(results, context)

    def with_passed() -> Results:
        return replace(results, outputs={**results.outputs, **passed})

    async def start(trial: Trial | None) -> None:
        nonlocal delivery
        image = results.images[plan.target]
        with setting_aside(plan.target, image, context), timed("load the images"):
            delivery = await load(with_passed(), context, destination, trial and _timed(trial))

    steps = [plan.steps[name] for name in plan.image_targets]
    checks = {s.name: Check(run, s, start) for s in steps if isinstance(s, AssemblyStep)}
    found = zip(checks, await each(Check.find, checks.values()), strict=True)
    passed: dict[str, Output] = {name: output for name, output in found if output}
    if destination.check and plan.target in checks.keys() - passed.keys():
        checked = passed[plan.target] = await checks[plan.target].perform(None)
        for name in checks.keys() - passed.keys():
            passed[name] = await checks[name].store(checks[name].passed(checked.facts))
    else:
        context.progress.mark("check", "stored" if plan.target in passed else "skipped")
        if destination.local:
            await start(None)
    return with_passed(), delivery


def _timed(trial: Trial) -> Trial:
    async def run(in_image: RunInImage) -> None:
        with timed("run the image"):
            await trial(in_image)

    return run


def require_stageable(plan: Plan) -> None:
    if plan.target != "runtime":
        raise InputError(
            f"a build that stops at {plan.target} cannot be staged", "Leave out the target."
        )
    if plan.revision.changes:
        plan.revision.require_clean("staging")


async def push_built(
    results: Results, context: Context, step: str, target: Reference, extras: Extras = NO_EXTRAS
) -> Reference:
    """The tag moves last, so it never shows an image that lacks its attachments."""
    registries, image = context.registries, results.images[step]
    pushed = await registries.push(replace(target, tag=None), image, context.work)
    if isinstance(results.plan.steps[step], AssemblyStep):
        await _attach_receipt(results, context, pushed)
        if extras.toolchain:
            await _attach_toolchain(results, context, pushed)
    has_sbom = attachments.place_of(target, image.digest, "sbom")
    if extras.sbom and not await registries.resolve(has_sbom):
        layout = context.work / f"layout--{step}"
        if not layout.exists():
            (await registries.download(image, context.work)).write_layout(layout)
        await attachments.attach_file(
            registries, pushed, "sbom", await extras.sbom(layout, pushed), {}
        )
    if extras.sign:
        await extras.sign(pushed)
    if target.tag:
        await registries.put(target, Manifest.parse(image.manifest_bytes, MANIFEST))
    return target.at(image.digest)


async def _attach_receipt(results: Results, context: Context, image: Reference) -> None:
    """A build of the same sources leaves the first one's receipt, which has the real times."""
    resolved = results.plan.resolved_stack
    sources = sha256_json(resolved and resolved.model_dump())
    place = attachments.place_of(image, str(image.digest), "receipt")
    earlier = await context.registries.fetch(place)
    if earlier is None or earlier.annotations.get(_SOURCES) != sources:
        text = make_receipt(results, {}, {}).text()
        await attachments.attach_file(
            context.registries, image, "receipt", text.encode(), {_SOURCES: sources}
        )


async def _attach_toolchain(results: Results, context: Context, image: Reference) -> None:
    toolchain = results.images.get("toolchain")
    if toolchain and toolchain.address:
        await attachments.attach_image(context.registries, image, "toolchain", toolchain.address)
    elif "toolchain" in results.plan.steps:
        raise InputError(
            "the wheels come from the store, but the image store lacks their toolchain",
            "Name the image store of the build that made them, or --force every compiled step.",
        )


async def stage_build(
    results: Results, context: Context, layout: Layout, commit: str, extras: Extras = NO_EXTRAS
) -> dict[str, str]:
    """Push by digest, and return where each image is staged. The runtime image comes last."""
    engine = results.wheels.get("engine")
    version = Version(engine.wheel.version).public if engine else results.plan.revision.version
    registries, staged = context.registries, {}

    async def is_whole(image: Reference) -> bool:
        receipt = attachments.place_of(image, str(image.digest), "receipt")
        return all(await each(registries.resolve, [image, receipt]))

    for kind, built in results.deliverable.items():
        image = layout.staging.at(built.digest)
        # Until it is staged, a prune can take an image that an old nightly shares.
        for attempt in range(1, _TRIES + 1):
            try:
                await push_built(results, context, kind, layout.staging, extras)
                (place,) = await staging.stage(
                    registries, layout, image, kind, commit, version or "0"
                )
            except (InputError, DamagedImageError, RefusedError):
                if attempt == _TRIES or await is_whole(image):
                    raise
            else:
                if await is_whole(image):
                    staged[kind] = str(place)
                    break
        else:
            raise ServiceError(f"{image} is deleted as soon as it is staged", "Try again.")
    return staged
