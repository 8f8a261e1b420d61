"""What becomes of a build's images: they are checked, handed to the user and pushed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.execute import passes, refused
from kiln.execute.context import Context
from kiln.execute.push import NO_EXTRAS, Extras, push_built
from kiln.execute.results import Results
from kiln.oci.reference import Reference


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


@dataclass
class Delivery:
    """Step -> where its image went. In `archives`, a file's name in the output -> the file."""

    loaded: dict[str, str] = field(default_factory=dict)
    pushed: dict[str, str] = field(default_factory=dict)
    archives: dict[str, Path] = field(default_factory=dict)


# Gives the images to a container engine, which checks and keeps them as the destination says.
LoadImages = Callable[[Results, Context, Destination], Awaitable[Delivery]]


async def deliver(
    results: Results, context: Context, destination: Destination, load: LoadImages
) -> Delivery:
    plan, progress, delivery = results.plan, context.progress, Delivery()
    passed = plan.target in results.checked
    destination = replace(destination, check=destination.check and not passed)
    if not destination.check:
        progress.mark("check", "stored" if passed else "skipped")
    if destination.check or destination.local:
        with refused.setting_image_aside(plan.target, results.images[plan.target], context):
            delivery = await load(results, context, destination)
    if destination.check:
        await passes.store_checked(results, context)
    if push := destination.push:
        tags = {step: plan.tag(step, push.tag) for step in results.deliverable}
        if destination.target_only:
            tags = {plan.target: push.tag or tags[plan.target]}
        with progress.running("push"):
            for step, tag in tags.items():
                target = replace(push, tag=tag)
                pushed = await push_built(results, context, step, target, destination.extras)
                delivery.pushed[step] = str(pushed)
    return delivery
