"""Which steps of a plan have work to do, given what a store holds."""

from collections.abc import Callable

from kiln.plan.steps import AssemblyStep, BuildStep, ImageStep, Plan, Step


def is_stored(plan: Plan, step: Step) -> bool:
    """Whether a step's output belongs in the store.

    Assembly takes seconds, and the toolchain stays in the builder unless it is what was asked for.
    """
    exported = isinstance(step, ImageStep) and step.name in ("system", plan.target)
    return exported or isinstance(step, BuildStep)


def pending(plan: Plan, held: Callable[[Step], bool]) -> set[str]:
    steps = plan.steps.values()
    names = {step.name for step in steps if is_stored(plan, step) and not held(step)}
    if any("toolchain" in plan.steps[name].needs for name in names):
        names.add("toolchain")
    return names | {s.name for s in steps if isinstance(s, AssemblyStep) and names & set(s.needs)}
