"""The storage of an index's files: its protocol, its conditional update, and the folder version."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import replacing

_TRIES = 100


@dataclass(frozen=True)
class StoredFile:
    content: bytes
    # The version of this content, such as an ETag, for a conditional write.
    mark: str


class IndexStorage(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def url(self) -> str:
        """The index's address, unless a proxy or CDN serves it. It ends in a slash."""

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
        """Every file's name, and the time at which it was written."""

    def delete(self, name: str, seen: StoredFile | None = None) -> None:
        """Deletes a file. With `seen`, a file that has changed since is kept."""


class DirectoryStorage:
    needs_folder_pages = False

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        if self._root.is_file():
            raise InputError(f"{root} is a file", "Name a folder or an S3 address for the index.")
        self.location = str(root)
        self.url = self._root.as_uri().removesuffix("/") + "/"

    def read(self, name: str) -> StoredFile | None:
        try:
            return StoredFile((self._root / name).read_bytes(), "")
        except FileNotFoundError:
            return None

    def fetch(self, name: str, copy: Path) -> Path:
        if not (self._root / name).is_file():
            raise missing(self, name)
        return self._root / name

    def swap(self, name: str, content: bytes, seen: StoredFile | None) -> bool:
        with self._locked():
            if unchanged := self.read(name) == seen:
                self._write(name, content)
            return unchanged

    def add(self, name: str, content: Path | bytes) -> None:
        if not (self._root / name).is_file():
            self._write(name, content)

    def names(self) -> dict[str, float]:
        found = {}
        # Unlike rglob, this skips a folder that is deleted meanwhile.
        for folder, _, files in os.walk(self._root, onerror=_unless_missing):
            for path in (Path(folder, file) for file in files):
                with suppress(FileNotFoundError):
                    found[path.relative_to(self._root).as_posix()] = path.stat().st_mtime
        return found

    def delete(self, name: str, seen: StoredFile | None = None) -> None:
        with self._locked() if seen else nullcontext():
            if seen is None or self.read(name) == seen:
                (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self._root / folder).rmdir()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    # A prune may remove the new folder while it is still empty.
    @retry(
        retry=retry_if_exception_type(FileNotFoundError), stop=stop_after_attempt(3), reraise=True
    )
    def _write(self, name: str, content: Path | bytes) -> None:
        with replacing(self._root / name) as temporary:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary)
            else:
                temporary.write_bytes(content)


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


def _unless_missing(error: OSError) -> None:
    """Raises a listing error, because a view that cannot be listed must not count as absent."""
    if not isinstance(error, FileNotFoundError):
        raise error
