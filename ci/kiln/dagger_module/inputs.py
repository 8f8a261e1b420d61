"""The arguments that a call has gathered, and how its errors reach the caller."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import dagger
from dagger import dag, function, object_type

from kiln.dagger_module.caches import Caches
from kiln.dagger_module.commands import COMMANDS, SCRATCH, SOURCE
from kiln.errors import KilnError, first_leaf, using_hints

if TYPE_CHECKING:
    from kiln.execute.context import Context
    from kiln.oci.reference import Login
    from kiln.settings import Settings
    from kiln.stack.loaded import LoadedStack

LOGS = SCRATCH / "logs"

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
    """Show the caller kiln's own error, with hints that hold outside the module's container."""
    try:
        with using_hints(COMMANDS):
            yield
    except Exception as raised:
        error = first_leaf(raised)
        if not isinstance(error, KilnError):
            raise
        # The SDK would log a traceback, which says nothing to the user.
        logging.getLogger("dagger.mod").disabled = True
        # Programs such as git quote the paths of the uploaded copy.
        raise dagger.DaggerError(str(error).replace(f"{SOURCE}/", "")) from None
