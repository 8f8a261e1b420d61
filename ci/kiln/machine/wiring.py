"""Gives the core what it needs from this machine: a builder, a fetcher and folders."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.builders.protocol import Builder, Capacity, Task
from kiln.errors import ServiceError
from kiln.images.oci import Image
from kiln.images.registry import Registries
from kiln.machine.logins import host_login
from kiln.machine.mirrors import host_settings
from kiln.machine.state import cache_dir
from kiln.plan.steps import BuildStep, ImageRecipe
from kiln.settings import Settings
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


def bake_builder(settings: Settings) -> "BakeBuilder":
    from kiln.builders.bake import BakeBuilder
    from kiln.machine import engines

    client = engines.connect_docker()
    if (buildx := engines.find_buildx()) is None:
        raise ServiceError("Docker Buildx is missing or too old", engines.NO_BUILDX)
    return BakeBuilder(buildx.command, buildx.env, client, engines.build_network(client), settings)


@dataclass
class LazyBuilder:
    """Finds its engine once a step must run, as each SDK takes long to import."""

    name: str
    settings: Settings
    logs: Path

    @cached_property
    def real(self) -> Builder:
        if self.name != "dagger":
            return bake_builder(self.settings)
        from kiln.builders.dagger import DaggerBuilder
        from kiln.machine.dagger_session import HostSession

        return DaggerBuilder(HostSession(self.logs / "dagger-session.log"), self.settings)

    def connect(self) -> AbstractAsyncContextManager[None]:
        return self.real.connect()

    async def prepare(self, image: ImageRecipe, task: Task) -> Capacity:
        return await self.real.prepare(image, task)

    async def export(self, image: ImageRecipe, task: Task) -> Image:
        return await self.real.export(image, task)

    async def run(self, step: BuildStep, task: Task) -> None:
        await self.real.run(step, task)


def choose_builder(name: str | None, settings: Settings, logs: Path) -> tuple[Builder, str]:
    """The builder, and a few words on why it was taken."""
    if name:
        return LazyBuilder(str(name), settings, logs), name.capitalize()
    from kiln.machine import engines

    if version := engines.find_dagger():
        return LazyBuilder("dagger", settings, logs), f"Dagger, as its engine {version} answers"
    return LazyBuilder("bake", settings, logs), "Bake, as no Dagger engine answers"


def new_log_folder(label: str) -> Path:
    """Logs outlive a build, and stay out of its output folder."""
    root = _pruned("logs")
    return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", dir=root))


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
