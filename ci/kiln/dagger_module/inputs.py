"""The arguments that a call has gathered, and how its errors reach the caller."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import dagger
from dagger import dag, function, object_type

from kiln.dagger_module.caches import Caches
from kiln.dagger_module.commands import COMMANDS
from kiln.errors import KilnError, first_leaf

if TYPE_CHECKING:
    from kiln.execute.context import Context
    from kiln.oci.reference import Login
    from kiln.settings import Settings
    from kiln.stack.loaded import LoadedStack

# A function starts in an empty folder, and only files below it can be handed to the engine.
SCRATCH = Path.cwd()
LOGS = SCRATCH / "logs"
SOURCE = SCRATCH / "source"
# What an error advises for the kiln command, and the same for a call.
_LOCK = r"(`?kiln lock --update`?)|`kiln lock`|(?<=run: )kiln lock"
_ADVICE = {
    r" ?Where no image can be pulled, `kiln host up` bootstraps Debian's\.": "",
    r"Pass --secret \S+ to kiln build, or --secrets to dagger call": "Pass it in --secrets",
    r"\n *An earlier build made it\. --force \S+ compiles it again\.": "",
}

F = TypeVar("F")


def uncached(method: F) -> F:
    """A Dagger function that always runs, as a ref, a mirror or a registry may have changed."""
    # The SDK takes `cache`, but its type hints leave it out.
    return cast(F, function(cache="never")(method))  # type: ignore[call-overload]


@object_type
@dataclass(kw_only=True)
class ModuleInputs:
    """The sources and settings of a build"""

    source: dagger.Directory
    stack: str
    secrets: dagger.Secret | None
    ca_bundle: dagger.File | None
    mirrors: dagger.Secret | None
    image_overrides: str
    registry: dagger.Service | None
    logins: dagger.Secret | None
    caches: Caches
    uses: list[str]
    git_dir: dagger.Directory | None = None

    async def open(
        self,
        extra: "Mapping[str, Login] | None" = None,
        variant: str | None = None,
        platform: str | None = None,
    ) -> "tuple[LoadedStack, Context]":
        """`extra` holds further logins, by registry."""
        from kiln.dagger_module import opening

        return await opening.open_stack(self, extra, variant, platform)

    async def context(self, extra: "Mapping[str, Login] | None" = None) -> "Context":
        from kiln.dagger_module import opening

        return await opening.context(self, extra)

    async def export(self) -> Path:
        from kiln.dagger_module import opening

        return await opening.export(self)

    async def settings(self) -> "Settings":
        from kiln.dagger_module import opening

        return await opening.settings_of(self)

    @staticmethod
    def file(path: Path) -> dagger.File:
        return dag.current_module().workdir_file(str(path.relative_to(SCRATCH)))

    @staticmethod
    def directory(path: Path) -> dagger.Directory:
        return dag.current_module().workdir(str(path.relative_to(SCRATCH)))


@contextmanager
def reporting() -> Iterator[None]:
    """Let the user see kiln's own error, in terms that hold outside the module's container."""
    try:
        yield
    except Exception as raised:
        error = first_leaf(raised)
        if not isinstance(error, KilnError):
            raise
        from kiln.execute.refused import WHERE

        text = re.sub(
            rf"The full log is {re.escape(str(LOGS))}/(\S+)\.log", _where_to_look, str(error)
        )
        text = re.sub(rf"{WHERE} \S+", "To look at it, end the same call with: refused", text)
        text = re.sub(rf"({re.escape(str(SCRATCH))}/|(?<![\w/]))source/", "", text)
        text = re.sub(_LOCK, _how_to_lock, text)
        for advice, instead in _ADVICE.items():
            text = re.sub(advice, instead, text)
        # The SDK would log a traceback, which says nothing to the user.
        logging.getLogger("dagger.mod").disabled = True
        raise dagger.DaggerError(text) from None


def _how_to_lock(match: re.Match[str]) -> str:
    return f"`{COMMANDS.lock('--update', 'STEP') if match[1] else COMMANDS.lock()}`"


def _where_to_look(match: re.Match[str]) -> str:
    if match[1] in ("toolchain", "system", "check"):
        return "The full log is in the trace above."
    return f"For the full log, end the same call with: log --step {match[1]}"
