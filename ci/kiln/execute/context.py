"""All that a build is handed. It touches nothing else."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from kiln.builders.protocol import Builder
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
    # Instead of what the builder reports.
    memory: int | None = None
    # Whether every compiler really runs, without sccache.
    without_sccache: bool = False
    # Which builder this is and why, in a few words, if there was a choice.
    builder_choice: str = ""
    # Whether a failure leaves the steps running that do not need the failed one.
    keep_going: bool = False
    # Where what a gate refuses is put, if not beside the logs.
    refused: Path | None = None
    # The steps whose outputs to have at hand in the end, if not all. The others' are downloaded
    # only if a step needs them.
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
