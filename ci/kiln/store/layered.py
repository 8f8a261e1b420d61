"""One store that is written to, over any number that are only read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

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

    def get(self, key: str, scratch: Path, warn: Callable[[str], None]) -> Entry | None:
        """The first undamaged entry for a key. A damaged one in the own store is removed."""
        for store in self:
            try:
                if record := store.record(key):
                    return store.fetch(key, record, scratch)
            except DamagedEntryError as error:
                warn(error.cause)
                if store is self.own:
                    store.discard(key)
        return None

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
