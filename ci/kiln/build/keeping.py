"""Turns what a step left in a folder into an entry of the store."""

import json
from pathlib import Path

from kiln.build.context import Context
from kiln.plan.steps import Step
from kiln.store.protocol import Entry, Record


def take_report(step: Step, output: Path, context: Context) -> dict[str, object]:
    """Remove the report of a step's script from its output, and repeat its warnings."""
    file = output / "report.json"
    if not file.exists():
        return {}
    report = json.loads(file.read_bytes())
    file.unlink()
    for warning in report.get("warnings", []):
        context.progress.warn(f"{step.name}: {warning}")
    return dict(report)


def keep(step: Step, record: Record, output: Path, context: Context, *, forced: bool) -> Entry:
    """Store the files in `output`, which is moved, and return the entry to go on with."""
    output = output.rename(context.work / f"{step.name}--{step.key[:12]}")
    entry = Entry(record.of(output), output)
    put = context.stores.put_forced if forced else context.stores.put
    return put(step.key, entry, context.work, context.progress.warn)
