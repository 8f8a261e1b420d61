"""Gives the core what it needs from this machine: a builder, a fetcher and folders."""

import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.builders.protocol import Builder, Capacity, Task
from kiln.errors import InputError, ServiceError
from kiln.files import write_text
from kiln.images.oci import Image
from kiln.images.registry import Registries
from kiln.machine.logins import host_login
from kiln.machine.mirrors import host_settings
from kiln.machine.state import cache_dir
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.settings import Settings, hide_login
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import HostGit
from kiln.store.location import S3Location

if TYPE_CHECKING:
    from kiln.builders.bake import BakeBuilder

_KEPT_DAYS = 14


def host_registries() -> Registries:
    return Registries(host_settings().tls, host_login)


def host_fetcher(settings: Settings) -> Fetcher:
    return Fetcher(settings, HostGit(), host_login, cache_dir() / "downloads")


def build_settings(secrets: Mapping[str, str], jobs: int | None, sccache: str | None) -> Settings:
    settings = host_settings(secrets, jobs)
    if not sccache:
        return settings
    from kiln.store.aws import sccache_env

    return replace(settings, sccache=sccache_env(S3Location.parse(sccache)))


def bake_builder(settings: Settings, name: str = "") -> "BakeBuilder":
    """`name` is that of a Buildx builder, instead of the current one."""
    from kiln.builders.bake import BakeBuilder
    from kiln.machine import engines

    client = None if name else engines.connect_docker()
    if (buildx := engines.find_buildx()) is None:
        raise ServiceError("Docker Buildx is missing or too old", engines.NO_BUILDX)
    if name:
        engines.require_builder(buildx, name)
    env = buildx.env | ({"BUILDX_BUILDER": name} if name else {})
    return BakeBuilder(buildx.command, env, client, engines.build_network(client), settings)


@dataclass
class LazyBuilder:
    """Finds its engine once a step must run, as each SDK takes long to import."""

    name: str
    settings: Settings
    logs: Path
    # A Buildx builder's name, or a Dagger engine's address.
    where: str = ""
    layer_cache: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def real(self) -> Builder:
        if self.name != "dagger":
            return replace(bake_builder(self.settings, self.where), layer_cache=self.layer_cache)
        from kiln.builders.dagger import DaggerBuilder
        from kiln.machine.dagger_session import HostSession
        from kiln.machine.engines import use_dagger_at

        if self.where:
            use_dagger_at(self.where)
        return DaggerBuilder(HostSession(self.logs / "dagger-session.log"), self.settings)

    def connect(self) -> AbstractAsyncContextManager[None]:
        return self.real.connect()

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        return await self.real.prepare(image, task)

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        return await self.real.export(image, task)

    async def run(self, step: BuildStep, task: Task) -> None:
        await self.real.run(step, task)


def choose_builder(
    name: str | None, settings: Settings, logs: Path, layer_cache: Mapping[str, str] | None = None
) -> tuple[Builder, str]:
    """The builder, and a few words on why it was taken."""
    kind, where = parse_builder(name) if name else ("", "")
    reason = f"{kind.capitalize()} on {hide_login(where)}" if where else kind.capitalize()
    if not name:
        from kiln.machine import engines

        kind, reason = "bake", "Bake, as no Dagger engine answers"
        if version := engines.find_dagger():
            kind, reason = "dagger", f"Dagger, as its engine {version} answers"
    if layer_cache and kind == "dagger":
        reason += ", which has no use for --layer-cache"
    return LazyBuilder(kind, settings, logs, where, layer_cache or {}), reason


def parse_builder(text: str) -> tuple[str, str]:
    if not re.fullmatch(r"bake(:\w[\w.-]*)?|dagger(:[a-z][a-z+-]*://\S+)?", text):
        raise InputError(
            f"--builder {hide_login(text)} is not bake, bake:NAME, dagger or dagger:ADDRESS",
            "NAME is a Buildx builder, and ADDRESS an engine's, as in dagger:tcp://HOST:PORT.",
        )
    kind, _, where = text.partition(":")
    return kind, where


def new_log_folder(label: str) -> Path:
    """Logs outlive a build, and stay out of its output folder."""
    root = _pruned("logs")
    return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", dir=root))


def own_folder(*names: str, inside: Path = Path()) -> Path:
    """A folder of kiln's in a project. It is no source, and git ignores it."""
    write_text(inside / ".kiln" / ".gitignore", "*\n")
    return Path(inside, ".kiln", *names)


@contextmanager
def work_folder() -> Iterator[Path]:
    """Beside the default store, so that outputs are linked into it and not copied."""
    with tempfile.TemporaryDirectory(dir=_pruned("work"), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _pruned(name: str) -> Path:
    """A folder of the cache, less old logs and the work of builds that were killed long ago."""
    root = cache_dir() / name
    root.mkdir(parents=True, exist_ok=True)
    for old in root.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_DAYS * 86400:
                shutil.rmtree(old, ignore_errors=True)
    return root
