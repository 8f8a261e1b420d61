"""Asks the stores for a plan's outputs, and downloads only those that are needed."""

import anyio
from anyio import to_thread

from kiln.build.context import Context
from kiln.build.results import Results
from kiln.plan.pending import is_delivered
from kiln.plan.steps import BuildStep, ImageStep, Step
from kiln.store.protocol import Entry


async def look_up(results: Results, context: Context) -> None:
    plan, warn = results.plan, context.progress.warn

    async def download(step: Step) -> Entry | None:
        return await to_thread.run_sync(
            context.stores.get, step.key, context.work, warn, abandon_on_cancel=True
        )

    async def get(step: Step) -> None:
        if step.name in plan.forced:
            return
        if isinstance(step, ImageStep) and (
            image := await context.images.get(step.name, step.key, warn)
        ):
            results.images[step.name] = image
        elif not is_delivered(plan, step) and step.name != "kernels":
            return
        elif entry := await download(step):
            results.add(step.name, entry)
        elif (
            isinstance(step, BuildStep)
            and step.unstamped
            and (entry := await download(step.unstamped))
        ):
            results.unstamped[step.name] = entry

    kernels = plan.steps.get("kernels")
    last = kernels if kernels and not is_delivered(plan, kernels) else None
    async with anyio.create_task_group() as tasks:
        for step in plan.steps.values():
            if step is not last:
                tasks.start_soon(get, step)
    if last is None:
        return
    if "engine" not in results.entries and "engine" not in results.unstamped:
        await get(last)
    elif record := await to_thread.run_sync(context.stores.record, last.key):
        results.records[last.name] = record
