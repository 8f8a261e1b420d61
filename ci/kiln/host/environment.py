"""This machine, as the environment of the command line and the Python API.

Quick commands such as `kiln plan` use little of it, so each method imports what it needs.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.commands.environment import AnnotationStyle, BuilderChoice
from kiln.errors import InputError
from kiln.masking import hide_login

if TYPE_CHECKING:
    from kiln.commands.options import BuildOptions, Place, PlanOptions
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


@dataclass(frozen=True)
class Host:
    """Implements `kiln.commands.environment.Environment`, which documents the methods."""

    source: Path = Path()
    stack: str | None = None
    # Whether Dagger's SDK keeps its slow type checks. A program that imports kiln may need them.
    check_types: bool = True
    # A work folder that the caller holds, because it outlasts the command.
    work: Path | None = None

    def load_stack(
        self,
        variant: str | None = None,
        use: Sequence[str] = (),
        platform: str | None = None,
        python: str | None = None,
        args: Mapping[str, str] | None = None,
    ) -> LoadedStack:
        from kiln.stack.load import load

        return load(self.stack, self.source, use, variant, platform, python, args)

    def resolving_pins(self, loaded: LoadedStack) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def note_pins(self, plan: Plan) -> None:
        """Every pin is in the user's lock file."""

    def revision(self, loaded: LoadedStack, version: str | None, *, with_changes: bool) -> Revision:
        from kiln.host import checkout

        return checkout.revision_of(loaded, version, with_changes=with_changes)

    def commit_of(self, loaded: LoadedStack | None, name: str | None) -> str:
        from kiln.host import checkout

        return checkout.commit_of(checkout.home_of(loaded) if loaded else self.source, name)

    def tags_of(
        self, loaded: LoadedStack | None, commit: str | None, given: str | None
    ) -> list[str]:
        from kiln.host import checkout

        return checkout.tags_of(checkout.home_of(loaded) if loaded else self.source, commit, given)

    def changes(self, loaded: LoadedStack, base: str | None) -> Changes:
        from kiln.host import checkout

        return checkout.changes_of(loaded, base, self.warn)

    @property
    def ci_variables(self) -> Mapping[str, str]:
        return os.environ

    def annotate(self, markdown: str, style: AnnotationStyle, subject: str) -> None:
        from kiln.host import ci

        ci.annotate(markdown, style, subject, self.warn)

    def settings(self) -> Settings:
        return self._settings

    @cached_property
    def _settings(self) -> Settings:
        from kiln.host.mirrors import host_settings

        return host_settings()

    def image_overrides(self) -> Mapping[str, str]:
        from kiln.host.state import HostState

        return HostState.load().image_overrides()

    def registries(self, settings: Settings) -> Registries:
        return host_registries(settings)

    def fetcher(self, settings: Settings) -> Fetcher:
        return host_fetcher(settings)

    def git_for_receipts(self, *, trust: bool) -> Git:
        from kiln.sources.git import HostGit

        return HostGit(anonymous=not trust)

    async def stores(self, options: PlanOptions, *, release: bool = False) -> Stores:
        return open_stores(options.store, options.read_stores)

    def index_storage(self, address: str) -> IndexStorage:
        from kiln.release.index import open_storage

        return open_storage(address)

    def index_url(self, address: str) -> str | None:
        return None

    async def signer(self, key: str) -> Callable[[Reference], Awaitable[None]]:
        from kiln.host.logins import host_login
        from kiln.oci.attachments import Cosign

        _require("cosign", "--sign")
        cosign = Cosign(key, os.environ.get("COSIGN_PASSWORD", ""))
        cosign.require_key()
        return lambda image: cosign.sign(image, host_login(image.registry))

    async def sbom_writer(self) -> Callable[[Path, Reference], Awaitable[bytes]]:
        from kiln.oci.attachments import sbom

        _require("syft", "--sbom")
        return sbom

    async def builder(
        self,
        loaded: LoadedStack,
        options: BuildOptions,
        settings: Settings,
        pulls: Sequence[str],
        work: Path,
        logs: Path,
    ) -> BuilderChoice:
        from kiln.host import builders, engines

        engines.note_project(loaded.stack.name, loaded.variant, work, logs)
        repository = options.layer_cache
        cache = builders.layer_cache_variables(repository, loaded) if repository else None
        lazy, reason = builders.choose_builder(options.builder, settings, logs, cache, pulls, work)
        lazy.check_types, lazy.project = self.check_types, loaded.stack.name
        if lazy.name == "bake" and not lazy.where:
            return BuilderChoice(lazy, reason, free_disk=lazy.free_in_docker)
        return BuilderChoice(lazy, reason)

    async def load_images(
        self, results: Results, context: Context, destination: Destination, trial: Trial | None
    ) -> Delivery:
        from kiln.host import builders

        return await builders.load_images(results, context, destination, trial)

    def work_folder(self) -> AbstractContextManager[Path]:
        from kiln.host import engines

        return nullcontext(self.work) if self.work else engines.work_folder()

    def log_folder(self, label: str) -> Path:
        from kiln.host import state

        return state.new_log_folder(label)

    def refused_folder(self, label: str) -> Path:
        from kiln.host import state

        return state.refused_folder(label)

    def source_copies(self, label: str) -> Path:
        from kiln.host import state

        return state.source_copies(label)

    def progress(self) -> Progress:
        from kiln.report.progress import Progress

        return Progress()

    def say(self, text: str) -> None:
        print(hide_login(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")


def host_registries(settings: Settings | None = None) -> Registries:
    """A registry client with this machine's logins."""
    from kiln.host.logins import host_login
    from kiln.host.mirrors import host_settings
    from kiln.oci.registry import Registries

    return Registries((settings or host_settings()).tls, host_login)


def host_fetcher(settings: Settings) -> Fetcher:
    """A fetcher of sources with this machine's git, logins and downloads."""
    from kiln.host.logins import host_login
    from kiln.host.state import cache_dir
    from kiln.sources.fetcher import Fetcher
    from kiln.sources.git import HostGit

    return Fetcher(settings, HostGit(), host_login, cache_dir() / "downloads")


def default_store() -> str:
    from kiln.host.state import cache_dir

    return str(cache_dir() / "store")


def open_stores(own: Place | None, others: Sequence[Place] | None = None) -> Stores:
    """The stores that a command names, or else this machine's own."""
    from kiln.host.state import cache_dir
    from kiln.store.directory import DirectoryStore, FolderCopies
    from kiln.store.layered import Stores, open_store

    copies = FolderCopies(DirectoryStore(cache_dir() / "copies"))
    first, *rest = (
        open_store(os.fspath(each)) for each in (own or default_store(), *(others or ()))
    )
    return Stores(first, rest, copies)


def _require(program: str, option: str) -> None:
    if not shutil.which(program):
        raise InputError(f"{option} needs {program}, which is not installed", "Put it on PATH.")
