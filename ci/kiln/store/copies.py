"""This machine's copies of large entries that it would otherwise download or put together again."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.store.directory import DirectoryStore
from kiln.store.protocol import DamagedEntryError, Entry, Record

KEPT_FOR_A_STEP = 4
_KEPT_SECONDS = 14 * 86400


@dataclass(frozen=True)
class FolderCopies:
    """Each is named after its content, so it cannot be out of date. Losing one loses nothing."""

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
