"""Lists, verifies and empties a store."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kiln.store import history
from kiln.store.protocol import DamagedEntryError, Record, Store
from kiln.store.usage import Uses

# A write that began this long ago is taken to be dead.
_GRACE = timedelta(days=1)
# How often a long collection looks for builds that have begun meanwhile.
_LOOK_SECONDS = 2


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
    current, uses = history.current_keys(store), Uses(store, now)
    old, looked = [], time.monotonic()
    for item in found:
        if time.monotonic() - looked > _LOOK_SECONDS:
            uses.read_new()
            looked = time.monotonic()
        if item.record is None or item.key in current:
            continue
        if uses.last(item.key, item.record.created) <= now - age:
            old.append(item)
            size += item.record.size
            if delete:
                store.discard(item.key)
    if delete:
        kept = {item.key for item in found} - {item.key for item in old}
        for name in uses.outdated(kept, now - _GRACE):
            store.discard_note(name)
    return old, size
