"""A store in a folder: v1/KEY holds entry.json and output/."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from kiln.errors import InputError
from kiln.files import link_or_copy, replacing, write_text
from kiln.store.protocol import LAYOUT, RECORD, DamagedEntryError, Entry, Record

_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A store of kiln's build outputs.\n"
_PARTIAL = ".partial-"


@dataclass(frozen=True)
class DirectoryStore:
    root: Path

    @property
    def location(self) -> str:
        return str(self.root)

    @property
    def _top(self) -> Path:
        return self.root / LAYOUT

    def check_writable(self) -> None:
        try:
            write_text(self._top / "CACHEDIR.TAG", _CACHE_TAG)
        except OSError as error:
            raise InputError(
                f"the store {self.root} cannot be written to: {error.strerror}",
                "Name another folder with --store, or only read this one with --read-store.",
            ) from error

    def record(self, key: str) -> Record | None:
        if not (self._top / key).exists():
            return None
        try:
            return Record.parse((self._top / key / RECORD).read_bytes(), self.location, key)
        except FileNotFoundError as error:
            raise DamagedEntryError(self.location, key, f"{RECORD} is missing") from error

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        record.verify(self._top / key / "output", self.location, key)
        return Entry(record, self._top / key / "output")

    def put(self, key: str, entry: Entry) -> bool:
        with self._staging() as staging:
            for name in entry.record.files:
                link_or_copy(entry.folder / name, staging / "output" / name)
            write_text(staging / RECORD, entry.record.model_dump_json(indent=1))
            try:
                staging.rename(self._top / key)
            except OSError:
                if not (self._top / key).exists():
                    raise
                return False
        return True

    def discard(self, key: str) -> None:
        with self._staging() as staging, suppress(FileNotFoundError):
            (self._top / key).rename(staging)

    def keys(self) -> Iterator[str]:
        return (path.name for path in sorted(self._top.glob("[0-9a-f]" * 64)))

    def leftovers(self, before: datetime, *, delete: bool) -> int:
        size = 0
        for folder in self._top.glob(f"{_PARTIAL}*"):
            if folder.stat().st_mtime < before.timestamp():
                size += sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                if delete:
                    shutil.rmtree(folder)
        return size

    def notes(self) -> list[str]:
        return [path.name for path in self._top.glob("notes/*.json")]

    def read_note(self, name: str) -> bytes | None:
        path = self._top / "notes" / name
        return path.read_bytes() if path.exists() else None

    def write_note(self, name: str, content: bytes) -> None:
        with replacing(self._top / "notes" / name) as temporary:
            temporary.write_bytes(content)

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        path = self._top / f"{_PARTIAL}{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
