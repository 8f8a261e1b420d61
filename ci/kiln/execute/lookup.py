"""Asks the stores for a plan's outputs, and downloads only those that are needed."""

from collections.abc import Mapping

import anyio

from kiln.execute import refused, stored_images
from kiln.execute.context import Context
from kiln.execute.results import Results
from kiln.files import sha256_json
from kiln.plan.actions import is_delivered
from kiln.plan.steps import BuildStep, ImageStep, Step
from kiln.store.history import LastBuild
from kiln.store.protocol import Entry, Record
from kiln.tasks import in_thread
from kiln.wheels import metadata


def entry_of(name: str, results: Results, context: Context) -> Entry:
    """The files of a step that is done or stored. It blocks, as it may download them."""
    if name not in results.entries:
        with results.downloading:
            if name not in results.entries:
                key, record = results.plan.steps[name].key, results.records[name]
                entry = context.stores.require(key, record, context.work, context.progress.warn)
                results.entries[name] = entry
    return results.entries[name]


def take(name: str, found: Entry | Record, results: Results, context: Context) -> None:
    """Add a step's output to the results. Its record may say all that the build needs."""
    if isinstance(found, Entry):
        results.add(name, found)
    record = results.records[name] = found.record if isinstance(found, Entry) else found
    if "wheel" in record.report:
        (file,) = record.files
        path = context.work / ".outlines" / name / file
        results.outline(name, metadata.write_summary(record.report["wheel"], path))
    elif isinstance(found, Record) and "image" in record.report:
        results.images[name] = stored_images.image_of(results.plan.steps[name].key, found, context)


def reads_key(step: BuildStep) -> str:
    """Of the entry that lists the verbatim files which this step's container reads."""
    return sha256_json(["verbatim files read", step.contained.key])


async def look_up(
    results: Results, context: Context, past: Mapping[str, LastBuild] | None = None
) -> None:
    plan, warn = results.plan, context.progress.warn

    async def download(key: str) -> Entry | None:
        return await in_thread(context.stores.get, key, context.work, warn)

    async def find(step: Step) -> Entry | Record | None:
        if context.wanted is None or step.name in context.wanted:
            return await download(step.key)
        found = await in_thread(context.stores.peek, step.key, context.work, warn)
        if isinstance(found, Record) and not (isinstance(step, BuildStep) and step.prefix):
            return found if found.report.keys() & {"wheel", "image"} else await download(step.key)
        return found

    async def get(step: Step) -> None:
        if step.name in plan.forced:
            return
        if isinstance(step, ImageStep) and (
            image := await context.images.get(step.name, step.key, warn)
        ):
            results.images[step.name] = image
        elif not is_delivered(plan, step) and step.name != "kernels":
            return
        elif found := await find(step):
            take(step.name, found, results, context)
        elif isinstance(step, BuildStep) and not step.prebuilt:
            await get_compiled(step)

    async def get_compiled(step: BuildStep) -> None:
        """Find an output that needs no container: unstamped, refused, or with another tag."""
        if step.unstamped and (entry := await download(step.unstamped.key)):
            results.unstamped[step.name] = entry
            return
        if step.verbatim and (entry := await download(reads_key(step))):
            step = plan.steps[step.name] = step.reading(entry.record.report["verbatim_read"])
            await get_compiled(step)
            return
        keys, last = [refused.key_of(step)], (past or {}).get(step.name)
        if last and not step.unstamped and last.content_key == step.content_key != step.key:
            keys.append(last.key)
        for key in keys:
            if entry := await download(key):
                results.compiled[step.name] = entry
                return
        if "kernels" in step.sees.keys() - step.contained.sees.keys():
            results.without_kernels = await download(step.contained.key)

    kernels = plan.steps.get("kernels")
    last = kernels if kernels and not is_delivered(plan, kernels) else None
    async with anyio.create_task_group() as tasks:
        for step in plan.steps.values():
            if step is not last:
                tasks.start_soon(get, step)
    if last is None:
        return
    if "engine" not in {*results.records, *results.unstamped, *results.compiled}:
        await get(last)
    elif record := await in_thread(context.stores.record, last.key):
        results.records[last.name] = record
