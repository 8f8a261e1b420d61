"""Copies or downloads a pinned source into a folder, and resolves the pins that a lock lacks."""

import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from anyio import to_thread

from kiln.errors import InputError, KilnError, hints
from kiln.files import link_or_copy, sha256_file
from kiln.oci.reference import Logins, Reference
from kiln.oci.registry import Registries, Tunnel
from kiln.settings import Settings
from kiln.sources import crates, declared, tree
from kiln.sources.git import Git
from kiln.sources.kinds import (
    ArchiveSource,
    Download,
    FolderSource,
    GitSource,
    LockQuery,
    PinnedSource,
)

# The index client is slow to import, and most builds download nothing.
if TYPE_CHECKING:
    from kiln.sources.index import Index


@dataclass(frozen=True)
class Fetcher:
    settings: Settings
    git: Git
    logins: Logins
    # Downloaded releases, by hash.
    downloads: Path
    # Reaches a registry on the user's loopback when kiln runs elsewhere, as in a Dagger module.
    tunnel: Tunnel | None = None
    # Gets the warnings about a new pin.
    say: Callable[[str], None] = lambda _: None
    # The clients that `resolve` has used, which keep the pages that they have read.
    _indexes: dict[tuple[str, ...], "Index"] = field(default_factory=dict, init=False, repr=False)

    async def fetch(self, source: PinnedSource, target: Path) -> None:
        """Creates `target` with the source's files, or with the one file of a download."""
        if isinstance(source, FolderSource):
            await to_thread.run_sync(source.tree.copy_to, target)
        elif isinstance(source, GitSource) and source.crates:
            await self.git.checkout(source, target / crates.REPOSITORY)
            await to_thread.run_sync(crates.link_crates, source, target)
        elif isinstance(source, GitSource):
            await self.git.checkout(source, target)
        elif isinstance(source, Download):
            # A reproduction may have the pinned archive in the cache alone.
            if isinstance(source, ArchiveSource) and source.is_local and Path(source.url).exists():
                await self.require_unchanged(source)
            cached = await to_thread.run_sync(self._download, source, abandon_on_cancel=True)
            link_or_copy(cached, target / source.filename)
        else:
            target.mkdir(parents=True)

    async def fetch_all(self, sources: Mapping[str, PinnedSource], target: Path) -> list[str]:
        """Fetches each source, and returns a warning for each kind of gap in a commit.

        The gaps of a folder are reported with the plan.
        """
        warnings = []
        for name, source in sources.items():
            await self.fetch(source, target / name)
            if not isinstance(source, FolderSource):
                await to_thread.run_sync(_date_by_pin, target / name, source.pin)
            if isinstance(source, GitSource):
                found = await to_thread.run_sync(tree.gaps_of_commit, target / name)
                kinds = tree.unexpected_gaps(found, source.submodules, source.unchecked)
                warnings += [tree.describe_gaps(str(source), *each) for each in kinds.items()]
        return warnings

    async def require_unchanged(self, source: PinnedSource) -> None:
        """Checks a local archive against its pin, even if the download cache has that pin."""
        if isinstance(source, ArchiveSource) and source.is_local:
            await to_thread.run_sync(_require_archive_unchanged, source)

    async def resolve(self, query: LockQuery) -> object:
        """Returns the pin that a query would get today."""
        if query.section == "images":
            return await self._digest(Reference.parse(query.key))
        if query.section == "git":
            url, ref = query.arguments
            return ref if re.fullmatch("[0-9a-f]{40}", ref) else await self.git.resolve(url, ref)
        if query.section == "archives":
            unpinned = ArchiveSource(query.key, query.arguments[0], "")
            return (await to_thread.run_sync(self._download, unpinned, abandon_on_cancel=True)).name
        if query.section == "requirements":
            return await self._declared(query.source, *query.arguments)
        if query.section == "crates":
            return await self._crates(query.source, *query.arguments)
        if query.section == "conda":
            from kiln.sources.index import resolve_conda

            subdir, *specs = query.arguments
            return await to_thread.run_sync(
                resolve_conda, self.settings, subdir, specs, abandon_on_cancel=True
            )
        return await to_thread.run_sync(self._from_index, query, abandon_on_cancel=True)

    async def release_files(self, query: LockQuery) -> dict[str, str]:
        """Returns the hash of every file that the index has today for a query's release."""
        release, kind = query.key.partition(" ")[0], query.section.removesuffix("s")
        files = self._index(*query.arguments).files
        return await to_thread.run_sync(files, release, kind, abandon_on_cancel=True)

    def _from_index(self, query: LockQuery) -> object:
        from kiln.sources import resolver

        named = () if query.section == "python" else query.arguments
        if named not in self._indexes:
            self._indexes[named] = self._index(*named)
        choose = {
            "python": resolver.resolve_packages,
            "wheels": resolver.choose_wheel,
            "sdists": resolver.choose_sdist,
        }[query.section]
        return choose(self._indexes[named], query, self.say)

    async def _declared(self, source: PinnedSource | None, file: str) -> list[str]:
        if isinstance(source, Download):
            archive = await to_thread.run_sync(self._download, source, abandon_on_cancel=True)
            name = source.name if isinstance(source, ArchiveSource) else source.filename
            read = await to_thread.run_sync(declared.in_archive, archive, name)
            return declared.entries(read, file, source)
        assert isinstance(source, GitSource)
        async with self.opened(source) as read:
            return declared.entries(read, file, source)

    async def _crates(self, source: PinnedSource | None, manifest: str) -> dict[str, str]:
        assert source is not None
        with tempfile.TemporaryDirectory() as work:
            await self.fetch(source, folder := Path(work).resolve() / "source")
            resolve = partial(crates.resolve, is_archive=isinstance(source, Download))
            return await to_thread.run_sync(resolve, folder, manifest, source)

    @asynccontextmanager
    async def opened(self, source: PinnedSource) -> AsyncIterator[declared.Files]:
        """Yields a reader of the source's files, without a commit's submodules."""
        if isinstance(source, Download):
            archive = await to_thread.run_sync(self._download, source, abandon_on_cancel=True)
            yield declared.Files(cache(partial(declared.file_in_archive, archive)))
            return
        with tempfile.TemporaryDirectory() as work:
            folder = Path(work).resolve() / "source"
            await self.fetch(
                replace(source, submodules=()) if isinstance(source, GitSource) else source, folder
            )
            yield declared.in_folder(folder)

    def _download(self, source: Download) -> Path:
        cached = self.downloads / source.pin
        if cached.is_file() and sha256_file(cached) == source.pin:
            return cached
        if isinstance(source, ArchiveSource):
            return _fetch_archive(source, self.settings, self.downloads)
        self._index(*source.index).download(source.release, source.filename, source.pin, cached)
        return cached

    async def _digest(self, image: Reference) -> str:
        async with Registries(self.settings.tls, self.logins, self.tunnel) as registries:
            digest = await registries.resolve(image)
        if digest is None:
            raise InputError(f"the image {image} does not exist", "Correct its name or its tag.")
        return digest

    def _index(self, *named: str) -> "Index":
        from kiln.sources.index import Index

        return Index(self.settings, *named)


def _fetch_archive(source: ArchiveSource, settings: Settings, downloads: Path) -> Path:
    """Stores the archive in `downloads` under its hash, which must match its pin if it has one."""
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=downloads) as folder:
        file = Path(folder, "archive")
        if source.is_local:
            sha256 = sha256_file(shutil.copyfile(_local_file(source), file))
        else:
            from kiln.sources.index import download_archive

            sha256 = download_archive(settings, source.url, source.name, file)
        _require_pin(source, sha256)
        if not (tarfile.is_tarfile(file) or zipfile.is_zipfile(file)):
            raise InputError(
                f"{source.name} is not an archive that kiln can unpack",
                "Name a zip file, or a tar file that is plain or compressed by gzip, bzip2 or xz.",
            )
        return file.replace(downloads / sha256)


def _require_archive_unchanged(source: ArchiveSource) -> None:
    _require_pin(source, sha256_file(_local_file(source)))


def _require_pin(source: ArchiveSource, sha256: str) -> None:
    if source.pin not in ("", sha256):
        raise KilnError(
            f"{source.name} has the hash {sha256}, but the lock says {source.pin}",
            f"Find out why it changed. To accept it, run `{hints().lock(source.name)}`.",
        )


def _local_file(source: ArchiveSource) -> Path:
    if not Path(source.url).is_file():
        raise InputError(
            f"there is no file {source.name}", "Correct it. A path starts from the stack file."
        )
    return Path(source.url)


def _date_by_pin(folder: Path, pin: str) -> None:
    """Dates every file by the source's pin, which stands for the content of them all."""
    for path in folder.rglob("*"):
        tree.date_by_content(path, pin)
