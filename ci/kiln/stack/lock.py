"""The lock file, which pins everything in a stack that could move."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from packaging.requirements import Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from kiln import resources
from kiln.errors import InputError, hints
from kiln.files import write_text
from kiln.masking import without_login
from kiln.sources import declared
from kiln.sources.crates import CRATE
from kiln.sources.kinds import LockQuery, Section
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack

FORMAT = 1
_BY_TARGET = ("python", "wheels")

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+!-]*$")]
Pinned = Annotated[str, Field(pattern=r"^[A-Za-z0-9][^\n\r@]*$")]
CondaFile = Annotated[str, Field(pattern=r"^[a-z0-9-]+/[A-Za-z0-9_][A-Za-z0-9._+!-]*$")]
Crate = Annotated[str, Field(pattern=f"^{CRATE}$")]
Declared = Annotated[str, AfterValidator(lambda text: _entry(text))]
TargetTag = Annotated[str, Field(pattern=r"^cp3[0-9]+-\w+$")]


def git_key(release: str) -> str:
    """Returns the lock's key for URL@REF. It holds no login, so a new token moves no pin."""
    url, at, ref = release.rpartition("@")
    return without_login(url) + at + ref


def split_pin(pin: str) -> tuple[str, str]:
    """Returns the name and the version of a Python package's pin, which may have a marker."""
    name, _, version = pin.partition(";")[0].strip().partition("==")
    return name, version


class Lock(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    images: dict[str, Digest] = {}
    git: dict[Annotated[str, AfterValidator(git_key)], Commit] = {}
    archives: dict[Annotated[str, AfterValidator(without_login)], Sha256] = {}
    sdists: dict[str, Annotated[dict[FileName, Sha256], Field(min_length=1)]] = {}
    wheels: dict[str, Annotated[dict[FileName, Sha256], Field(min_length=1)]] = {}
    # What a pinned source asks for, so that planning need not fetch it.
    requirements: dict[str, list[Declared]] = {}
    python: dict[str, dict[Pinned, list[Sha256]]] = {}
    conda: dict[str, dict[CondaFile, Sha256]] = {}
    # The crates of a pinned source, and of a folder that has no Cargo.lock.
    crates: dict[str, dict[Crate, Sha256 | Commit]] = {}
    # For a key of `python` or `wheels`: which of its pins or files each target takes.
    # A key that is not here serves every target.
    targets: dict[str, dict[TargetTag, list[str]]] = {}

    @model_serializer(mode="wrap")
    def _without_unused_sections(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the newer sections if empty, as an older kiln refuses an unknown key."""
        newer = ("archives", "conda", "crates", "targets")
        return {key: value for key, value in dump(self).items() if value or key not in newer}

    @model_validator(mode="after")
    def _targets_take_pins(self) -> Self:
        for key, by_target in self.targets.items():
            known = self.python.get(key) or self.wheels.get(key) or {}
            for name in {name for names in by_target.values() for name in names} - known.keys():
                raise ValueError(f"targets > {key} names {name}, which has no hash")
        return self

    def get(self, query: LockQuery) -> Any:
        """Returns the answer to a query, or None."""
        answer = getattr(self, query.section).get(query.key)
        if not (query.target and query.key in self.targets):
            return answer
        names = self.targets[query.key].get(query.target)
        return None if names is None else {name: answer[name] for name in names}

    def set(self, query: LockQuery, answer: Any) -> None:
        section = getattr(self, query.section)
        if query.target:
            by_target = self.targets.setdefault(query.key, {})
            by_target[query.target] = sorted(answer)
            known = section.get(query.key, {}) | answer
            answer = {name: known[name] for names in by_target.values() for name in names}
        elif query.section in _BY_TARGET:
            self.targets.pop(query.key, None)
        section[query.key] = answer

    def only(self, queries: Iterable[LockQuery]) -> "Lock":
        subset = Lock()
        for query in queries:
            if (answer := self.get(query)) is not None:
                subset.set(
                    query if query.key in self.targets else replace(query, target=""), answer
                )
        return subset

    def queries(self) -> list[LockQuery]:
        """Returns a query for each answer that the lock has."""
        return [
            LockQuery(section, key, target=target)
            for section in get_args(Section)
            for key in getattr(self, section)
            for target in (section in _BY_TARGET and self.targets.get(key)) or [""]
        ]

    def updated(self, other: "Lock") -> "Lock":
        for query in other.queries():
            self.set(query, other.get(query))
        return self

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.model_dump(), indent=1, sort_keys=True) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Lock":
        if not path.exists():
            return cls()
        next_step = f"Restore it from version control, or delete it and run: {hints().lock()}"
        try:
            data = json.loads(path.read_bytes())
            if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
                raise InputError(
                    f"{shown(path)}: this kiln cannot read format {data['format']}", "Upgrade kiln."
                )
            return cls.model_validate(data)
        except json.JSONDecodeError as error:
            raise InputError(f"{shown(path)}:{error.lineno}: {error.msg}", next_step) from error
        except ValidationError as error:
            problem = error.errors()[0]
            where = " > ".join(map(str, problem["loc"]))
            raise InputError(f"{shown(path)}: {where}: {problem['msg']}", next_step) from error
        except (OSError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{shown(path)} cannot be read: {error}", next_step) from error


def read_locks(loaded: LoadedStack) -> Lock:
    """Returns the stack's pins, over the Python packages of the shipped toolchains."""
    merged = Lock()
    for path in resources.shipped(resources.STACKS).values():
        shipped = Lock.read(path.with_suffix(".lock"))
        merged.updated(shipped.only(q for q in shipped.queries() if q.section == "python"))
    return merged.updated(read_stack_locks(loaded))


def read_stack_locks(loaded: LoadedStack) -> Lock:
    """Returns the stack's own pins, over those of the stacks that it extends."""
    merged, inherited = Lock(), [file.with_suffix(".lock") for file in reversed(loaded.files)]
    for path in dict.fromkeys([*inherited, loaded.lock_file]):
        merged.updated(Lock.read(path))
    return merged


def _entry(text: str) -> str:
    """Validates an entry of `requirements`, as its requirements are handed to uv."""
    option, _, rest = text.partition(" ")
    if option in (declared.CONSTRAINT, declared.DEPENDENCY):
        return f"{option} {Requirement(rest)}"
    return text if re.fullmatch(r"--[a-z-]+ \S+ .+", text) else str(Requirement(text))
