"""One writable store over any number of read-only ones, with deltas and local copies."""

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from pydantic import BaseModel

from kiln.errors import KilnError, ServiceError
from kiln.files import LARGE, HashingWriter
from kiln.s3.location import S3Location
from kiln.store import protocol
from kiln.store.directory import DirectoryStore
from kiln.store.protocol import Copies, DamagedEntryError, Entry, Record, Store
from kiln.wheels.rewrite import data_offset

_FILE = "wheel.delta"
_SMALLEST_MEMBER, _LEAST_SAVED = 1 << 16, 8 << 20


class Delta(BaseModel):
    """A wheel, stored as its difference from another entry's wheel with the same large files."""

    # The key and the files of the entry that it refers to.
    base: str
    base_files: dict[str, str]
    # The files and the size of the whole entry.
    files: dict[str, str]
    size: int
    # Each part is a number of bytes from the delta's file, then an offset and a size in the base.
    parts: list[tuple[int, int, int]]

    @classmethod
    def of(cls, record: Record) -> "Delta | None":
        return cls.model_validate(record.report["delta"]) if "delta" in record.report else None

    def whole(self, record: Record) -> Record:
        report = {name: value for name, value in record.report.items() if name != "delta"}
        return record.model_copy(update={"files": self.files, "size": self.size, "report": report})

    def apply(self, stored: Entry, base: Entry, scratch: Path) -> tuple[Entry, dict[str, str]]:
        """The whole entry, and the hash that its wheel came out with."""
        (name,), other, folder = self.files, base.record.main_file, scratch / uuid.uuid4().hex
        (folder / name).parent.mkdir(parents=True)
        with (
            (stored.folder / _FILE).open("rb") as own,
            (base.folder / other).open("rb") as shared,
            (folder / name).open("wb") as file,
        ):
            target = HashingWriter(file.write)
            for own_size, start, size in self.parts:
                _copy(own, own_size, target)
                shared.seek(start)
                _copy(shared, size, target)
        return Entry(self.whole(stored.record), folder), {name: target.sha256}


def delta_against(entry: Entry, key: str, base: Entry, scratch: Path) -> Entry | None:
    """An entry to store in place of `entry`, if that saves enough."""
    name, other = entry.record.main_file, base.record.main_file
    ours, theirs = _members(entry.folder / name), _members(base.folder / other)
    shared = sorted((ours[m], theirs[m], m[-1]) for m in ours.keys() & theirs.keys())
    if sum(size for *_, size in shared) < _LEAST_SAVED:
        return None
    (folder := scratch / uuid.uuid4().hex).mkdir()
    parts = []
    with (entry.folder / name).open("rb") as wheel, (folder / _FILE).open("wb") as file:
        target = HashingWriter(file.write)
        for here, there, size in (*shared, (entry.record.size, 0, 0)):
            parts.append((here - wheel.tell(), there, size))
            _copy(wheel, here - wheel.tell(), target)
            wheel.seek(here + size)
    record = entry.record
    delta = Delta(
        base=key, base_files=base.record.files, files=record.files, size=record.size, parts=parts
    )
    record = record.model_copy(update={"report": record.report | {"delta": delta.model_dump()}})
    return Entry(record.of(folder, {_FILE: target.sha256}), folder)


def _members(wheel: Path) -> dict[tuple[str, int, int], int]:
    with ZipFile(wheel) as archive:
        large = [each for each in archive.infolist() if each.compress_size >= _SMALLEST_MEMBER]
        return {(m.filename, m.CRC, m.compress_size): data_offset(archive, m) for m in large}


def _copy(source: IO[bytes], size: int, target: HashingWriter) -> None:
    for start in range(0, size, 1 << 20):
        target.write(source.read(min(1 << 20, size - start)))


def open_store(location: str) -> Store:
    if "://" not in location:
        return DirectoryStore(Path(location).absolute())
    place = S3Location.parse(location)
    # boto3 takes long to import.
    from kiln.store.s3 import S3Store

    return S3Store(place)


@dataclass(frozen=True)
class Stores:
    own: Store
    others: Sequence[Store] = ()
    copies: Copies | None = None
    # The keys of the running build, and the name of its note in the own store, once it has one.
    _held: set[str] = field(default_factory=set, init=False, compare=False)
    _notes: list[str] = field(default_factory=list, init=False, compare=False)
    _noting: threading.Lock = field(default_factory=threading.Lock, init=False, compare=False)

    def __iter__(self) -> Iterator[Store]:
        return iter((self.own, *self.others))

    def record(self, key: str) -> Record | None:
        """The first record for a key. Nothing is downloaded, verified or changed."""
        found = self._find(key)
        return found[1] if found else None

    def _find(self, key: str) -> tuple[Store, Record] | None:
        for store in self:
            with suppress(DamagedEntryError):
                if (record := store.record(key)) and (whole := self._whole(record)):
                    return store, whole
        return None

    def _whole(self, record: Record) -> Record | None:
        """The record of the whole entry. For a delta whose base is gone, there is none."""
        if (delta := Delta.of(record)) is None:
            return record
        base = self.record(delta.base)
        return delta.whole(record) if base and base.files == delta.base_files else None

    def peek(self, key: str, scratch: Path, warn: Callable[[str], None]) -> Entry | Record | None:
        """The entry from a folder store, or only the record from a remote one."""
        self._hold_too(key)
        found = self._find(key)
        if found and not isinstance(found[0], DirectoryStore):
            return found[1]
        is_missing = found is None and not isinstance(self.own, DirectoryStore)
        return None if is_missing else self.get(key, scratch, warn)

    def require(
        self, key: str, record: Record, scratch: Path, warn: Callable[[str], None]
    ) -> Entry:
        """The files of a record that `peek` gave."""
        entry = self.get(key, scratch, warn)
        if entry is None or entry.record.content != record.content:
            raise ServiceError(
                f'the stored output of "{record.step}" was damaged or removed during the build',
                "Run this again, which makes it anew.",
            )
        return entry

    def hold(self, keys: Iterable[str]) -> None:
        """Keep `gc` from removing these entries until `release`, even those not yet made."""
        self._held.update(keys)
        self._note_hold()

    @property
    def held(self) -> frozenset[str]:
        return frozenset(self._held)

    def _hold_too(self, key: str) -> None:
        """Add a key to the running build's hold, before its entry is used."""
        if self._notes and key not in self._held:
            self._held.add(key)
            self._note_hold()

    def release(self) -> None:
        """End the hold. The entries' age counts from now."""
        while self._notes:
            name = self._notes.pop()
            with suppress(KilnError, OSError):
                protocol.note_use(self.own, self._held, name)
        self._held.clear()

    def get(self, key: str, scratch: Path, warn: Callable[[str], None]) -> Entry | None:
        """The first undamaged entry for a key. A damaged one in the own store is removed."""
        self._hold_too(key)
        for store in self:
            record = None
            try:
                if record := store.record(key):
                    if store is self.own:
                        self._note_use(key)
                    if entry := self._fetch(store, key, record, scratch, warn):
                        return entry
            except DamagedEntryError as error:
                with suppress(DamagedEntryError):
                    if store.record(key) != record or record is None:
                        # It was removed while it was read, and may be another build's by now.
                        continue
                warn(error.cause)
                if store is self.own:
                    self._remove_damaged(key, warn)
        return None

    def _fetch(
        self, store: Store, key: str, record: Record, scratch: Path, warn: Callable[[str], None]
    ) -> Entry | None:
        delta = Delta.of(record)
        whole = delta.whole(record) if delta else record
        copies = self._copies_for(store, whole, is_delta=bool(delta))
        if copies and (entry := copies.get(whole, scratch)):
            return entry
        entry = store.fetch(key, record, scratch)
        if isinstance(store, DirectoryStore) and store is self.own:
            store.seal(key, entry)
        if delta:
            base = self.get(delta.base, scratch, warn)
            if base is None or base.record.files != delta.base_files:
                return None
            entry, hashed = delta.apply(entry, base, scratch)
            whole.verify(entry.folder, store.location, key, hashed)
        return copies.put(entry) if copies else entry

    def _copies_for(self, store: Store, record: Record, *, is_delta: bool) -> Copies | None:
        is_at_hand = isinstance(store, DirectoryStore) and not is_delta
        return None if is_at_hand or record.size < LARGE else self.copies

    def _remove_damaged(self, key: str, warn: Callable[[str], None]) -> None:
        try:
            self.own.discard(key)
        except (KilnError, OSError) as error:
            warn(f"entry {key[:12]} stays damaged, as it cannot be removed: {error}")

    def _note_use(self, key: str) -> None:
        """Note that an entry was used. With read-only credentials, it ages as if it was not."""
        if key not in self._held:
            with suppress(KilnError, OSError):
                protocol.note_use(self.own, [key])

    def _note_hold(self) -> None:
        # Each write replaces the note, so a later one must not come from an earlier set of keys.
        with self._noting, suppress(KilnError, OSError):
            if not self._notes:
                self._notes.append(protocol.use_note_name(self._held))
            protocol.note_use(self.own, set(self._held), self._notes[0], running=True)

    def put(
        self,
        key: str,
        entry: Entry,
        scratch: Path,
        warn: Callable[[str], None],
        like: tuple[str, Entry] | None = None,
    ) -> Entry:
        """Store an entry. If another build stored one first, return that, so that both agree.

        `like` is the key and the entry of a wheel that this entry's wheel was made from.
        """
        self._hold_too(key)
        alone, delta = replace(self, others=()), None
        # Whoever reads the own store alone must find the base too.
        is_large = entry.record.size >= _LEAST_SAVED
        if like and is_large and self.copies and (base := alone.record(like[0])):
            is_same = base.files == like[1].record.files
            delta = delta_against(entry, *like, scratch) if is_same else None
        if not self.own.put(key, delta or entry):
            if alone.record(key) is None:
                # What stands there is damaged, or a delta without its base.
                self._remove_damaged(key, warn)
            elif winner := alone.get(key, scratch, warn):
                return winner
            self.own.put(key, delta or entry)
        if copies := self._copies_for(self.own, entry.record, is_delta=bool(delta)):
            return copies.put(entry)
        if isinstance(self.own, DirectoryStore):
            return replace(entry, lasting=self.own.folder_of(key))
        return entry

    def put_forced(
        self, key: str, entry: Entry, scratch: Path, warn: Callable[[str], None]
    ) -> Entry:
        """Go on with a rebuilt entry even where the store has one, and say if the two differ."""
        stored = replace(self, others=()).record(key)
        if stored is None:
            return self.put(key, entry, scratch, warn)
        if stored.content != entry.record.content:
            warn(
                f"{entry.record.step} came out differently, and the store keeps what it had. To "
                f"replace that, first run: kiln store rm {key[:12]}"
            )
        return entry
