"""Gives the core what it needs from this machine: a builder, a fetcher and folders."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln.builders.protocol import Builder
from kiln.errors import ServiceError
from kiln.machine.logins import docker_login
from kiln.machine.state import cache_dir
from kiln.settings import Settings
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import HostGit

_KEPT_DAYS = 14


def host_fetcher(settings: Settings) -> Fetcher:
    return Fetcher(settings, HostGit(), docker_login, cache_dir() / "downloads")


def choose_builder(name: str | None, settings: Settings, logs: Path) -> tuple[Builder, str]:
    """The builder, and a few words on why it was taken."""
    # The Dagger SDK and the Docker SDK take long to import, and planning needs neither.
    from kiln.machine import engines

    version = None if name else engines.find_dagger()
    if name == "dagger" or version:
        from kiln.builders.dagger import DaggerBuilder
        from kiln.machine.dagger_session import HostSession

        builder = DaggerBuilder(HostSession(logs / "dagger-session.log"), settings)
        return builder, f"Dagger, as its engine {version} answers" if version else "Dagger"

    from kiln.builders.bake import BakeBuilder

    client = engines.connect_docker()
    if (buildx := engines.find_buildx()) is None:
        raise ServiceError("Docker Buildx is missing or too old", engines.NO_BUILDX)
    bake = BakeBuilder(buildx.command, buildx.env, client, engines.build_network(client), settings)
    return bake, "Bake" if name else "Bake, as no Dagger engine answers"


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
