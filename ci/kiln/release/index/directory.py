"""An index in a folder."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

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
        self._root.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if unchanged := self.read(name) == seen:
                self._write(name, content)
            return unchanged
        finally:
            os.close(lock)

    def add(self, name: str, content: Path | bytes) -> None:
        if not (self._root / name).is_file():
            self._write(name, content)

    def names(self) -> dict[str, float]:
        found = {}
        for path in self._root.rglob("*"):
            with suppress(FileNotFoundError):
                if path.is_file():
                    found[path.relative_to(self._root).as_posix()] = path.stat().st_mtime
        return found

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self._root / folder).rmdir()

    def _write(self, name: str, content: Path | bytes) -> None:
        with replacing(self._root / name) as temporary:
            if isinstance(content, Path):
                shutil.copyfile(content, temporary)
            else:
                temporary.write_bytes(content)
