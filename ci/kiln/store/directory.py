"""A store in a folder: v1/KEY holds entry.json and output/."""

import fcntl
import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from kiln.errors import InputError
from kiln.files import LARGE, link_or_copy, write_text
from kiln.store.protocol import LAYOUT, RECORD, DamagedEntryError, Entry, Record

_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# A store of kiln's build outputs.\n"
_PARTIAL = ".partial-"
# Holds the size, time and hash that each large file had when it was last hashed. That is safe
# because only kiln links to these files, and it never writes to them.
_SEAL = "seal.json"

KEPT_FOR_A_STEP = 4
_KEPT_SECONDS = 14 * 86400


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
            self._replace(self._top / "CACHEDIR.TAG", _CACHE_TAG)
        except OSError as error:
            raise InputError(
                f"the store {self.root} cannot be written to: {error.strerror}",
                "Name another folder with --store, or only read this one with --read-store.",
            ) from error
        for folder in filter(_is_abandoned, self._top.glob(f"{_PARTIAL}*")):
            _remove(folder)

    def record(self, key: str) -> Record | None:
        try:
            return Record.parse((self._top / key / RECORD).read_bytes(), self.location, key)
        except OSError as error:
            if not os.path.lexists(self._top / key):
                if isinstance(error, PermissionError):
                    raise
                return None
            problem = f"{RECORD}: {error.strerror}"
            raise DamagedEntryError(self.location, key, problem) from error

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        stored, folder = self.folder_of(key), scratch / uuid.uuid4().hex
        try:
            shutil.copytree(stored, folder, copy_function=os.link)
        except OSError:
            # On another disk, a copy would cost more than the rare removal during a build does.
            _remove(folder)
            folder = stored
        try:
            record.verify(folder, self.location, key, self._untouched(key, record, folder))
        except OSError as error:
            raise DamagedEntryError(self.location, key, str(error)) from error
        return Entry(record, folder, stored)

    def folder_of(self, key: str) -> Path:
        return self._top / key / "output"

    def seal(self, key: str, entry: Entry) -> None:
        """Note that the files of an entry were just verified, if that is not noted yet."""
        with suppress(OSError):
            if (seal := _seal_of(entry.record, entry.folder)) != self._read_seal(key):
                # An entry that was removed meanwhile must not come back as an empty folder.
                with self._staging() as staging:
                    staging.write_text(json.dumps(seal), encoding="utf-8")
                    staging.replace(self._top / key / _SEAL)

    def _read_seal(self, key: str) -> dict[str, object]:
        try:
            return dict(json.loads((self._top / key / _SEAL).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _untouched(self, key: str, record: Record, folder: Path) -> dict[str, str]:
        """The large files that nothing has written to since they were last hashed."""
        seal, now = self._read_seal(key), _seal_of(record, folder)
        return {name: record.files[name] for name in now if seal.get(name) == now[name]}

    def put(self, key: str, entry: Entry) -> bool:
        with self._staging() as staging:
            for name in entry.record.files:
                link_or_copy(entry.folder / name, staging / "output" / name)
            write_text(staging / RECORD, entry.record.dump())
            if seal := _seal_of(entry.record, staging / "output"):
                write_text(staging / _SEAL, json.dumps(seal))
            try:
                staging.rename(self._top / key)
            except OSError:
                if not os.path.lexists(self._top / key):
                    raise
                return False
        return True

    def discard(self, key: str, is_needed: Callable[[], bool] | None = None) -> bool:
        return self._discard(self._top / key, is_needed)

    def keys(self) -> Iterator[str]:
        return (path.name for path in sorted(self._top.glob("[0-9a-f]" * 64)))

    def leftovers(self, before: datetime, *, delete: bool) -> int:
        size, patterns = 0, (f"{_PARTIAL}*", ".*.partial", "notes/.*.partial")
        for path in [path for pattern in patterns for path in self._top.glob(pattern)]:
            # Its writer may end at any moment.
            with suppress(FileNotFoundError):
                if path.lstat().st_mtime < before.timestamp() or _is_abandoned(path):
                    size += sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file())
                    if delete:
                        _remove(path)
        return size

    def notes(self) -> list[str]:
        return [path.name for path in self._top.glob("notes/*.json")]

    def read_note(self, name: str) -> bytes | None:
        try:
            return (self._top / "notes" / name).read_bytes()
        except OSError:
            return None

    def write_note(self, name: str, content: bytes) -> None:
        self._replace(self._top / "notes" / name, content)

    def discard_note(self, name: str) -> None:
        self._discard(self._top / "notes" / name)

    def _replace(self, path: Path, content: bytes) -> None:
        with self._staging() as staging:
            staging.write_bytes(content)
            if not path.parent.is_dir():
                with suppress(OSError):
                    path.parent.unlink()
                path.parent.mkdir(exist_ok=True)
            if path.is_dir():
                _remove(path)
            staging.replace(path)

    def _discard(self, path: Path, is_needed: Callable[[], bool] | None = None) -> bool:
        if os.path.lexists(path):
            with self._staging() as staging, suppress(FileNotFoundError):
                path.rename(staging)
                if is_needed and is_needed():
                    # A build may have stored it again.
                    with suppress(OSError):
                        staging.rename(path)
                    return False
        return True

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """An unused name in a folder of its own, which this process holds a lock in."""
        folder = self._top / f"{_PARTIAL}{uuid.uuid4().hex}"
        folder.mkdir(parents=True)
        try:
            with (folder / "lock").open("w") as lock:
                # On a file system without locks, an abandoned folder is known by its age alone.
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    (folder / "lock").rename(_lock_in(folder))
                yield folder / "content"
                _remove(folder / "content")
        finally:
            _remove(folder)


def _seal_of(record: Record, folder: Path) -> dict[str, object]:
    found = {name: (folder / name).stat() for name in record.files if (folder / name).is_file()}
    large = {name: each for name, each in found.items() if each.st_size >= LARGE}
    return {n: [each.st_size, each.st_mtime_ns, record.files[n]] for n, each in large.items()}


def _lock_in(folder: Path) -> Path:
    """The lock's name has the host's, because a network disk may not share locks between hosts."""
    return folder / f"lock-{socket.gethostname()}"


def _is_abandoned(folder: Path) -> bool:
    try:
        with _lock_in(folder).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@dataclass(frozen=True)
class FolderCopies:
    """Local copies of large entries, which would otherwise be downloaded or patched again.

    Each is named after its content, so it cannot be out of date.
    """

    store: DirectoryStore

    def get(self, record: Record, scratch: Path) -> Entry | None:
        key = record.content
        with suppress(OSError):
            os.utime(self.store.folder_of(key))
            try:
                return self.store.fetch(key, record, scratch)
            except DamagedEntryError:
                self.store.discard(key)
        return None

    def put(self, entry: Entry) -> Entry:
        key = entry.record.content
        with suppress(OSError):
            self.store.put(key, entry)
            self._drop_old(entry.record.step)
            return replace(entry, lasting=self.store.folder_of(key))
        return entry

    def _drop_old(self, step: str) -> None:
        used, kept = {}, 0
        for key in self.store.keys():  # noqa: SIM118
            with suppress(OSError):
                used[key] = self.store.folder_of(key).stat().st_mtime
        for key in sorted(used, key=used.__getitem__, reverse=True):
            try:
                record = self.store.record(key)
            except DamagedEntryError:
                record = None
            is_same = record is not None and record.step == step
            kept += is_same
            is_old = used[key] < time.time() - _KEPT_SECONDS
            if record is None or is_old or (is_same and kept > KEPT_FOR_A_STEP):
                self.store.discard(key)
