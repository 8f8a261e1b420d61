"""One store that takes new entries, over any number that only give theirs."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.errors import KilnError, ServiceError
from kiln.files import LARGE
from kiln.store import deltas, usage
from kiln.store.deltas import Delta
from kiln.store.directory import DirectoryStore
from kiln.store.location import S3Location
from kiln.store.protocol import Copies, DamagedEntryError, Entry, Record, Store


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
        """Of a delta, the record that it stands for, unless its base is gone."""
        if (delta := Delta.of(record)) is None:
            return record
        base = self.record(delta.base)
        return delta.whole(record) if base and base.files == delta.base_files else None

    def peek(self, key: str, scratch: Path, warn: Callable[[str], None]) -> Entry | Record | None:
        """The entry if a folder has it. Of any other, only the record, so nothing is downloaded."""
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
        """Keep collection away from these entries, made already or not, until `release`."""
        self._held.update(keys)
        self._note_hold()

    @property
    def held(self) -> frozenset[str]:
        return frozenset(self._held)

    def _hold_too(self, key: str) -> None:
        """A running build notes each further key before it uses that entry."""
        if self._notes and key not in self._held:
            self._held.add(key)
            self._note_hold()

    def release(self) -> None:
        """The age of the held entries counts from now."""
        while self._notes:
            name = self._notes.pop()
            with suppress(KilnError, OSError):
                usage.write(self.own, self._held, name)
        self._held.clear()

    def get(self, key: str, scratch: Path, warn: Callable[[str], None]) -> Entry | None:
        """The first undamaged entry for a key. A damaged one in the own store is removed."""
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
        """Where the login may only read, the entry ages as if it had not been used."""
        if key not in self._held:
            with suppress(KilnError, OSError):
                usage.write(self.own, [key])

    def _note_hold(self) -> None:
        # Each write replaces the note, so a later one must not come from an earlier set of keys.
        with self._noting, suppress(KilnError, OSError):
            if not self._notes:
                self._notes.append(usage.name_for(self._held))
            usage.write(self.own, set(self._held), self._notes[0], running=True)

    def put(
        self,
        key: str,
        entry: Entry,
        scratch: Path,
        warn: Callable[[str], None],
        like: tuple[str, Entry] | None = None,
    ) -> Entry:
        """Store an entry, and return the one that won, so that racing builds go on alike.

        `like` is the key and the entry of a wheel that this entry's wheel was made from.
        """
        self._hold_too(key)
        alone, delta = replace(self, others=()), None
        # Whoever reads the own store alone must find the base too.
        if like and self.copies and (base := alone.record(like[0])):
            is_same = base.files == like[1].record.files
            delta = deltas.against(entry, *like, scratch) if is_same else None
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
