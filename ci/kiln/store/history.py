"""The latest build of each step of a variant, kept as a note to explain the next by."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from kiln.masking import without_logins
from kiln.plan.steps import BuildStep, Plan, Step
from kiln.sources.kinds import FolderSource
from kiln.store import usage
from kiln.store.layered import Stores
from kiln.store.protocol import Store

# Enough of a hash to tell an edit, and short enough for a tree of many thousand files.
_FILE_HASH = 12


class Past(BaseModel):
    key: str
    inputs: dict[str, Any]
    # Of a folder source: its path, and for each file the kind and the end of the hash.
    folder: str = ""
    files: dict[str, str] = {}
    seconds: float | None = None
    # The key of its unstamped wheel, under its name in the stored format.
    frame: str | None = None
    # The key of what its container made, which lacks the kernels.
    contained: str | None = None
    content_key: str | None = None
    # Of a build's target: the keys of the layers and check marks that the build used.
    derived: list[str] = []

    @classmethod
    def of(cls, step: Step, seconds: float | None = None) -> "Past":
        folder, files, unstamped = "", {}, None
        if isinstance(step, BuildStep) and isinstance(step.source, FolderSource):
            folder = step.source.path
            files = {n: e[0] + e[-_FILE_HASH:] for n, e in step.source.tree.files.items()}
        if isinstance(step, BuildStep) and step.unstamped:
            unstamped = step.unstamped.key
        inputs = without_logins(json.loads(json.dumps(step.inputs)))
        return cls(
            key=step.key,
            inputs=inputs,
            folder=folder,
            files=files,
            seconds=seconds,
            frame=unstamped,
            contained=step.contained.key if isinstance(step, BuildStep) else None,
            content_key=step.content_key if isinstance(step, BuildStep) else None,
        )


class History(BaseModel):
    format: Literal[1] = 1
    steps: dict[str, Past] = {}


def read(stores: Stores, plan: Plan) -> dict[str, Past]:
    steps: dict[str, Past] = {}
    for store in stores:
        steps = _read(store, _name(plan)) | steps
    return steps


def write(store: Store, plan: Plan, steps: Mapping[str, Past]) -> None:
    before = _read(store, _name(plan))
    if (after := before | dict(steps)) != before:
        # A trial with other GPUs or sources must not make the usual entries old at once.
        if replaced := _keys(before.values()) - _keys(after.values()):
            usage.write(store, replaced)
        store.write_note(_name(plan), History(steps=after).model_dump_json().encode())
        # Once each Python has its note, one that names no Python is no longer of a latest build.
        shared = _read(store, _name(plan, python="")) if plan.pythons else {}
        if shared and {_name(plan, python) for python in plan.pythons} <= set(store.notes()):
            usage.write(store, _keys(shared.values()))
            store.discard_note(_name(plan, python=""))


def current_keys(store: Store) -> set[str]:
    names = [name for name in store.notes() if not usage.is_use(name)]
    return _keys(past for name in names for past in _read(store, name).values())


def keys_of(plan: Plan) -> set[str]:
    """Every key under which a store may hold a step of the plan."""
    steps = plan.steps.values()
    unstamped = [step.unstamped for step in plan.build_steps if step.unstamped]
    return {step.key for step in (*steps, *unstamped, *(s.contained for s in plan.build_steps))}


def _keys(steps: Iterable[Past]) -> set[str]:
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


def _read(store: Store, name: str) -> dict[str, Past]:
    try:
        return History.model_validate_json(store.read_note(name) or "{}").steps
    except ValidationError:
        # A damaged note costs an explanation, and the next build replaces it.
        return {}
