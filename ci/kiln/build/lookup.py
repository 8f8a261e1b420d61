"""Asks the stores for a plan's outputs, and downloads only those that are needed."""

from collections.abc import Mapping

import anyio
from anyio import to_thread

from kiln.build import refused
from kiln.build.context import Context
from kiln.build.results import Results
from kiln.plan.pending import is_delivered
from kiln.plan.steps import BuildStep, ImageStep, Step
from kiln.store.history import Past
from kiln.store.protocol import Entry


async def look_up(
    results: Results, context: Context, past: Mapping[str, Past] | None = None
) -> None:
    plan, warn = results.plan, context.progress.warn

    async def download(key: str) -> Entry | None:
        return await to_thread.run_sync(
            context.stores.get, key, context.work, warn, abandon_on_cancel=True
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
        elif entry := await download(step.key):
            results.add(step.name, entry)
        elif isinstance(step, BuildStep) and not step.prebuilt:
            await get_compiled(step)

    async def get_compiled(step: BuildStep) -> None:
        """Find an output that needs no container: unstamped, refused, or with another tag."""
        if step.unstamped and (entry := await download(step.unstamped.key)):
            results.unstamped[step.name] = entry
            return
        keys, last = [refused.key_of(step)], (past or {}).get(step.name)
        if last and not step.unstamped and last.content_key == step.content_key != step.key:
            keys.append(last.key)
        for key in keys:
            if entry := await download(key):
                results.compiled[step.name] = entry
                return

    kernels = plan.steps.get("kernels")
    last = kernels if kernels and not is_delivered(plan, kernels) else None
    async with anyio.create_task_group() as tasks:
        for step in plan.steps.values():
            if step is not last:
                tasks.start_soon(get, step)
    if last is None:
        return
    if "engine" not in {*results.entries, *results.unstamped, *results.compiled}:
        await get(last)
    elif record := await to_thread.run_sync(context.stores.record, last.key):
        results.records[last.name] = record
