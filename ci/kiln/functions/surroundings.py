"""Gives the core what it needs inside a module, where there is no host: only arguments."""

import logging
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import dagger
from dagger import dag, function, object_type

from kiln.build.context import Context
from kiln.builders.dagger import DaggerBuilder
from kiln.errors import InputError, KilnError, first_leaf
from kiln.images.reference import Reference
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.stack.load import LoadedStack, load
from kiln.store.directory import DirectoryStore
from kiln.store.layered import Stores

# A function starts in an empty folder, and only files below it can be handed to the engine.
_SCRATCH = Path.cwd()
_LOGS = _SCRATCH / "logs"


F = TypeVar("F")


def uncached(method: F) -> F:
    """A Dagger function that always runs, as a ref, a mirror or a registry may have changed."""
    # The SDK takes `cache`, but its type hints leave it out.
    return cast(F, function(cache="never")(method))  # type: ignore[call-overload]


@object_type
@dataclass(kw_only=True)
class Surroundings:
    """The sources and settings of a build"""

    source: dagger.Directory
    stack: str
    secrets: dagger.Secret | None
    ca_bundle: dagger.File | None
    mirrors: dagger.Secret | None
    stand_ins: str
    registry: dagger.Service | None

    async def open(self) -> tuple[LoadedStack, Context]:
        await self.source.export(str(_SCRATCH / "source"))
        loaded = load(self.stack, _SCRATCH / "source")
        stand_ins = _pairs(self.stand_ins.split(), "--stand-ins", r"\S+")
        settings = Settings(
            env=await _variables(self.mirrors, "--mirrors"),
            ca_bundle=await self.ca_bundle.contents() if self.ca_bundle else "",
            secrets=await _variables(self.secrets, "--secrets"),
            stand_ins={_image(name): _image(other) for name, other in stand_ins.items()},
        )
        for folder in (_SCRATCH / "work", _LOGS):
            folder.mkdir()
        return loaded, Context(
            builder=DaggerBuilder(ModuleSession(self.registry), settings),
            # It lasts for one call. Between calls, it is Dagger's own cache that saves the work.
            stores=Stores(DirectoryStore(_SCRATCH / "store")),
            fetcher=Fetcher(settings, EngineGit(), lambda _: None, _SCRATCH / "downloads"),
            progress=Progress(),
            work=_SCRATCH / "work",
            logs=_LOGS,
        )

    @staticmethod
    def file(path: Path) -> dagger.File:
        return dag.current_module().workdir_file(str(path.relative_to(_SCRATCH)))

    @staticmethod
    def directory(path: Path) -> dagger.Directory:
        return dag.current_module().workdir(str(path.relative_to(_SCRATCH)))


@dataclass(frozen=True)
class ModuleSession:
    registry: dagger.Service | None

    @property
    def client(self) -> dagger.Client:
        return dag

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        yield

    def directory(self, path: Path) -> dagger.Directory:
        return Surroundings.directory(path)

    def file(self, path: Path) -> dagger.File:
        return Surroundings.file(path)

    def loopback(self, host: str, port: int) -> dagger.Service:
        if self.registry is None:
            raise InputError(
                f"{host}:{port} is on your loopback, which a module cannot see",
                f"Put --registry tcp://{host}:{port} before the function's name.",
            )
        return self.registry


class EngineGit:
    """A module's container has no git, but the engine has."""

    async def resolve(self, url: str, ref: str) -> str:
        with _git_errors(url):
            repository = dag.git(url)
            return await (repository.head() if ref == "HEAD" else repository.ref(ref)).commit()

    async def checkout(self, url: str, commit: str, target: Path) -> None:
        with _git_errors(url):
            await dag.git(url).commit(commit).tree(discard_git_dir=True).export(str(target))


@contextmanager
def _git_errors(url: str) -> Iterator[None]:
    try:
        yield
    except dagger.QueryError as error:
        raise InputError(
            f"git failed for {url}: {error}",
            "Check the URL and the ref. A module cannot see a repository on your disk.",
        ) from error


@contextmanager
def reporting() -> Iterator[None]:
    """Let the user see kiln's own error, in terms that hold outside the module's container."""
    try:
        yield
    except Exception as raised:
        error = first_leaf(raised)
        if not isinstance(error, KilnError):
            raise
        text = re.sub(
            rf"The full log is {re.escape(str(_LOGS))}/(\S+)\.log", _where_to_look, str(error)
        )
        text = re.sub(rf"({re.escape(str(_SCRATCH))}/|(?<![\w/]))source/", "", text)
        # The SDK would log a traceback, which says nothing to the user.
        logging.getLogger("dagger.mod").disabled = True
        raise dagger.DaggerError(text) from None


def _where_to_look(match: re.Match[str]) -> str:
    if match[1] in ("toolchain", "system", "check"):
        return "The full log is in the trace above."
    return f"For the full log, end the same call with: log --step {match[1]}"


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except ValueError as error:
        raise InputError.of_value("--stand-ins", error) from None


async def _variables(secret: dagger.Secret | None, option: str) -> dict[str, str]:
    lines = (await secret.plaintext()).lstrip("\ufeff").splitlines() if secret else []
    entries = [line for line in lines if line.strip() and not line.startswith("#")]
    return _pairs(entries, option, r"[A-Za-z_]\w*")


def _pairs(entries: list[str], option: str, name: str) -> dict[str, str]:
    for number, entry in enumerate(entries, 1):
        if not re.match(f"{name}=", entry):
            raise InputError(f"{option}: entry {number} is not NAME=value", "Correct it.")
    return dict(entry.split("=", 1) for entry in entries)
