"""Where an index's files lie, and the one way in which they change."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kiln.errors import ServiceError

_TRIES = 100


@dataclass(frozen=True)
class Held:
    content: bytes
    # What a conditional write knows this content by.
    mark: str


class Shelf(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def url(self) -> str:
        """Where it is served, unless something stands in front of it. It ends in a slash."""

    @property
    def needs_folder_pages(self) -> bool:
        """Whether FOLDER/ is served only from a copy of FOLDER/index.html under that very name."""

    def read(self, name: str) -> Held | None: ...

    def swap(self, name: str, content: bytes, seen: Held | None) -> bool:
        """Write, unless the file has changed since it was `seen`."""

    def add(self, name: str, content: Path | bytes) -> None:
        """Write a file whose name holds its hash, unless it is there."""

    def names(self) -> dict[str, float]:
        """Every file, and when it was written."""

    def delete(self, name: str) -> None: ...


def open_shelf(address: str) -> Shelf:
    if "://" not in address:
        from kiln.index.directory import DirectoryShelf

        return DirectoryShelf(Path(address))
    from kiln.index.s3 import S3Shelf
    from kiln.store.location import S3Location

    return S3Shelf(S3Location.parse(address))


def update(shelf: Shelf, name: str, change: Callable[[bytes | None], bytes]) -> bytes:
    """Replace a file with what `change` makes of it, starting over if another writer was first."""
    for _ in range(_TRIES):
        held = shelf.read(name)
        content = change(held.content if held else None)
        if (held and held.content == content) or shelf.swap(name, content, held):
            return content
    raise ServiceError(
        f"{name} in {shelf.location} changed {_TRIES} times while kiln wrote it",
        "Try again. The server must support conditional writes.",
    )
