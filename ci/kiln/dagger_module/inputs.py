"""Gives the core what it needs inside a module, where there is no host: only arguments."""

import logging
import re
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar, cast
from urllib.parse import urlsplit

import anyio
import dagger
from dagger import dag, function, object_type, telemetry

from kiln.build.context import Context
from kiln.build.refused import WHERE
from kiln.builders.dagger import DaggerBuilder
from kiln.dagger_module.aws import AwsLogin
from kiln.dagger_module.caches import Caches
from kiln.dagger_module.checkouts import link_up
from kiln.errors import InputError, KilnError, ServiceError, first_leaf
from kiln.oci.ecr import ecr_login
from kiln.oci.logins import Login
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.report.progress import Progress
from kiln.settings import Settings
from kiln.sources import waiting
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import UNREACHABLE, over_https
from kiln.sources.kinds import GitSource
from kiln.stack.load import load
from kiln.stack.loaded import LoadedStack
from kiln.store.images import ImageStore

# A function starts in an empty folder, and only files below it can be handed to the engine.
_SCRATCH = Path.cwd()
_LOGS = _SCRATCH / "logs"
SOURCE = _SCRATCH / "source"


F = TypeVar("F")


def uncached(method: F) -> F:
    """A Dagger function that always runs, as a ref, a mirror or a registry may have changed."""
    # The SDK takes `cache`, but its type hints leave it out.
    return cast(F, function(cache="never")(method))  # type: ignore[call-overload]


def say_always(text: str) -> None:
    """A call that ends at the build hides what a function prints, but shows its spans."""
    telemetry.get_tracer().start_span(text).end()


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
        extra: Mapping[str, Login] | None = None,
        variant: str | None = None,
        platform: str | None = None,
    ) -> tuple[LoadedStack, Context]:
        """`extra` holds further logins, by registry."""
        loaded = load(self.stack, await self.export(), self.uses, variant, platform)
        return loaded, await self.context(extra)

    async def context(self, extra: Mapping[str, Login] | None = None) -> Context:
        settings, caches = await self.settings(), self.caches
        stores = await caches.open_stores(_SCRATCH / "store")
        for folder in (_SCRATCH / "work", _LOGS):
            folder.mkdir()
        logins = {**await _logins(self.logins), **(extra or {})}

        @cache
        def login(registry: str) -> Login | None:
            return ecr_login(registry, logins.get(registry))

        session = ModuleSession(self.registry, caches, settings.sccache.get("SCCACHE_ENDPOINT", ""))
        registries = Registries(settings.tls, login, session.tunnel)
        return Context(
            builder=DaggerBuilder(session, settings, login, renew=self._aws().renew),
            stores=stores,
            images=ImageStore.open(registries, caches.image_store, caches.read_image_stores),
            fetcher=Fetcher(settings, EngineGit(), login, _SCRATCH / "downloads"),
            progress=Progress(),
            work=_SCRATCH / "work",
            logs=_LOGS,
        )

    async def export(self) -> Path:
        await self.source.export(str(SOURCE))
        git_dir = Path(await self.git_dir.export(str(_SCRATCH / "git"))) if self.git_dir else None
        for warning in link_up(SOURCE, git_dir):
            say_always(f"warning: {warning}")
        return SOURCE

    async def settings(self) -> Settings:
        await self._aws().start()
        image_overrides = _pairs(self.image_overrides.split(), "--image-overrides", r"\S+")
        settings = Settings(
            env=await _variables(self.mirrors, "--mirrors"),
            ca_bundle=await self.ca_bundle.contents() if self.ca_bundle else "",
            secrets=await _variables(self.secrets, "--secrets"),
            image_overrides={
                _image(name): _image(other) for name, other in image_overrides.items()
            },
        )
        return self.caches.with_sccache(settings)

    def _aws(self) -> AwsLogin:
        return AwsLogin(lambda: _variables(self.caches.aws, "--aws"))

    @staticmethod
    def file(path: Path) -> dagger.File:
        return dag.current_module().workdir_file(str(path.relative_to(_SCRATCH)))

    @staticmethod
    def directory(path: Path) -> dagger.Directory:
        return dag.current_module().workdir(str(path.relative_to(_SCRATCH)))


@dataclass(frozen=True)
class ModuleSession:
    registry: dagger.Service | None
    caches: Caches
    sccache_endpoint: str

    @property
    def client(self) -> dagger.Client:
        return dag

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        yield

    def directory(self, path: Path) -> dagger.Directory:
        return ModuleInputs.directory(path)

    def file(self, path: Path) -> dagger.File:
        return ModuleInputs.file(path)

    def loopback(self, host: str, port: int) -> dagger.Service:
        if port == urlsplit(self.sccache_endpoint).port:
            return self.caches.service_for(self.sccache_endpoint)
        if self.registry is None:
            raise InputError(
                f"{host}:{port} is on your loopback, which a module cannot see",
                f"Put --registry tcp://{host}:{port} before the function's name.",
            )
        return self.registry

    async def tunnel(self, reference: Reference) -> str:
        service = await self.loopback(reference.host, reference.port or 80).start()
        return await service.endpoint()


@dataclass(frozen=True)
class EngineGit:
    """A module's container has no git, but the engine has."""

    # Whether an ssh address is tried over https.
    anonymous: bool = False

    async def resolve(self, url: str, ref: str) -> str:
        with _git_errors(url, waiting.SILENCE_SECONDS):
            repository = dag.git(url)
            return await (repository.head() if ref == "HEAD" else repository.ref(ref)).commit()

    async def checkout(self, source: GitSource, target: Path) -> None:
        url = over_https(source.url) if self.anonymous else source.url
        # A module sees nothing of a transfer, so only the first answer has a short limit.
        with _git_errors(url, waiting.SILENCE_SECONDS):
            commit = dag.git(url).commit(source.pin)
            await commit.commit()
        with _git_errors(url, waiting.TOTAL_SECONDS):
            await commit.tree(discard_git_dir=True).export(str(target))
        # The engine fetches every submodule. git leaves an empty folder for one that it skips.
        if source.submodules is not None and (listing := target / ".gitmodules").is_file():
            for path in re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", listing.read_text("utf-8")):
                folder = (target / path).resolve()
                kept = any(folder.is_relative_to(target / name) for name in source.submodules)
                if not kept and folder.is_dir() and target in folder.parents:
                    shutil.rmtree(folder)
                    folder.mkdir()


@contextmanager
def _git_errors(url: str, seconds: float) -> Iterator[None]:
    what = f"the git server of {url}"
    try:
        with waiting.waiting_for(what), anyio.fail_after(seconds):
            yield
    except TimeoutError:
        raise waiting.NoAnswerError(what, seconds) from None
    except dagger.QueryError as error:
        if UNREACHABLE.search(str(error)):
            raise ServiceError(
                f"git failed for {url}: {error}",
                "Check that the engine can reach it. Its loopback is not your machine's.",
            ) from error
        raise InputError(
            f"git failed for {url}: {error}",
            "Check the URL and the ref. A module cannot see a repository on your disk, nor "
            "complete a commit's id.",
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
        text = re.sub(rf"{WHERE} \S+", "To look at it, end the same call with: refused", text)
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
        raise InputError.of_value("--image-overrides", error) from None


async def _logins(secret: dagger.Secret | None) -> dict[str, Login]:
    pairs = await _variables(secret, "--logins", r"[\w.:\[\]-]+")
    return {registry: Login(*text.partition(":")[::2]) for registry, text in pairs.items()}


async def _variables(
    secret: dagger.Secret | None, option: str, name: str = r"[A-Za-z_]\w*"
) -> dict[str, str]:
    lines = (await secret.plaintext()).lstrip("\ufeff").splitlines() if secret else []
    entries = [line for line in lines if line.strip() and not line.startswith("#")]
    return _pairs(entries, option, name)


def _pairs(entries: list[str], option: str, name: str) -> dict[str, str]:
    for number, entry in enumerate(entries, 1):
        if not re.match(f"{name}=", entry):
            raise InputError(f"{option}: entry {number} is not NAME=value", "Correct it.")
    return dict(entry.split("=", 1) for entry in entries)
