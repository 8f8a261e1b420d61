"""Lists, verifies and empties a store."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from kiln.store import history
from kiln.store.deltas import Delta
from kiln.store.protocol import DamagedEntryError, Record, Store
from kiln.store.usage import Uses

# A write that began this long ago is taken to be dead.
_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class Item:
    key: str
    record: Record | None
    problem: str | None = None


def items(store: Store, *, verify_in: Path | None = None) -> Iterator[Item]:
    """Every entry. With `verify_in`, a folder for downloads, the files are hashed too."""
    for key in list(store.keys()):
        try:
            record = store.record(key)
            if record and verify_in:
                with tempfile.TemporaryDirectory(dir=verify_in) as scratch:
                    entry = store.fetch(key, record, Path(scratch))
                    # A folder store takes a large file's size and time for its hash.
                    if entry.lasting:
                        record.verify(entry.folder, store.location, key)
        except FileNotFoundError:
            continue
        except DamagedEntryError as error:
            # An entry that was removed while it was read is not damaged.
            if not _is_gone(store, key):
                yield Item(key, None, error.cause)
        else:
            if record:
                yield Item(key, record)


def _is_gone(store: Store, key: str) -> bool:
    try:
        return store.record(key) is None
    except DamagedEntryError:
        return False


def collect(store: Store, age: timedelta, *, delete: bool) -> tuple[list[Item], int]:
    """Remove what was not used within `age` and is in no latest build.

    Returns that, and the bytes freed.
    """
    now, found = datetime.now(UTC), list(items(store))
    size = store.leftovers(now - _GRACE, delete=delete)
    # A build notes its keys before it looks for them, so the notes of use tell of any later one.
    uses, current = Uses(store, now), history.current_keys(store)
    records = {item.key: item.record for item in found if item.record}
    # An entry that is stored as a delta is nothing without its base.
    deltas: dict[str, list[str]] = defaultdict(list)
    for key, record in records.items():
        if delta := Delta.of(record):
            deltas[delta.base].append(key)

    def is_kept(key: str) -> bool:
        return any(
            each in current or uses.last(each, records[each].created) > now - age
            for each in (key, *deltas[key])
        )

    def is_kept_by_now(key: str) -> bool:
        uses.read_new([key, *deltas[key]])
        return is_kept(key)

    old = []
    for item in found:
        if item.record is None or is_kept(item.key) or (delete and is_kept_by_now(item.key)):
            continue
        # A build may start in this very moment, so the store asks again once the entry is hidden.
        if not delete or store.discard(item.key, partial(is_kept_by_now, item.key)):
            old.append(item)
            size += item.record.size
    if delete:
        kept = {item.key for item in found} - {item.key for item in old}
        for name in uses.outdated(kept, now - _GRACE):
            store.discard_note(name)
    return old, size
