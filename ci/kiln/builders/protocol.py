"""What the core asks of a builder. Scheduling, keys, checks and storage are not its concern."""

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
from kiln.settings import Settings

# MERGED: (protocol)

# Among a build's logs: where a builder with one session for all steps prints their output.
SESSION_LOG = "dagger-session.log"


class ContainerError(Exception):
    """A container could not run, or ended with an error. The task's log says why."""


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
    # It holds the wheel in wheels/. None if the builder has the wheel already.
    folder: Path | None


@dataclass(frozen=True)
class Task:
    """The folder in which a builder does one step. Nothing in it outlives the build."""

    folder: Path
    log: Path
    jobs: int = 1
    # Whether every compiler really runs, without sccache.
    without_sccache: bool = False
    # Whether the step measures the builder and picks its own job count, instead of `jobs`.
    measures: bool = False
    # Those of its needs that are in `large_needs`, and not in `needs`.
    installs: Sequence[Need] = ()
    # Of the files in `out`, the hashes that are known already.
    hashes: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def source(self) -> Path:
        return self.folder / "source"

    @property
    def verbatim(self) -> Path:
        return self.folder / "verbatim"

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


# MERGED: (logs) Reads what a builder printed, without holding it in memory.

# BuildKit's prefix on each line that a container prints: its number, and the seconds so far.
_PREFIX = re.compile(rb"^#\d+ \d+\.\d+ ")
_OWN_LOG = re.compile(rb"kiln-log ([0-9a-f]{32})\s*$")
_LOST_SESSION = re.compile(
    rb"(?m)^ERROR: (?!.*did not complete).*"
    rb"(no active session|only one connection allowed|the client connection is closing)"
)


def clean_log(log: Path, settings: Settings) -> None:
    """Remove BuildKit's prefixes, and mask the logins in what the builder printed."""
    # Containers mask a shorter value themselves. Here it could garble the lines that kiln reads.
    mask = Mask(secrets_of(settings.env), shortest=8)
    with replacing(log) as cleaned, cleaned.open("wb") as target, log.open("rb") as source:
        target.writelines(mask(_PREFIX.sub(b"", line)) for line in source)


def own_log(printed: Path) -> str | None:
    """The name in its cache mount that a failed step gave for its whole log."""
    with printed.open("rb") as stream:
        names = [found[1] for line in stream if (found := _OWN_LOG.match(line))]
    return names[-1].decode() if names else None


def lost_session(printed: Path) -> bool:
    """Whether BuildKit failed for want of a client's files or secrets. A container did not fail."""
    return bool(_LOST_SESSION.search(_end(printed)))


def cannot_filter_network(log: Path) -> bool:
    """Whether a step ended with this refusal of docker/offline.py."""
    return b"kiln: this builder cannot give the network to sccache alone" in _end(log)


def _end(log: Path) -> bytes:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 4096))
        return stream.read()
