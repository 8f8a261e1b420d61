"""What a command needs from the place where it runs.

There are two environments: `kiln.host.environment.Host` for the command line and the Python API,
and `kiln.dagger_module.environment.ModuleEnvironment` for Dagger functions.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from kiln.builders.protocol import Builder
    from kiln.commands.options import BuildOptions, PlanOptions
    from kiln.execute.check import Trial
    from kiln.execute.context import Context
    from kiln.execute.delivery import Delivery, Destination
    from kiln.execute.results import Results
    from kiln.oci.reference import Reference
    from kiln.oci.registry import Registries
    from kiln.plan.revision import Revision
    from kiln.plan.steps import Plan
    from kiln.release.index.storage import IndexStorage
    from kiln.report.progress import Progress
    from kiln.settings import Settings
    from kiln.sources.fetcher import Fetcher
    from kiln.sources.git import Git
    from kiln.stack.loaded import LoadedStack
    from kiln.store.layered import Stores
    from kiln.testing.areas import Changes

AnnotationStyle = Literal["success", "warning", "error"]


@dataclass(frozen=True)
class BuilderChoice:
    """A builder, and what only its environment knows of it."""

    builder: Builder
    # Which builder this is and why, in a few words, if there was a choice.
    reason: str = ""
    # Whether the builder can get the file with this SHA-256 by itself.
    has: Callable[[str], bool] = lambda _: False
    # The free bytes on the builder's disk, if they can be measured without a container.
    free_disk: Callable[[], int | None] = lambda: None


class Environment(Protocol):
    """The project, services and folders of one command."""

    # The project

    @property
    def source(self) -> Path:
        """The project's folder."""

    @property
    def stack(self) -> str | None:
        """The stack that the user named, if any."""

    def load_stack(
        self,
        variant: str | None = None,
        use: Sequence[str] = (),
        platform: str | None = None,
        python: str | None = None,
    ) -> LoadedStack: ...

    def resolving_pins(self, loaded: LoadedStack) -> AbstractAsyncContextManager[None]:
        """Wraps code that may add pins to the lock file, so that later commands have them too."""

    def note_pins(self, plan: Plan) -> None:
        """Tells the user of the plan's pins that are kept outside their lock file."""

    # Git and CI. Without `loaded`, git is asked in the project's folder.

    def revision(self, loaded: LoadedStack, version: str | None, *, with_changes: bool) -> Revision:
        """`version` is what the user gave. Listing the uncommitted changes can be slow."""

    def commit_of(self, loaded: LoadedStack | None, name: str | None) -> str:
        """The whole id of a commit or ref, by default of HEAD."""

    def tags_of(
        self, loaded: LoadedStack | None, commit: str | None, given: str | None
    ) -> list[str]:
        """A commit's git tags, or only the one that the user gave."""

    def changes(self, loaded: LoadedStack, base: str | None) -> Changes:
        """The changed files, which choose the test areas."""

    @property
    def ci_variables(self) -> Mapping[str, str]:
        """The variables that tell a pull request's job from any other."""

    def annotate(self, markdown: str, style: AnnotationStyle, subject: str) -> None:
        """Posts to the CI build's page, if there is one."""

    # Services

    def settings(self) -> Settings:
        """The mirrors, proxies, CA bundle and image overrides."""

    def image_overrides(self) -> Mapping[str, str]:
        """Those of `settings`, which takes longer."""

    def registries(self, settings: Settings) -> Registries: ...

    def fetcher(self, settings: Settings) -> Fetcher: ...

    def git_for_receipts(self, *, trust: bool) -> Git:
        """The git client for addresses that someone else wrote. Only `trust` lends it logins."""

    async def stores(self, options: PlanOptions, *, release: bool = False) -> Stores: ...

    def index_storage(self, address: str) -> IndexStorage:
        """Opens a wheel index. This blocks, so async code calls it in a thread."""

    def index_url(self, address: str) -> str | None:
        """The URL at which users reach an index, if that is not the one that kiln uses."""

    async def signer(self, key: str) -> Callable[[Reference], Awaitable[None]]:
        """Returns what signs an image. A missing program or a wrong key raises here."""

    async def sbom_writer(self) -> Callable[[Path, Reference], Awaitable[bytes]]:
        """Returns what lists an image's packages. A missing program raises here."""

    # Containers

    async def builder(
        self,
        loaded: LoadedStack,
        options: BuildOptions,
        settings: Settings,
        pulls: Sequence[str],
        work: Path,
        logs: Path,
    ) -> BuilderChoice:
        """`pulls` names the images for which the builder may need a login."""

    async def load_images(
        self, results: Results, context: Context, destination: Destination, trial: Trial | None
    ) -> Delivery:
        """Hands a build's images to a container engine, which keeps them and runs the `trial`."""

    # Folders and output

    def work_folder(self) -> AbstractContextManager[Path]:
        """A folder that lasts until the command ends."""

    def log_folder(self, label: str) -> Path: ...

    def refused_folder(self, label: str) -> Path:
        """Where the outputs that a check refuses are put."""

    def source_copies(self, label: str) -> Path | None:
        """A folder on the work folder's disk that outlasts the command, if there is one."""

    def progress(self) -> Progress:
        """A new display for a build's steps."""

    def say(self, text: str) -> None:
        """Shows a line to the user, outside a build's display."""
