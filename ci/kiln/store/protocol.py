"""The interface of a store, its entries, and the notes that say when each was last used."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, ValidationError

from kiln.errors import KilnError, hints
from kiln.files import is_executable, set_executable, sha256_file, sha256_json

# Every path in a store starts with the version of its layout.
LAYOUT = "v1"
RECORD = "entry.json"

# A build that began this long ago, and never said that it ended, was killed.
_LONGEST_BUILD = timedelta(days=2)
_NAME = re.compile(r"used\.\d{8}\.[0-9a-f]{16}\.json")


class DamagedEntryError(KilnError):
    def __init__(self, location: str, key: str, problem: str) -> None:
        super().__init__(
            f"entry {key[:12]} of {location} is damaged: {problem}",
            hints().repair_store(),
        )


def _inside(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise ValueError("a file lies outside its entry")
    return name


class Record(BaseModel):
    """entry.json: what a step was built from, and the hash of all that it made."""

    format: Literal[1] = 1
    step: str
    # The stack and variant that made it. Others may use it too. Release 0.1.0 has neither.
    project: str | None = None
    variant: str | None = None
    builder: str
    seconds: float
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    inputs: dict[str, Any]
    # The digest of the image that it was built in, or of its packages if it was never exported.
    toolchain: str | None = None
    # The output's facts: see kiln.execute.results.Facts.
    report: dict[str, Any] = {}
    files: dict[
        Annotated[str, AfterValidator(_inside)], Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    ] = {}
    size: int = 0
    # The files that are programs. It is None in the records of 0.1.0, which have no modes.
    executable: list[str] | None = None

    @classmethod
    def parse(cls, content: bytes, location: str, key: str) -> "Record":
        try:
            record, fields = cls.model_validate_json(content), json.loads(content)
        except ValueError as error:
            raise DamagedEntryError(location, key, f"{RECORD} is not valid") from error
        # Older entries have no checksum. A garbled name would leave its field at the default.
        if "files" not in fields or fields.get("checksum") not in (None, _checksum(fields)):
            raise DamagedEntryError(location, key, f"{RECORD} is not what was stored")
        return record

    def dump(self) -> str:
        fields = json.loads(self.model_dump_json())
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1)

    def of(self, folder: Path, known: Mapping[str, str] | None = None) -> "Record":
        """This record, for the files in a folder. Those in `known` are not hashed again."""
        files = hashes(folder, known)
        size = sum((folder / name).stat().st_size for name in files)
        executable = [name for name in files if is_executable(folder / name)]
        return self.model_copy(update={"files": files, "size": size, "executable": executable})

    @property
    def main_file(self) -> str:
        """Its wheel or install prefix. A raw wheel has the libraries that it links to beside it."""
        (name,) = (name for name in self.files if not name.startswith("libraries/"))
        return name

    @property
    def version(self) -> str | None:
        """The version of its wheel, if it is one."""
        found = (re.fullmatch(r"wheels/[^-]+-([^-]+)-.+\.whl", name) for name in self.files)
        stored = self.report.get("wheel", {}).get("version")
        return stored or next((match[1] for match in found if match), None)

    @property
    def content(self) -> str:
        """A hash of its files' names, bytes and modes."""
        return sha256_json([self.files, self.executable or []])

    def verify(
        self, folder: Path, location: str, key: str, known: Mapping[str, str] | None = None
    ) -> None:
        """Check the files' bytes, and give them their modes, which a download does not keep."""
        found = hashes(folder, known)
        for name in sorted(self.files.keys() | found.keys()):
            if self.files.get(name) != found.get(name):
                raise DamagedEntryError(location, key, f"{name} is not what was stored")
            if self.executable is not None:
                set_executable(folder / name, name in self.executable)


def _checksum(fields: dict[str, Any]) -> str:
    """A hash of the fields that a build trusts, and that no file's hash covers."""
    facts = [sorted(fields["files"]), fields.get("toolchain"), fields.get("report")]
    return sha256_json([*facts, *(fields.get("executable") or [])])


@dataclass(frozen=True)
class Entry:
    """A record, and a folder on this machine that holds its files. Nobody may change them."""

    record: Record
    folder: Path
    # A folder with the same files, whose path is the same in every build.
    lasting: Path | None = field(default=None, compare=False)


class Store(Protocol):
    @property
    def location(self) -> str: ...

    def check_writable(self) -> None:
        """Fail now, and not after hours of building."""

    def record(self, key: str) -> Record | None:
        """None is a miss. An outage or a refusal raises."""

    def fetch(self, key: str, record: Record, scratch: Path) -> Entry:
        """The verified files, downloaded or linked to `scratch`, where no removal reaches them."""

    def put(self, key: str, entry: Entry) -> bool:
        """Add an entry, which appears whole or not at all. False if another was there first."""

    def discard(self, key: str, is_needed: Callable[[], bool] | None = None) -> bool:
        """Hide an entry, then remove it. If `is_needed()` by then, restore it and return False."""

    def keys(self) -> Iterator[str]: ...

    def leftovers(self, before: datetime, *, delete: bool) -> int:
        """The bytes left by writes that began before that time, and were killed or lost a race."""

    def notes(self) -> list[str]: ...

    def read_note(self, name: str) -> bytes | None:
        """Notes may be replaced, unlike entries, and no output depends on one."""

    def write_note(self, name: str, content: bytes) -> None: ...

    def discard_note(self, name: str) -> None: ...


class Copies(Protocol):
    """Local copies of entries, which would otherwise be downloaded or patched from a delta."""

    def get(self, record: Record, scratch: Path) -> Entry | None: ...

    def put(self, entry: Entry) -> Entry: ...


def hashes(folder: Path, known: Mapping[str, str] | None = None) -> dict[str, str]:
    files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
    return {name: (known or {}).get(name) or sha256_file(path) for name, path in files.items()}


class Use(BaseModel):
    """A build's note of the keys that it used. The entries themselves never change."""

    format: Literal[1] = 1
    keys: list[str]
    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    running: bool = False

    def last(self, now: datetime) -> datetime:
        """When it used its keys. For a running build that is in the future, so `gc` keeps them."""
        is_alive = self.running and now < self.at + _LONGEST_BUILD
        return self.at + _LONGEST_BUILD if is_alive else self.at


def is_use_note(note: str) -> bool:
    return _NAME.fullmatch(note) is not None


def use_note_name(keys: Iterable[str]) -> str:
    """A day's builds of one plan share a note, so a rerun replaces that of a killed build."""
    return f"used.{datetime.now(UTC):%Y%m%d}.{sha256_json(sorted(keys))[:16]}.json"


def note_use(store: Store, keys: Iterable[str], name: str = "", *, running: bool = False) -> None:
    use = Use(keys=sorted(keys), running=running)
    store.write_note(name or use_note_name(use.keys), use.model_dump_json().encode())


class Uses:
    """What a store's notes say of its entries' use."""

    def __init__(self, store: Store, now: datetime) -> None:
        self._store, self._now = store, now
        # None for a damaged one.
        self._notes: dict[str, Use | None] = {}
        # A key -> when it was last used, and the note that says so.
        self._latest: dict[str, tuple[datetime, str]] = {}
        self.read_new()

    def read_new(self, keys: Collection[str] = ()) -> None:
        """Read the new notes, and those that a build which uses one of `keys` may have replaced."""

        def may_have_changed(name: str) -> bool:
            use = self._notes[name]
            if use is None or use.at < self._now - _LONGEST_BUILD:
                return False
            return use.running or any(key in use.keys for key in keys)

        names = [name for name in self._store.notes() if is_use_note(name)]
        names = [name for name in names if name not in self._notes or may_have_changed(name)]
        with ThreadPoolExecutor(8) as pool:
            found = dict(zip(names, pool.map(self._read, names), strict=True))
        self._notes |= found
        for name, use in found.items():
            if use:
                this = use.last(self._now), name
                self._latest |= {key: max(this, self._latest.get(key, this)) for key in use.keys}

    def last(self, key: str, created: datetime) -> datetime:
        return max(created, self._latest[key][0]) if key in self._latest else created

    def outdated(self, kept: Iterable[str], before: datetime) -> list[str]:
        """The notes from before that time that hold the last use of no kept entry."""
        needed = {self._latest[key][1] for key in kept if key in self._latest}
        return [
            name
            for name, use in self._notes.items()
            if name not in needed and (use is None or use.last(self._now) < before)
        ]

    def _read(self, name: str) -> Use | None:
        try:
            return Use.model_validate_json(self._store.read_note(name) or "")
        except ValidationError:
            return None
