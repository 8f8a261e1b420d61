"""What a run of a plan has produced."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from kiln import receipt
from kiln.binaries.library import Code, Library
from kiln.errors import KilnError
from kiln.oci.image import Image
from kiln.plan.steps import ImageStep, Plan, Step
from kiln.store.protocol import Entry, Record


def libraries_in(report: Mapping[str, Any]) -> list[Library]:
    """What was measured of an output before it was stored."""
    return [
        Library(**each | {"gpu_code": {t: Code(**code) for t, code in each["gpu_code"].items()}})
        for each in report.get("libraries", [])
    ]


@dataclass
class Results:
    plan: Plan
    builder: str
    # Every output that is known, and those of them whose files are at hand.
    records: dict[str, Record] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    # Of steps that must run, the unstamped wheels that a store had.
    unstamped: dict[str, Entry] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)
    # The images that have passed their check, in this build or an earlier one.
    checked: set[str] = field(default_factory=set)
    # Whether this build's check took what lies beneath the engine from an earlier check.
    checked_engine_only: bool = False
    # The steps that this run did, as opposed to finding them in a store, and why.
    reasons: dict[str, list[str]] = field(default_factory=dict)
    # Of steps that must run, what an earlier container made and the gates must judge again.
    compiled: dict[str, Entry] = field(default_factory=dict)
    # Noted at the start, as a checkout of kiln may move on during a long build.
    kiln_revision: receipt.KilnRevision = field(default_factory=receipt.current_revision)
    # For the wheel of each record, a file of its name that has at least its metadata.
    outlines: dict[str, Path] = field(default_factory=dict)
    # The engine's wheel as its container made it, if a store had that.
    without_kernels: Entry | None = None
    downloading: threading.Lock = field(default_factory=threading.Lock, repr=False, compare=False)

    def holds(self, step: Step) -> bool:
        """Whether a step's output, or its unstamped wheel, is at hand or can be fetched."""
        if step is not self.plan.steps[step.name]:
            return step.name in self.unstamped
        # The kernels' record is there even when no step needs their files.
        known = self.entries if step.name == "kernels" else self.records
        return step.name in known or step.name in self.images

    def add(self, step: str, entry: Entry) -> None:
        self.records[step], self.entries[step] = entry.record, entry
        if isinstance(self.plan.steps[step], ImageStep):
            self.images[step] = Image.read_layout(entry.folder)
        if wheel := self.wheels.get(step):
            self.outline(step, wheel)

    def outline(self, step: str, wheel: Path) -> None:
        known = self.outlines | {step: wheel}
        self.outlines = {name: known[name] for name in self.plan.steps if name in known}
        projects: dict[str, str] = {}
        for name, each in self.outlines.items():
            project = canonicalize_name(each.name.partition("-")[0])
            if projects.setdefault(project, name) != name:
                raise KilnError(
                    f'"{projects[project]}" and "{name}" both yield a wheel of {project}',
                    "Remove one, or put them in different variants.",
                )

    @property
    def wheels(self) -> dict[str, Path]:
        """Step -> its wheel, in the plan's order."""
        return {
            step: entry.folder / name
            for step in self.plan.steps
            if (entry := self.entries.get(step))
            for name in entry.record.files
            if name.startswith("wheels/")
        }

    @property
    def delivered(self) -> dict[str, Path]:
        """The wheels that the user gets. One that is for the image only must be the target."""
        return {step: wheel for step, wheel in self.wheels.items() if step in self.public}

    @property
    def public(self) -> list[str]:
        """The steps of those wheels, at hand or not."""
        kept = {self.plan.target, *(step.name for step in self.plan.build_steps if step.is_public)}
        return [step for step in self.outlines if step in kept]

    def libraries(self, step: str) -> list[Library]:
        return libraries_in(self.records[step].report)

    @property
    def deliverable(self) -> dict[str, Image]:
        return {name: self.images[name] for name in self.plan.image_targets}


def outcome(results: Results, step: str) -> str:
    """What a step made, in a few words."""
    if image := results.images.get(step):
        return (
            f"{len(image.layers)} layers, {sum(layer.size for layer in image.layers) / 1e6:.0f} MB"
        )
    words = [results.outlines[step].name] if step in results.outlines else []
    if step in results.reasons and step in results.records:
        for language, count in results.records[step].report.get("sccache", {}).items():
            words.append(f"{language} {count['hits']}/{count['hits'] + count['misses']} cached")
    return ", ".join(words)
