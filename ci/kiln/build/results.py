"""What a run of a plan has produced."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln.images.oci import Image
from kiln.plan.steps import Plan
from kiln.store.directory import Entry


def wheel_of(entry: Entry) -> Path | None:
    return next(
        (entry.folder / name for name in entry.record.files if name.startswith("wheels/")), None
    )


def report_of(entry: Entry) -> dict[str, Any]:
    """What the step's script noted. A prebuilt wheel ran none."""
    path = entry.folder / "report.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


@dataclass
class Results:
    plan: Plan
    builder: str
    entries: dict[str, Entry] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)
    # The steps that this run did, as opposed to finding them in the store.
    ran: set[str] = field(default_factory=set)

    @property
    def wheels(self) -> dict[str, Path]:
        """Step -> its wheel, in the plan's order."""
        found = {step.name: wheel_of(self.entries[step.name]) for step in self.plan.build_steps}
        return {name: wheel for name, wheel in found.items() if wheel}

    @property
    def deliverable(self) -> dict[str, Image]:
        return {name: self.images[name] for name in self.plan.image_targets}
