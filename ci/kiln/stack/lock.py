"""The lock file, which pins everything in a stack that could move."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from packaging.requirements import Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from kiln import resources
from kiln.errors import InputError, hints
from kiln.files import write_text
from kiln.masking import without_login
from kiln.sources.crates import CRATE
from kiln.sources.kinds import LockQuery, Section
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack

FORMAT = 1

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+!-]*$")]
Pinned = Annotated[str, Field(pattern=r"^[A-Za-z0-9][^\n\r@]*$")]
CondaFile = Annotated[str, Field(pattern=r"^[a-z0-9-]+/[A-Za-z0-9_][A-Za-z0-9._+!-]*$")]
Crate = Annotated[str, Field(pattern=f"^{CRATE}$")]
Declared = Annotated[str, AfterValidator(lambda text: str(Requirement(text)))]


def git_key(release: str) -> str:
    """Returns the lock's key for URL@REF. It holds no login, so a new token moves no pin."""
    url, at, ref = release.rpartition("@")
    return without_login(url) + at + ref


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
    crates: dict[str, dict[Crate, Sha256]] = {}

    @model_serializer(mode="wrap")
    def _without_unused_sections(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out the newer sections if empty, as an older kiln refuses an unknown key."""
        newer = ("archives", "conda", "crates")
        return {key: value for key, value in dump(self).items() if value or key not in newer}

    def get(self, query: LockQuery) -> Any:
        return getattr(self, query.section).get(query.key)

    def set(self, query: LockQuery, answer: object) -> None:
        getattr(self, query.section)[query.key] = answer

    def only(self, queries: Iterable[LockQuery]) -> "Lock":
        subset = Lock()
        for query in queries:
            if (answer := self.get(query)) is not None:
                subset.set(query, answer)
        return subset

    def queries(self) -> list[LockQuery]:
        return [
            LockQuery(section, key)
            for section in get_args(Section)
            for key in getattr(self, section)
        ]

    def updated(self, other: "Lock") -> "Lock":
        for section in get_args(Section):
            getattr(self, section).update(getattr(other, section))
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
    """Returns the stack's own pins, over those of the stacks and toolchains that it extends."""
    merged = Lock()
    for path in resources.shipped(resources.STACKS).values():
        merged.python |= Lock.read(path.with_suffix(".lock")).python
    inherited = [file.with_suffix(".lock") for file in reversed(loaded.files)]
    for path in dict.fromkeys([*inherited, loaded.lock_file]):
        merged.updated(Lock.read(path))
    return merged
