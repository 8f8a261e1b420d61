"""When each entry was last used. Entries never change, so each build writes a note."""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from kiln.files import sha256_json
from kiln.store.protocol import Store

# A build that began this long ago, and never said that it ended, was killed.
_LONGEST_BUILD = timedelta(days=2)
_NAME = re.compile(r"used\.\d{8}\.[0-9a-f]{16}\.json")


class Use(BaseModel):
    format: Literal[1] = 1
    keys: list[str]
    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    running: bool = False

    def last(self, now: datetime) -> datetime:
        """When it used its keys. For a running build that is in the future, so `gc` keeps them."""
        is_alive = self.running and now < self.at + _LONGEST_BUILD
        return self.at + _LONGEST_BUILD if is_alive else self.at


def is_use(note: str) -> bool:
    return _NAME.fullmatch(note) is not None


def name_for(keys: Iterable[str]) -> str:
    """A day's builds of one plan share a note, so a rerun replaces that of a killed build."""
    return f"used.{datetime.now(UTC):%Y%m%d}.{sha256_json(sorted(keys))[:16]}.json"


def write(store: Store, keys: Iterable[str], name: str = "", *, running: bool = False) -> None:
    use = Use(keys=sorted(keys), running=running)
    store.write_note(name or name_for(use.keys), use.model_dump_json().encode())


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

        names = [name for name in self._store.notes() if is_use(name)]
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
