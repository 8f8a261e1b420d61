"""Which steps of a plan have work to do, given what a store holds."""

import uuid
from collections.abc import Callable, Collection
from dataclasses import replace

from kiln.errors import InputError, choices
from kiln.files import sha256_json
from kiln.plan.steps import AssemblyStep, BuildStep, ImageRecipe, ImageStep, Plan, Step


def is_stored(plan: Plan, step: Step) -> bool:
    """Whether a step's output belongs in the store.

    Assembly takes seconds, and the toolchain is too large for it, unless it is what was asked for.
    """
    exported = isinstance(step, ImageStep) and (
        step.name != "toolchain" or plan.target == step.name
    )
    return exported or isinstance(step, BuildStep)


def is_delivered(plan: Plan, step: Step) -> bool:
    """Whether the user gets a stored step's output. The kernels only feed the engine's wheel."""
    return is_stored(plan, step) and (step.name != "kernels" or plan.target == "kernels")


def pending(plan: Plan, held: Callable[[Step], bool], compiled: Collection[str] = ()) -> set[str]:
    """`held` is asked about the plan's steps, and about their unstamped wheels.

    The steps in `compiled` need no container, though no store holds their output.
    """
    steps = plan.steps.values()
    names = {step.name for step in steps if is_delivered(plan, step) and not held(step)}
    names |= plan.forced

    def compiles(step: BuildStep) -> bool:
        only_filled = step.unstamped and step.name not in plan.forced and held(step.unstamped)
        return step.name in names and not (step.prebuilt or only_filled or step.name in compiled)

    compiling = {step.name for step in plan.build_steps if compiles(step)}
    if "engine" in compiling and "kernels" in plan.steps and not held(plan.steps["kernels"]):
        names.add("kernels")
    if compiling:
        names.add("toolchain")
    return names | {s.name for s in steps if isinstance(s, AssemblyStep) and names & set(s.needs)}


def force(plan: Plan, names: Collection[str]) -> Plan:
    """The same plan and keys, with a nonce that gets these steps past the builder's cache."""
    for name in names:
        if name not in plan.steps:
            raise InputError(f'--force: this build has no step "{name}"', choices(name, plan.steps))
    nonce = uuid.uuid4().hex

    def uncached(image: ImageRecipe) -> ImageRecipe:
        return replace(image, layers=(replace(image.layers[0], nonce=nonce), *image.layers[1:]))

    steps = dict(plan.steps)
    for name, step in plan.steps.items():
        if isinstance(step, ImageStep) and name in names:
            steps[name] = replace(step, image=uncached(step.image))
        elif isinstance(step, BuildStep):
            image = uncached(step.image) if "toolchain" in names else step.image
            steps[name] = replace(step, image=image, nonce=nonce if name in names else "")
    return replace(plan, steps=steps, forced=frozenset(names))


def scoped(plan: Plan, store: str) -> Plan:
    """The same plan and keys, with caches in the builder that only builds for this store share.

    A build's commands can write anything to its cache. So it must not reach a build for another
    store, as a pull request's would a release.
    """
    scope = sha256_json(store)[:8]
    steps = {step.name: replace(step, cache=f"{step.cache}-{scope}") for step in plan.build_steps}
    return replace(plan, steps=plan.steps | steps)
