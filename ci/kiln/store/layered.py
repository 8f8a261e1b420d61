"""One store that takes new entries, over any number that only give theirs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kiln.errors import KilnError
from kiln.store import usage
from kiln.store.directory import DirectoryStore
from kiln.store.location import S3Location
from kiln.store.protocol import DamagedEntryError, Entry, Record, Store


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
    # The keys of the running build, and the name of its note in the own store, once it has one.
    _held: set[str] = field(default_factory=set, init=False, compare=False)
    _notes: list[str] = field(default_factory=list, init=False, compare=False)

    def __iter__(self) -> Iterator[Store]:
        return iter((self.own, *self.others))

    def record(self, key: str) -> Record | None:
        """The first record for a key. Nothing is downloaded, verified or changed."""
        for store in self:
            try:
                if record := store.record(key):
                    return record
            except DamagedEntryError:
                continue
        return None

    def hold(self, keys: Iterable[str]) -> None:
        """Keep collection away from these entries, made already or not, until `release`."""
        self._held.update(keys)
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
                    return store.fetch(key, record, scratch)
            except DamagedEntryError as error:
                with suppress(DamagedEntryError):
                    if store.record(key) != record or record is None:
                        # It was removed while it was read, and may be another build's by now.
                        continue
                warn(error.cause)
                if store is self.own:
                    self._remove_damaged(key, warn)
        return None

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
        if not self._notes:
            self._notes.append(usage.name_for(self._held))
            with suppress(KilnError, OSError):
                usage.write(self.own, self._held, self._notes[0], running=True)

    def put(self, key: str, entry: Entry, scratch: Path, warn: Callable[[str], None]) -> Entry:
        """Store an entry, and return the one that won, so that racing builds go on alike."""
        if self.own.put(key, entry):
            return entry
        if winner := Stores(self.own).get(key, scratch, warn):
            return winner
        self.own.put(key, entry)
        return entry

    def put_forced(
        self, key: str, entry: Entry, scratch: Path, warn: Callable[[str], None]
    ) -> Entry:
        """Go on with a rebuilt entry even where the store has one, and say if the two differ."""
        stored = Stores(self.own).record(key)
        if stored is None:
            return self.put(key, entry, scratch, warn)
        if stored.files != entry.record.files:
            warn(
                f"{entry.record.step} came out differently, and the store keeps what it had. To "
                f"replace that, first run: kiln store rm {key[:12]}"
            )
        return entry
