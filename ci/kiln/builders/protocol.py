"""The interface of a builder. A builder runs containers, and does no scheduling or storage."""

import re
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kiln.files import replacing
from kiln.masking import Mask, secrets_of
from kiln.oci.image import Image
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.report.failure import StepFailure
from kiln.settings import Settings

# The log of a builder that prints the output of all steps in one session.
SESSION_LOG = "dagger-session.log"
# What BuildKit puts before each line of a container: the vertex's number and the seconds so far.
_BUILDKIT_PREFIX = re.compile(rb"^#\d+ \d+\.\d+ ")


class ContainerError(Exception):
    """A container could not run, or ended with an error.

    `report.failure.explain` finds the cause in the task's log, and in the result file beside it.
    """


@dataclass(frozen=True)
class Capacity:
    """What a container on the builder may use."""

    cpus: int
    memory: int
    # The free bytes of its disk.
    disk: int | None = None


@dataclass(frozen=True)
class Need:
    """A large wheel, which a builder installs once for all the steps that need it."""

    step: str
    filename: str
    sha256: str
    # The folder that has the wheel in wheels/. None if the builder has the wheel already.
    folder: Path | None


@dataclass(frozen=True)
class Task:
    """One run of a builder: its folder, log and job count. The folder ends with the build."""

    folder: Path
    log: Path
    jobs: int = 1
    # Whether every compiler really runs, without sccache.
    without_sccache: bool = False
    # Whether the step measures the builder and picks its own job count, instead of `jobs`.
    measures: bool = False
    # The dependencies that lie in `large_needs`, and not in `needs`.
    installs: Sequence[Need] = ()
    # The hashes of files in `out`, as far as they are known already.
    hashes: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def source(self) -> Path:
        return self.folder / "source"

    @property
    def needs(self) -> Path:
        return self.folder / "needs"

    @property
    def large_needs(self) -> Path:
        return self.folder / "large-needs"

    @property
    def out(self) -> Path:
        return self.folder / "out"


class Builder(Protocol):
    @property
    def name(self) -> str: ...

    def connect(self) -> AbstractAsyncContextManager[None]:
        """Hold a connection to the engine. The other methods are called inside it."""

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        """Build an image into the engine's own cache, and run docker/capacity.py in it."""

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        """Build an image, and bring it into the task's folder."""

    async def run(self, step: BuildStep, task: Task) -> None:
        """Run a step on `task.source` and `task.needs`, and bring its /out to `task.out`."""


def clean_log(log: Path, settings: Settings, tag: str | None = None) -> None:
    """Remove BuildKit's prefixes from a builder's output, and mask the logins in it.

    If a step printed its failure under `tag`, move that line into the result file beside the log.
    """
    # Containers mask shorter values themselves. Here they could garble the builder's own errors.
    mask = Mask(secrets_of(settings.env), shortest=8)
    marker = tag and f"kiln-failure {tag} ".encode()
    StepFailure.file_of(log).unlink(missing_ok=True)
    with replacing(log) as cleaned, cleaned.open("wb") as target, log.open("rb") as source:
        for line in source:
            if marker and marker in line:
                StepFailure.save(line.partition(marker)[2], log)
            else:
                target.write(mask(_BUILDKIT_PREFIX.sub(b"", line)))
