"""Turns what a step left in a folder into an entry of the store."""

import json
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from anyio import to_thread

from kiln.errors import KilnError
from kiln.execute import named_refs
from kiln.execute.context import Context
from kiln.files import sha256_json
from kiln.masking import without_logins
from kiln.plan.steps import BuildStep, Plan, Step
from kiln.store.protocol import Entry, Record
from kiln.wheels import metadata

_LOST_CACHE = (
    "sccache started empty, though the step was built before. Either this builder is another, or "
    "it has collected its cache, as BuildKit and Dagger do by default after two days. To keep the "
    "cache, use --sccache, or see docs/caching.md."
)


def take_report(
    step: BuildStep, output: Path, context: Context, *, ran_before: bool = False
) -> dict[str, object]:
    """Remove the report of a step's script from its output, and repeat its warnings."""
    file = output / "report.json"
    if not file.exists():
        return {}
    report = json.loads(file.read_bytes())
    file.unlink()
    for warning in report.get("warnings", []):
        context.progress.warn(f"{step.name}: {warning}")
    if report.pop("cache_was_empty", False) and ran_before and report["sccache"]:
        context.progress.say(f"note: {step.name}: {_LOST_CACHE}")
    if (online := report.pop("online")) and not step.network:
        raise KilnError(
            f'"{step.name}" had a network, so its output cannot be stored as offline',
            "Use another builder, or set network: true.",
        )
    report["network"] = "on, as the stack asks" if online else "off"
    report[named_refs.PASSED] = named_refs.checks_of(step)
    return dict(report)


def packages_digest(report: Mapping[str, object]) -> str:
    """Names a toolchain that was never exported, and so has no digest as an image."""
    return f"packages:{sha256_json([report.get('system_packages'), report.get('python_packages')])}"


def store_output(
    step: Step,
    record: Record,
    output: Path,
    context: Context,
    *,
    forced: bool,
    hashes: Mapping[str, str] | None = None,
    like: tuple[str, Entry] | None = None,
) -> Entry:
    """Store the files in `output`, which is moved, and return the entry to go on with.

    `hashes` are those that are known, and `like` is as for `Stores.put`.
    """
    output = output.rename(context.work / f"{step.name}--{step.key[:12]}")
    if isinstance(step, BuildStep) and (step.stamp or step.prebuilt):
        (wheel,) = output.glob("wheels/*")
        record = record.model_copy(
            update={"report": record.report | {"wheel": metadata.summary_of(wheel)}}
        )
    entry, stores, warn = (
        Entry(record.of(output, hashes), output),
        context.stores,
        context.progress.warn,
    )
    if forced:
        return stores.put_forced(step.key, entry, context.work, warn)
    return stores.put(step.key, entry, context.work, warn, like)


def new_record(step: Step, context: Context, started: float, **facts: Any) -> Record:
    """`started` is on the monotonic clock."""
    seconds = round(time.monotonic() - started, 1)
    facts = without_logins(facts | {"inputs": step.inputs})
    return Record(step=step.name, builder=context.builder.name, seconds=seconds, **facts)


async def store_in_thread(
    plan: Plan, step: Step, record: Record, output: Path, context: Context, **more: Any
) -> Entry:
    forced = step.name in plan.forced
    store = partial(store_output, step, record, output, context, forced=forced, **more)
    return await to_thread.run_sync(store, abandon_on_cancel=True)
