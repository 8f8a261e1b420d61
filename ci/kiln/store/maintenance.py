"""Lists, verifies and empties a store."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kiln.store import history
from kiln.store.protocol import DamagedEntryError, Record, Store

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
                    store.fetch(key, record, Path(scratch))
        except DamagedEntryError as error:
            yield Item(key, None, error.cause)
        else:
            if record:
                yield Item(key, record)


def collect(store: Store, age: timedelta, *, delete: bool) -> tuple[list[Item], int]:
    """Remove what is older than `age` and in no latest build. Returns that, and the bytes freed."""
    now, current = datetime.now(UTC), history.current_keys(store)
    old = [
        item
        for item in items(store)
        if item.record and item.record.created <= now - age and item.key not in current
    ]
    size = store.leftovers(now - _GRACE, delete=delete)
    if delete:
        for item in old:
            store.discard(item.key)
    return old, size + sum(item.record.size for item in old if item.record)
