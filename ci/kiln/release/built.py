"""Stages the images that a build has just made."""

from kiln.build.context import Context
from kiln.build.results import Results
from kiln.errors import InputError
from kiln.plan.steps import Plan
from kiln.release import staging
from kiln.release.layout import Layout
from kiln.wheels import metadata


def require_stageable(plan: Plan) -> None:
    if plan.target != "runtime":
        raise InputError(
            f"a build that stops at {plan.target} cannot be staged", "Leave out the target."
        )
    if plan.revision.changes:
        plan.revision.require_clean("staging")


async def stage_build(
    results: Results, context: Context, layout: Layout, commit: str
) -> dict[str, str]:
    """Push by digest, and return where each image is staged. The runtime image comes last."""
    engine = results.wheels.get("engine")
    version = metadata.read(engine).version.public if engine else results.plan.revision.version
    staged = {}
    for kind, image in results.deliverable.items():
        pushed = await context.registries.push(layout.staging, image, context.work)
        (place,) = await staging.stage(
            context.registries, layout, pushed, kind, commit, version or "0"
        )
        staged[kind] = str(place)
    return staged
