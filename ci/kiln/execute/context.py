"""The services and settings that a build is given. It uses nothing else of its machine."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from kiln.builders.protocol import Builder
from kiln.checks.leaks import Secrets
from kiln.errors import MissingRequirementsError
from kiln.oci.registry import Registries
from kiln.plan.steps import Plan
from kiln.report.progress import Progress
from kiln.sources.fetcher import Fetcher
from kiln.store.images import ImageStore
from kiln.store.layered import Stores

DEFAULT_PARALLEL = 4


@dataclass(frozen=True)
class Context:
    builder: Builder
    stores: Stores
    images: ImageStore
    fetcher: Fetcher
    progress: Progress
    work: Path
    logs: Path
    parallel: int = DEFAULT_PARALLEL
    # The memory to plan for, instead of what the builder reports.
    memory: int | None = None
    # Whether every compiler really runs, without sccache.
    without_sccache: bool = False
    # Which builder this is and why, in a few words, if there was a choice.
    builder_choice: str = ""
    # Whether the steps that do not need a failed step still finish.
    keep_going: bool = False
    # The folder for outputs that a check refuses, if not beside the logs.
    refused: Path | None = None
    # The folder that keeps the copies of folder sources for the next build, if any does.
    source_copies: Path | None = None
    # The steps whose files the caller will read, if not all. Other steps' files are downloaded
    # only if an action needs them.
    wanted: Collection[str] | None = None
    # Whether the builder can get the file with this hash by itself.
    builder_has: Callable[[str], bool] = lambda _: False
    # The free bytes on the builder's disk, if they can be measured without a container.
    builder_disk: Callable[[], int | None] = lambda: None
    # Locks what a build back end asks for and plans again, where the lock may change.
    replan: Callable[[MissingRequirementsError], Awaitable[Plan | None]] | None = None

    @property
    def registries(self) -> Registries:
        return self.images.registries

    @property
    def secrets(self) -> Secrets:
        """The values that no output may hold."""
        return Secrets.of(self.fetcher.settings)
