"""The graph of actions that a plan's steps consist of, and which of them a build must run.

Users see steps. An action is the part of a step that has a cache entry of its own:

    image       builds the toolchain, the system image or the tests' packages
    download    fetches a prebuilt wheel
    compile     runs a step's container
    bundle      adds the kernels to the engine's compiled wheel
    shard       compiles one share of a step into sccache, in place of all its other actions
    finalize    gives a raw wheel its verbatim files, version, pins and tag
    assemble    lays the wheels' layers over the system image

The keys of layers, bytecode and image checks hash the outputs of other actions. So those actions
are not known to a plan, and join the graph while it runs.
"""

import uuid
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import anyio

from kiln.errors import InputError, choices
from kiln.files import sha256_json
from kiln.plan.steps import AssemblyStep, BuildStep, ImageRecipe, ImageStep, Plan, Shard, Step

Kind = Literal["image", "download", "compile", "shard", "bundle", "finalize", "assemble"]


@dataclass(frozen=True)
class Action:
    kind: Kind
    step: Step
    # The hash of all that can change its output. A step's last action has the step's key.
    key: str
    # The other steps whose outputs it reads.
    needs: tuple[str, ...]
    # The action of the same step whose output it works on.
    previous: "Action | None" = None

    @property
    def is_last(self) -> bool:
        return self.key == self.step.key


@dataclass(frozen=True)
class Hit:
    """A cache has an action's output."""

    # Set if a compile stopped because its build read these verbatim files.
    verbatim_read: Collection[str] = ()


# Asks the caches for an action's output.
Find = Callable[[Action], Awaitable[Hit | None]]


@dataclass(frozen=True)
class Work:
    """What is left to do of one step."""

    # The latest of its actions that a cache has, and the actions that follow it, in order.
    cached: Action | None
    due: tuple[Action, ...]

    @property
    def compiles(self) -> bool:
        return any(action.kind in ("compile", "shard") for action in self.due)


def actions_of(step: Step) -> tuple[Action, ...]:
    """A step's actions, in the order that they run."""
    if isinstance(step, ImageStep):
        return (Action("image", step, step.key, step.needs),)
    if isinstance(step, AssemblyStep):
        return (Action("assemble", step, step.key, step.needs),)
    if step.prebuilt:
        return (Action("download", step, step.key, tuple(step.dependencies)),)
    compiled = step.for_container
    actions = [Action("compile", step, compiled.key, ("toolchain", *compiled.dependencies))]
    if step.shard:
        return (replace(actions[0], kind="shard"),)
    if compiled.lacks_kernels:
        actions.append(Action("bundle", step, step.raw.key, tuple(step.dependencies), actions[-1]))
    if step.stamp:
        actions.append(Action("finalize", step, step.key, tuple(step.pinned), actions[-1]))
    return tuple(actions)


def keys_of(plan: Plan) -> set[str]:
    return {action.key for step in plan.steps.values() for action in actions_of(step)}


def is_wanted(plan: Plan, step: Step) -> bool:
    """Whether a step's output is a result of the build, and not only another step's input."""
    return step.name not in ("toolchain", "kernels") or step.name == plan.target


async def survey(plan: Plan, find: Find) -> dict[str, Work]:
    """Walk back from the build's results, as far as the first cache hit on each path.

    A step that is missing from the answer is not needed.
    """
    found: dict[str, Work] = {}
    seen: set[str] = set()

    async def visit(name: str) -> None:
        if name not in seen:
            seen.add(name)
            step = plan.steps[name]
            forced = name in plan.forced
            found[name] = Work(None, actions_of(step)) if forced else await _work_of(step, find)
            for need in (need for action in found[name].due for need in action.needs):
                tasks.start_soon(visit, need)

    async with anyio.create_task_group() as tasks:
        for step in plan.steps.values():
            if is_wanted(plan, step) or step.name in plan.forced:
                tasks.start_soon(visit, step.name)
    return {name: found[name] for name in plan.steps if name in found}


async def _work_of(step: Step, find: Find, skipped: int = 0) -> Work:
    """`skipped` is how many of the step's last actions are known to miss."""
    actions = actions_of(step)
    for index in reversed(range(len(actions) - skipped)):
        if actions[index].kind != "assemble" and (hit := await find(actions[index])):
            if hit.verbatim_read and isinstance(step, BuildStep):
                return await _work_of(
                    step.reading(hit.verbatim_read), find, skipped=int(actions[-1].is_last)
                )
            return Work(actions[index], actions[index + 1 :])
    return Work(None, actions)


def steps_to_run(plan: Plan, work: dict[str, Work]) -> set[str]:
    """The steps that a plan or a receipt does not call cached.

    The toolchain counts whenever a step compiles in it. An image is always assembled, which takes
    seconds, and counts only if something in it is new.
    """
    assembled = [step for step in plan.steps.values() if isinstance(step, AssemblyStep)]
    names = {name for name in work if work[name].due} - {step.name for step in assembled}
    names |= plan.forced | ({"toolchain"} if any(w.compiles for w in work.values()) else set())
    return names | {step.name for step in assembled if names & set(step.needs)}


def force(plan: Plan, names: Collection[str]) -> Plan:
    """The same plan and keys, in which every action of these steps misses every cache."""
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


def sharded(plan: Plan, shard: Shard) -> Plan:
    """The plan that compiles one shard of this plan's target, and makes only what that needs."""
    compiled = {step.name: step for step in plan.build_steps if not step.prebuilt}
    if (name := plan.target) not in compiled:
        raise InputError(f'"{name}" runs no compiler, so it has no shards', choices(name, compiled))
    steps, needed = plan.steps | {name: replace(compiled[name], shard=shard)}, [name]
    for each in needed:
        needs = (need for action in actions_of(steps[each]) for need in action.needs)
        needed += [need for need in dict.fromkeys(needs) if need not in needed]
    steps = {each: step for each, step in steps.items() if each in needed}
    return replace(plan, steps=steps, forced=plan.forced.intersection(steps))


def scoped(plan: Plan, store: str) -> Plan:
    """The same plan and keys, with caches in the builder that only builds for this store share.

    A build's commands can write anything to its cache. So it must not reach a build for another
    store, as a pull request's would a release.
    """
    scope = sha256_json(store)[:8]
    steps = {step.name: replace(step, cache=f"{step.cache}-{scope}") for step in plan.build_steps}
    return replace(plan, steps=plan.steps | steps)
