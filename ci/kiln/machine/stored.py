"""Asks the stores which steps of a plan they hold. It needs no engine, and downloads nothing."""

from collections.abc import Callable, Sequence

from kiln.plan.steps import ImageStep, Plan


async def stored_images(
    plan: Plan, own: str | None, others: Sequence[str], warn: Callable[[str], None]
) -> list[str]:
    from kiln.images.registry import Registries
    from kiln.machine.logins import host_login
    from kiln.machine.mirrors import host_settings
    from kiln.store.images import ImageStore

    async with Registries(host_settings().tls, host_login) as registries:
        store = ImageStore.open(registries, own, others)
        steps = [step for step in plan.steps.values() if isinstance(step, ImageStep)]
        return [step.name for step in steps if await store.get(step.name, step.key, warn)]
