"""What actions return, and the results of a whole run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from kiln.binaries.library import Code, Library
from kiln.oci.image import Image
from kiln.plan.steps import Plan
from kiln.receipt import KilnRevision, current_revision
from kiln.store.protocol import Entry, Record
from kiln.wheels.linking import Problem
from kiln.wheels.metadata import WheelSummary


@dataclass(frozen=True)
class Facts:
    """What was measured of an output when it was made. Every build judges these again.

    A store keeps them as the `report` of the output's record.
    """

    # From the step's container: see docker/step.py.
    jobs: int | None = None
    sccache: dict[str, dict[str, int]] = field(default_factory=dict)
    hip: dict[str, int] = field(default_factory=dict)
    uncached: dict[str, int] | None = None
    # Each compile's source, seconds, outcome and cause. Only a compile action's record has them.
    compiles: Sequence[Sequence[Any]] = ()
    python_packages: Sequence[str] = ()
    system_packages: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # "off", or why it was on.
    network: str | None = None
    # The first files that were compiled for the builder's own processor.
    native: Sequence[str] = ()
    # The same, of the kernels that the wheel holds.
    native_kernels: Sequence[str] = ()
    # If there are such files: how other machines can get the output, in words.
    shared_as: str | None = None
    # Each library that was linked from unoptimised code, the kernels' too, and one such source.
    unoptimised: Mapping[str, str] = field(default_factory=dict)
    # What did not load when the container imported the wheel.
    load_failures: Sequence[Problem] = ()
    # The libraries that the output links to and lacks: see docker/linked.py.
    linked: Sequence[Mapping[str, Any]] = ()
    # The `named_in` checks that the container passed: an input's variable, a file and a ref.
    named_in: Sequence[list[str]] = ()
    # The verbatim files, and the version, that the build read. The output then has no files.
    verbatim_read: Sequence[str] = ()

    # From the output's files.
    libraries: Sequence[Library] = ()
    # Why the libraries could not be read, if they could not.
    unreadable: str | None = None
    unloadable: Sequence[Problem] = ()
    # Each file that names a folder of the build, and that path.
    build_paths: Mapping[str, str] = field(default_factory=dict)
    # Of an install prefix: see `prefix_contents`.
    prefix: Mapping[str, Sequence[str]] = field(default_factory=dict)
    wheel: WheelSummary | None = None
    # Of a raw wheel: a file that the build made from a placeholder, and its version files.
    made_from_placeholder: str | None = None
    version_files: Sequence[str] = ()
    # The files that kiln wrote into the wheel, in place of placeholders.
    verbatim_files: Sequence[str] = ()
    # The wheel's files that get a layer of their own, and a hash of them.
    kernel_files: Sequence[str] = ()
    kernels_hash: str = ""
    # The keys of the earlier actions of the same step, which `kiln store rm` removes with it.
    made_from: Sequence[str] = ()

    # Of an image in a store: its configuration, and each layer's digest, media type and size.
    image: Mapping[str, Any] | None = None
    # Of an image's check: whether it took all but the engine from an earlier check.
    engine_only: bool = False

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> "Facts":
        known = {each.name: report[each.name] for each in fields(cls) if each.name in report}
        known["libraries"] = list(map(_library, report.get("libraries", ())))
        known["unloadable"] = [Problem(**each) for each in report.get("unloadable", ())]
        known["load_failures"] = [Problem(*each) for each in report.get("load_failures", ())]
        known["wheel"] = WheelSummary(**report["wheel"]) if "wheel" in report else None
        return cls(**known)

    def report(self) -> dict[str, Any]:
        """The inverse of `of`. Empty facts are left out."""
        nested = {
            "libraries": [each.document() for each in self.libraries],
            "unloadable": list(map(asdict, self.unloadable)),
            "load_failures": [list(asdict(each).values()) for each in self.load_failures],
            "wheel": self.wheel and asdict(self.wheel),
        }
        return {name: value for name, value in (vars(self) | nested).items() if value}


def _library(document: Mapping[str, Any]) -> Library:
    code = {target: Code(**each) for target, each in document["gpu_code"].items()}
    return Library(**{**document, "gpu_code": code})


@dataclass(frozen=True)
class StoredFiles:
    """The files of an output. They may still be in a remote store."""

    record: Record
    # Downloads them on its first call, so it may block.
    entry: Callable[[], Entry]
    # Whether that call is known to need no download.
    is_local: bool

    @classmethod
    def of(cls, entry: Entry) -> "StoredFiles":
        return cls(entry.record, lambda: entry, is_local=True)

    @property
    def name(self) -> str:
        """The path in the entry of its wheel or install prefix."""
        return self.record.main_file

    def path(self) -> Path:
        """That file on this machine."""
        return self.entry().folder / self.name


@dataclass(frozen=True)
class Output:
    """What an action made, in this build or an earlier one."""

    facts: Facts = field(default_factory=Facts)
    # An image that only an image store holds has no files.
    stored: StoredFiles | None = None
    image: Image | None = None
    # Whether this build made it.
    is_new: bool = False
    # Of an image: whether it has passed its check.
    is_checked: bool = False

    @property
    def files(self) -> StoredFiles:
        assert self.stored is not None
        return self.stored

    @property
    def wheel(self) -> WheelSummary:
        assert self.facts.wheel is not None
        return self.facts.wheel

    @property
    def filename(self) -> str:
        return self.files.name.rpartition("/")[2]

    def __str__(self) -> str:
        """What was made, in a few words."""
        if self.image:
            size = sum(layer.size for layer in self.image.layers)
            return f"{len(self.image.layers)} layers, {size / 1e6:.0f} MB"
        words = [self.filename] if self.facts.wheel else []
        for language, count in self.facts.sccache.items() if self.is_new else ():
            words.append(f"{language} {count['hits']}/{count['hits'] + count['misses']} cached")
        return ", ".join(words)


@dataclass(frozen=True)
class Results:
    plan: Plan
    builder: str
    # The output of each step that has one. While the plan runs, the executor alone adds to it.
    outputs: Mapping[str, Output] = field(default_factory=dict)
    # For each step that this run did, and did not find in a cache: why.
    reasons: Mapping[str, list[str]] = field(default_factory=dict)
    # Read at the start, as a checkout of kiln may move on during a long build.
    kiln_revision: KilnRevision = field(default_factory=current_revision)

    @property
    def wheels(self) -> dict[str, Output]:
        """The outputs that are wheels, in the plan's order."""
        return {name: output for name, output in self._ordered if output.facts.wheel}

    @property
    def public_wheels(self) -> dict[str, Output]:
        """The wheels that the user gets. One that is for the image only must be the target."""
        kept = {self.plan.target, *(step.name for step in self.plan.build_steps if step.is_public)}
        return {name: output for name, output in self.wheels.items() if name in kept}

    @property
    def images(self) -> dict[str, Image]:
        return {name: output.image for name, output in self._ordered if output.image}

    @property
    def deliverable(self) -> dict[str, Image]:
        """The images that the user gets, the target last."""
        return {name: self.images[name] for name in self.plan.image_targets}

    @property
    def _ordered(self) -> list[tuple[str, Output]]:
        return [(name, self.outputs[name]) for name in self.plan.steps if name in self.outputs]
