"""What a module keeps between calls in a cache volume of the Dagger engine: a store, and pins."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import dagger
import httpx

from kiln.dagger_module import volume_service
from kiln.errors import ServiceError
from kiln.files import HashingWriter, set_executable
from kiln.stack.loaded import LoadedStack
from kiln.stack.lock import Lock, read_locks
from kiln.store.protocol import DamagedEntryError, Entry, Record

# The prefix of a release's entries. No key and no stack's name starts with it.
_RELEASES = "_release."


@dataclass(frozen=True)
class Volume:
    """A client of the volume's server. A blob is named by its SHA-256. The methods block."""

    service: dagger.Service
    client: httpx.Client

    @classmethod
    async def start(cls) -> "Volume":
        service, url, token = await volume_service.started()
        # Without TLS, loading the certificates would only take time.
        options = {"headers": {"Token": token}, "timeout": 300, "trust_env": False, "verify": False}
        return cls(service, httpx.Client(base_url=url, **options))  # type: ignore[arg-type]

    def read(self, name: str) -> bytes | None:
        with _errors():
            answer = self.client.get(name)
            return None if answer.status_code == 404 else answer.raise_for_status().content

    def write(self, name: str, content: bytes | Path) -> bool:
        """False if an entry of that name is there already."""
        with _errors():
            if isinstance(content, Path):
                with content.open("rb") as stream:
                    size = {"Content-Length": str(content.stat().st_size)}
                    pieces = iter(partial(stream.read, 1 << 20), b"")
                    answer = self.client.put(name, content=pieces, headers=size)
            else:
                answer = self.client.put(name, content=content)
            return answer.status_code != 412 and answer.raise_for_status().is_success

    def delete(self, name: str) -> None:
        with _errors():
            self.client.delete(name).raise_for_status()

    def names(self, folder: str) -> list[str]:
        with _errors():
            return list(self.client.get(f"{folder}/").raise_for_status().json())

    def has(self, sha256: str) -> bool:
        with _errors():
            return self.client.head(f"blobs/{sha256}").status_code == 200

    def add(self, sha256: str, content: bytes | Path) -> None:
        if not self.has(sha256):
            self.write(f"blobs/{sha256}", content)

    def download(self, sha256: str, target: Path) -> bool:
        """False if the blob is missing or damaged."""
        target.parent.mkdir(parents=True, exist_ok=True)
        request = self.client.stream("GET", f"blobs/{sha256}")
        with _errors(), request as answer, target.open("wb") as file:
            hashed = HashingWriter(file.write)
            for piece in answer.iter_bytes(1 << 20):
                hashed.write(piece)
        if hashed.sha256 != sha256:
            self.delete(f"blobs/{sha256}")
        return hashed.sha256 == sha256

    @staticmethod
    def directory(sha256: str, name: str) -> dagger.Directory:
        """A directory with the blob as the file `name`. The engine copies it once."""
        copy = ["install", "-D", "--mode=644", "--", f"/volume/blobs/{sha256}", f"/out/{name}"]
        return volume_service.mounted().with_exec(copy).directory("/out")


@dataclass(frozen=True)
class VolumeCopies:
    """Keeps the files of store entries as blobs of the volume."""

    volume: Volume

    def get(self, record: Record, scratch: Path) -> Entry | None:
        folder, files = scratch / uuid.uuid4().hex, record.files.items()
        if not all(self.volume.download(sha256, folder / name) for name, sha256 in files):
            return None
        # A blob has no mode, as files with the same bytes share it.
        for name in record.executable or ():
            set_executable(folder / name, True)
        return Entry(record, folder)

    def put(self, entry: Entry) -> Entry:
        for name, sha256 in entry.record.files.items():
            self.volume.add(sha256, entry.folder / name)
        return entry


@dataclass(frozen=True)
class VolumeStore:
    """The store of a call that names none."""

    volume: Volume
    location: str = "the Dagger engine's store"
    # What the names of its entries and notes start with.
    prefix: str = ""

    def of_releases(self) -> "VolumeStore":
        """A module cannot recognise a pull request, so releases share no entry with other calls."""
        return VolumeStore(self.volume, "the Dagger engine's store for releases", _RELEASES)

    def check_writable(self) -> None:
        """The volume is always writable."""

    def record(self, key: str) -> Record | None:
        if (content := self.volume.read(f"entries/{self.prefix}{key}")) is None:
            return None
        record = Record.parse(content, self.location, key)
        # Asking for a blob also keeps it from being collected.
        return record if all(map(self.volume.has, record.files.values())) else None

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        if entry := VolumeCopies(self.volume).get(record, scratch):
            return entry
        raise DamagedEntryError(self.location, key, "a file is not what was stored")

    def put(self, key: str, entry: Entry) -> bool:
        VolumeCopies(self.volume).put(entry)
        return self.volume.write(f"entries/{self.prefix}{key}", entry.record.dump().encode())

    def discard(self, key: str, is_needed: Callable[[], bool] | None = None) -> bool:
        content = self.volume.read(name := f"entries/{self.prefix}{key}")
        self.volume.delete(name)
        if (stays := bool(is_needed and is_needed())) and content is not None:
            self.volume.write(name, content)
        return not stays

    def keys(self) -> Iterator[str]:
        return iter(self._names("entries"))

    def leftovers(self, before: datetime, *, delete: bool) -> int:
        """The volume's server removes them itself."""
        return 0

    def notes(self) -> list[str]:
        return self._names("notes")

    def _names(self, folder: str) -> list[str]:
        names = (
            n for n in self.volume.names(folder) if n.startswith(_RELEASES) == bool(self.prefix)
        )
        return [name.removeprefix(self.prefix) for name in names]

    def read_note(self, name: str) -> bytes | None:
        return self.volume.read(f"notes/{self.prefix}{name}")

    def write_note(self, name: str, content: bytes) -> None:
        self.volume.write(f"notes/{self.prefix}{name}", content)

    def discard_note(self, name: str) -> None:
        self.volume.delete(f"notes/{self.prefix}{name}")


@dataclass(frozen=True)
class KeptPins:
    """The pins that calls had to resolve, as a module cannot write the caller's lock file."""

    volume: Volume
    loaded: LoadedStack
    # The pins of the project's own files, which always win.
    committed: Lock

    @classmethod
    def restore(cls, volume: Volume, loaded: LoadedStack) -> "KeptPins":
        """Add the pins of earlier calls to the module's copy of the lock."""
        pins = cls(volume, loaded, read_locks(loaded))
        if (kept := pins.uncommitted(pins._read())).queries():
            kept.updated(Lock.read(loaded.lock_file)).write(loaded.lock_file)
        return pins

    def uncommitted(self, lock: Lock) -> Lock:
        return lock.only(want for want in lock.queries() if self.committed.get(want) is None)

    def save(self) -> None:
        loose, kept = self.uncommitted(Lock.read(self.loaded.lock_file)), self._read()
        if kept.only(loose.queries()) != loose:
            self.volume.write(self._name, kept.updated(loose).model_dump_json().encode())

    def _read(self) -> Lock:
        return Lock.model_validate_json(self.volume.read(self._name) or "{}")

    @property
    def _name(self) -> str:
        return f"pins/{self.loaded.stack.name}.lock"


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise ServiceError(
            f"the Dagger engine's store failed: {error}", "Check the engine's disk, and try again."
        ) from error
