"""Where an index's files lie, and the one way in which they change."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kiln.errors import KilnError, ServiceError

_TRIES = 100


@dataclass(frozen=True)
class StoredFile:
    content: bytes
    # What a conditional write knows this content by.
    mark: str


class IndexStorage(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def url(self) -> str:
        """Where it is served, unless a proxy or CDN serves it. It ends in a slash."""

    @property
    def needs_folder_pages(self) -> bool:
        """Whether FOLDER/ is served only from a copy of FOLDER/index.html under that very name."""

    def read(self, name: str) -> StoredFile | None: ...

    def fetch(self, name: str, copy: Path) -> Path:
        """A path to read a large file from. It is `copy`, unless the file is on this machine."""

    def swap(self, name: str, content: bytes, seen: StoredFile | None) -> bool:
        """Write, unless the file has changed since it was `seen`."""

    def add(self, name: str, content: Path | bytes) -> None:
        """Write a file whose name holds its hash, unless it is there."""

    def names(self) -> dict[str, float]:
        """Every file, and when it was written."""

    def delete(self, name: str, seen: StoredFile | None = None) -> None:
        """With `seen`, a file that has changed since stays."""


def open_storage(address: str) -> IndexStorage:
    if "://" not in address:
        from kiln.release.index.directory import DirectoryStorage

        return DirectoryStorage(Path(address))
    from kiln.release.index.s3 import S3Storage
    from kiln.store.location import S3Location

    return S3Storage(S3Location.parse(address))


def missing(storage: IndexStorage, name: str) -> KilnError:
    return KilnError(
        f"{storage.location} lacks {name}, a wheel of the last release",
        "Restore it, or pass --allow-dropped-kernels to release without a comparison.",
    )


def update(storage: IndexStorage, name: str, change: Callable[[bytes | None], bytes]) -> bytes:
    """Replace a file with what `change` makes of it, starting over if another writer was first."""
    for _ in range(_TRIES):
        held = storage.read(name)
        content = change(held.content if held else None)
        if (held and held.content == content) or storage.swap(name, content, held):
            return content
    raise ServiceError(
        f"{name} in {storage.location} changed {_TRIES} times while kiln wrote it",
        "Try again. The server must support conditional writes.",
    )
