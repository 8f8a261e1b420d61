"""`plan`: which steps a build would run, and why. It downloads no output."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.commands.environment import Environment
from kiln.commands.options import PlanOptions
from kiln.errors import hints
from kiln.plan import changes
from kiln.plan.planner import Request, make_plan
from kiln.plan.steps import ImageStep, Plan
from kiln.report.reasons import reasons
from kiln.report.text import duration
from kiln.sources.kinds import describe
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import read_locks
from kiln.store import history


@dataclass(frozen=True)
class StepForecast:
    name: str
    key: str
    needs: tuple[str, ...]
    cached: bool
    # Why it would run.
    reasons: list[str]
    last_seconds: float | None

    def __str__(self) -> str:
        took = f" (last took {duration(self.last_seconds)})" if self.last_seconds else ""
        state = "cached" if self.cached else ", ".join(self.reasons) + took
        return f"{self.key[:12]}  {self.name}: {state}"


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    steps: list[StepForecast]
    warnings: list[str]

    @property
    def skipped(self) -> dict[str, str]:
        """The components that are left out, and why."""
        return self.plan.skipped

    def __str__(self) -> str:
        return "\n".join([str(self.plan), *self.plan.skips, *(f"  {s}" for s in self.steps)])


async def forecast(env: Environment, loaded: LoadedStack, options: PlanOptions) -> Forecast:
    request = request_for(env, loaded, options, with_changes=False)
    plan = make_plan(loaded, read_locks(loaded), request, env.image_overrides())
    stores, warnings = await env.stores(options), changes.source_warnings(plan)
    images = await stored_images(env, plan, options, warnings.append)
    todo = await history.pending(plan, stores, images)
    past = history.read(stores, plan)
    if plan.unlocked:
        more = f"; and {len(plan.unlocked) - 3} more" if len(plan.unlocked) > 3 else ""
        lacking = describe(plan.unlocked[:3]) + more
        warnings.append(f"keys will change once `{hints().lock()}` pins {lacking}")
    steps = [
        StepForecast(
            name,
            step.key,
            step.needs,
            cached=name not in todo,
            reasons=reasons(step, past.get(name)) if name in todo else [],
            last_seconds=past[name].seconds if name in past else None,
        )
        for name, step in plan.steps.items()
    ]
    return Forecast(plan, steps, warnings)


def request_for(
    env: Environment, loaded: LoadedStack, options: PlanOptions, *, with_changes: bool
) -> Request:
    """What to ask of the planner. Without `with_changes`, git is not asked for its slow status."""
    revision = env.revision(loaded, options.version, with_changes=with_changes)
    return Request(
        loaded.variant, options.gpu_archs, loaded.platform, options.target, revision=revision
    )


async def stored_images(
    env: Environment, plan: Plan, options: PlanOptions, warn: Callable[[str], None]
) -> list[str]:
    """The image steps that an image store holds."""
    if not (options.image_store or options.read_image_stores):
        return []
    # The registry client takes long to import.
    from kiln.store.images import ImageStore

    async with env.registries(env.settings()) as registries:
        store = ImageStore.open(registries, options.image_store, options.read_image_stores)
        steps = [step for step in plan.steps.values() if isinstance(step, ImageStep)]
        return [step.name for step in steps if await store.get(step.name, step.key, warn)]
