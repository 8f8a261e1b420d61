"""Asks the stores for a plan's outputs, and downloads only those that are needed."""

from collections.abc import Callable
from pathlib import Path

import anyio
from anyio import to_thread

from kiln.build.results import Results
from kiln.plan.pending import is_delivered
from kiln.plan.steps import Step
from kiln.store.layered import Stores


async def look_up(
    results: Results, stores: Stores, scratch: Path, warn: Callable[[str], None]
) -> None:
    plan = results.plan

    async def get(step: Step) -> None:
        if step.name not in plan.forced and (
            entry := await to_thread.run_sync(
                stores.get, step.key, scratch, warn, abandon_on_cancel=True
            )
        ):
            results.add(step.name, entry)

    async with anyio.create_task_group() as tasks:
        for step in plan.steps.values():
            if is_delivered(plan, step):
                tasks.start_soon(get, step)
    kernels = plan.steps.get("kernels")
    if kernels is None or is_delivered(plan, kernels):
        return
    if "engine" not in results.entries:
        await get(kernels)
    elif record := await to_thread.run_sync(stores.record, kernels.key):
        results.records["kernels"] = record
