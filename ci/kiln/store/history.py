"""What a store's entries are for: the latest builds, what a plan lacks, and garbage collection.

A note in the store describes the latest build of each variant. `kiln plan` compares with it to say
why a step would run, and `kiln store gc` keeps every key that it lists.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from kiln.masking import without_logins
from kiln.plan.actions import Action, Hit, Work, actions_of, steps_to_run, survey
from kiln.plan.steps import BuildStep, Plan, Step
from kiln.sources.kinds import FolderSource
from kiln.store import protocol
from kiln.store.layered import Delta, Stores
from kiln.store.protocol import DamagedEntryError, Record, Store, Uses
from kiln.tasks import in_thread

# Enough of a hash to tell an edit, and short enough for a tree of many thousand files.
_FILE_HASH = 12

# A write that began this long ago counts as abandoned.
_GRACE = timedelta(days=1)


class LastBuild(BaseModel):
    key: str
    inputs: dict[str, Any]
    # Of a folder source: its path, and for each file the kind and the end of the hash.
    folder: str = ""
    files: dict[str, str] = {}
    seconds: float | None = None
    # The keys of its earlier actions. A build's target also has those of the layers and checks.
    derived: list[str] = []
    # The notes of 0.1.0 have two of those keys here.
    frame: str | None = None
    contained: str | None = None

    @classmethod
    def of(cls, step: Step, seconds: float | None = None) -> "LastBuild":
        folder, files = "", {}
        if isinstance(step, BuildStep) and isinstance(step.source, FolderSource):
            folder = step.source.path
            files = {n: e[0] + e[-_FILE_HASH:] for n, e in step.source.tree.files.items()}
        return cls(
            key=step.key,
            inputs=without_logins(json.loads(json.dumps(step.inputs))),
            folder=folder,
            files=files,
            seconds=seconds,
            derived=[action.key for action in actions_of(step)[:-1]],
        )


class History(BaseModel):
    format: Literal[1] = 1
    steps: dict[str, LastBuild] = {}


def read(stores: Stores, plan: Plan) -> dict[str, LastBuild]:
    steps: dict[str, LastBuild] = {}
    for store in stores:
        steps = _read(store, _name(plan)) | steps
    return steps


def write(store: Store, plan: Plan, steps: Mapping[str, LastBuild]) -> None:
    before = _read(store, _name(plan))
    if (after := before | dict(steps)) != before:
        # A trial with other GPUs or sources must not make the usual entries old at once.
        if replaced := _keys(before.values()) - _keys(after.values()):
            protocol.note_use(store, replaced)
        store.write_note(_name(plan), History(steps=after).model_dump_json().encode())
        # Once each Python has its own note, an older note that names no Python is obsolete.
        shared = _read(store, _name(plan, python="")) if plan.pythons else {}
        if shared and {_name(plan, python) for python in plan.pythons} <= set(store.notes()):
            protocol.note_use(store, _keys(shared.values()))
            store.discard_note(_name(plan, python=""))


class Latest(NamedTuple):
    """The note of one variant's latest build."""

    name: str
    project: str
    variant: str
    keys: set[str]


def latest(store: Store) -> list[Latest]:
    names = [name for name in store.notes() if not protocol.is_use_note(name)]
    words = {name: [*name.removesuffix(".json").split("--"), ""] for name in names}
    return [Latest(n, words[n][0], words[n][1], _keys(_read(store, n).values())) for n in names]


def current_keys(store: Store) -> set[str]:
    return {key for note in latest(store) for key in note.keys}


async def pending(plan: Plan, stores: Stores, stored_images: Collection[str]) -> set[str]:
    """The steps that a build would run. `stored_images` are those that an image store holds."""
    return steps_to_run(plan, await work_left(plan, stores, stored_images))


async def work_left(plan: Plan, stores: Stores, stored_images: Collection[str]) -> dict[str, Work]:
    """The actions that a build would run for each step. It downloads no output."""

    async def find(action: Action) -> Hit | None:
        if action.step.name in stored_images:
            return Hit()
        record = await in_thread(stores.record, action.key)
        return Hit(record.report.get("verbatim_read", ())) if record else None

    return await survey(plan, find)


def remove(store: Store, key: str) -> None:
    """Remove an entry with those that it was made from, so that the next build compiles again."""
    record = None
    with suppress(DamagedEntryError):
        record = store.record(key)
    for each in (key, *(record.report.get("made_from", ()) if record else ())):
        store.discard(each)


def _keys(steps: Iterable[LastBuild]) -> set[str]:
    return {
        key
        for past in steps
        for key in (past.key, past.frame, past.contained, *past.derived)
        if key
    }


def _name(plan: Plan, python: str | None = None) -> str:
    """Each Python that a variant lists has a latest build of its own."""
    if python is None and plan.pythons and plan.toolchain:
        python = plan.toolchain.python
    words = [plan.stack, plan.variant, plan.platform.partition("/")[2]]
    return "--".join([*words, f"python{python}"] if python else words) + ".json"


def _read(store: Store, name: str) -> dict[str, LastBuild]:
    try:
        return History.model_validate_json(store.read_note(name) or "{}").steps
    except ValidationError:
        # A damaged note costs an explanation, and the next build replaces it.
        return {}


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


def variants_of(store: Store, found: Iterable[Item]) -> dict[str, set[tuple[str, str]]]:
    """For each entry, the projects and variants that made it, or whose latest build needs it."""
    variants = defaultdict[str, set[tuple[str, str]]](set)
    for note in latest(store):
        for key in note.keys:
            variants[key].add((note.project, note.variant))
    for item in found:
        if (record := item.record) and record.project:
            variants[item.key].add((record.project, record.variant or ""))
        if record and (delta := Delta.of(record)):
            variants[delta.base] |= variants[item.key]
    return variants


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
    uses, current = Uses(store, now), current_keys(store)
    records = {item.key: item.record for item in found if item.record}
    # An entry that is stored as a delta needs its base.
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
