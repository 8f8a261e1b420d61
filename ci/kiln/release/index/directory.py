"""An index in a folder."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from kiln.errors import InputError
from kiln.files import replacing
from kiln.release.index.storage import StoredFile, missing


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


def _unless_missing(error: OSError) -> None:
    """A view that cannot be listed must not count as absent."""
    if not isinstance(error, FileNotFoundError):
        raise error
