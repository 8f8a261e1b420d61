"""Brings a pinned source into a folder, and resolves what a lock lacks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from anyio import to_thread

from kiln.errors import InputError
from kiln.files import link_or_copy, sha256_file
from kiln.images.connection import Logins
from kiln.images.reference import Reference
from kiln.images.registry import Registries
from kiln.settings import Settings
from kiln.sources.git import Git
from kiln.sources.kinds import FolderSource, GitSource, PinnedSource, ReleaseSource
from kiln.stack.lock import Want

if TYPE_CHECKING:
    from kiln.sources.index import Index


@dataclass(frozen=True)
class Fetcher:
    settings: Settings
    git: Git
    logins: Logins
    # Downloaded releases, by hash.
    downloads: Path

    async def fetch(self, source: PinnedSource, target: Path) -> None:
        """Create `target`, holding the source's files or, for a release, its one file."""
        if isinstance(source, FolderSource):
            await to_thread.run_sync(source.tree.copy_to, target)
        elif isinstance(source, GitSource):
            await self.git.checkout(source.url, source.pin, target)
        else:
            cached = await to_thread.run_sync(self._download, source, abandon_on_cancel=True)
            link_or_copy(cached, target / source.filename)

    async def resolve(self, want: Want) -> object:
        """Today's answer to one of the lock's questions."""
        index = self._index()
        if want.section == "images":
            return await self._digest(Reference.parse(want.key))
        if want.section == "git":
            url, ref = want.arguments
            return ref if re.fullmatch("[0-9a-f]{40}", ref) else await self.git.resolve(url, ref)
        if want.section == "python":
            python, *requirements = want.arguments
            return await to_thread.run_sync(index.resolve, python, requirements)
        return await to_thread.run_sync(index.files, want.key, want.section.removesuffix("s"))

    def _download(self, source: ReleaseSource) -> Path:
        cached = self.downloads / source.pin
        if not (cached.is_file() and sha256_file(cached) == source.pin):
            self._index().download(source.release, source.filename, source.pin, cached)
        return cached

    async def _digest(self, image: Reference) -> str:
        async with Registries(self.settings.tls, self.logins) as registries:
            digest = await registries.resolve(image)
        if digest is None:
            raise InputError(f"the image {image} does not exist", "Correct its name or its tag.")
        return digest

    def _index(self) -> "Index":
        # Its libraries take long to import, and most builds download no release.
        from kiln.sources.index import Index

        return Index(self.settings)
