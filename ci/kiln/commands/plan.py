"""`kiln plan`: which steps a build would run, and why. It downloads no output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kiln.errors import hints
from kiln.host.environment import open_stores
from kiln.host.state import HostState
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


async def forecast(
    loaded: LoadedStack,
    request: Request,
    store: str | None,
    read_stores: Sequence[str] | None,
    image_store: str | None,
    read_image_stores: Sequence[str] | None,
) -> Forecast:
    plan = make_plan(loaded, read_locks(loaded), request, HostState.load().image_overrides())
    stores, warnings = open_stores(store, read_stores), changes.source_warnings(plan)
    images = await stored_images(plan, image_store, read_image_stores, warnings.append)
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


async def stored_images(
    plan: Plan, own: str | None, others: Sequence[str] | None, warn: Callable[[str], None]
) -> list[str]:
    """The image steps that an image store holds."""
    if not (own or others):
        return []
    # The registry client takes long to import.
    from kiln.host.environment import host_registries
    from kiln.store.images import ImageStore

    async with host_registries() as registries:
        store = ImageStore.open(registries, own, others)
        steps = [step for step in plan.steps.values() if isinstance(step, ImageStep)]
        return [step.name for step in steps if await store.get(step.name, step.key, warn)]
