"""Finds the container engines on this machine, and cleans up after a run that used one.

A run holds a lock in its work folder. If the run is killed, a watcher runs this module, which
removes the folder and what the run left in Docker. After a power cut, or if Docker did not
answer then, the next run does so.

Docker's SDK takes long to import, so only `connect_docker` imports it.
"""

import fcntl
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.files import write_text, writing_to
from kiln.host.state import HostState, cache_dir, pruned, unpacked
from kiln.masking import hide_login
from kiln.oci import daemon
from kiln.oci.daemon import MARKER, WORK_FOLDER

if TYPE_CHECKING:
    from docker import DockerClient

OLDEST_DOCKER = (25, 0)
OLDEST_BUILDX = (0, 19)
DAGGER_VERSION = "0.21.8"
_REMOTE_SECONDS = 30
_LOCK = ".lock"
# In a build's work folder and its log folder: the names of its stack and its variant.
_PROJECT = ".project"
# The wait for a killed run's programs to end, as they still write to its folder.
_SETTLING_SECONDS = 3

NO_DOCKER = (
    "Start Docker 25 or newer, or run `kiln host up`, which as root on Debian 12 or 13 starts a "
    "private engine."
)
NO_BUILDX = "Install Docker Buildx 0.19 or newer. On Debian 12 or 13, `kiln host up` unpacks one."
NO_DAGGER = (
    f"Install Dagger's official release v{DAGGER_VERSION} as https://docs.dagger.io/install "
    "describes. It starts its engine on your Docker."
)


@dataclass(frozen=True)
class Buildx:
    command: tuple[str, ...]
    env: dict[str, str]
    version: str


def docker_env() -> dict[str, str]:
    """The variables that select kiln's private Docker engine, unless the user chose one."""
    private = HostState.load().docker_host
    return {"DOCKER_HOST": private} if private and not os.environ.get("DOCKER_HOST") else {}


def docker_address() -> str:
    """The address of the user's Docker engine, or nothing for Docker's default."""
    if chosen := os.environ.get("DOCKER_HOST") or docker_env().get("DOCKER_HOST"):
        return chosen
    # The SDK knows nothing of contexts, which Docker Desktop and rootless Docker use.
    context = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    found = process.run(context, timeout=20)
    return found.output.strip() if found.ok else ""


def connect_docker() -> "DockerClient":
    import docker
    import docker.errors
    import requests

    env = {**os.environ, **({"DOCKER_HOST": found} if (found := docker_address()) else {})}
    try:
        client = docker.from_env(environment=env, timeout=10)
        version = client.version()["Version"]
    except (docker.errors.DockerException, requests.RequestException) as error:
        address = env.get("DOCKER_HOST", "the default socket")
        raise ServiceError(f"no Docker engine answers at {address}", NO_DOCKER) from error
    if not _at_least(version, OLDEST_DOCKER):
        raise ServiceError(f"Docker {version} is too old", NO_DOCKER)
    client.api.timeout = 3600
    return client


def find_docker() -> "DockerClient | None":
    try:
        return connect_docker()
    except ServiceError:
        return None


def find_buildx() -> Buildx | None:
    commands = [("docker", "buildx"), (str(unpacked("docker-buildx") or "docker-buildx"),)]
    for command in commands:
        found = process.run([*command, "version"], timeout=20)
        words = found.output.split()
        if found.ok and len(words) > 1 and _at_least(words[1], OLDEST_BUILDX):
            return Buildx(command, docker_env(), words[1])
    return None


def build_network(client: "DockerClient | None") -> str:
    """The network for Bake's containers: the host's, where the engine has no bridge."""
    if chosen := os.environ.get("KILN_NETWORK"):
        return chosen
    return "host" if client and not client.networks.list(names=["bridge"]) else "default"


def require_builder(buildx: Buildx, name: str) -> None:
    found = process.run(
        [*buildx.command, "inspect", f"--builder={name}"], env=buildx.env, timeout=90
    )
    if not found.ok and "no builder" in found.errors:
        raise InputError(
            f'Buildx has no builder "{name}"',
            "`docker buildx ls` lists them, and `create` adds one.",
        )
    if not found.ok:
        raise ServiceError(f'the builder "{name}" failed: {found.complaint}', "Check its nodes.")


def use_dagger_at(address: str) -> None:
    """Point this process to an engine. The SDK itself would wait ten minutes for a dead one."""
    os.environ["_EXPERIMENTAL_DAGGER_RUNNER_HOST"] = address
    if dagger_cli() and not find_dagger(_REMOTE_SECONDS):
        raise ServiceError(
            f"no Dagger engine answers at {hide_login(address)}",
            "Start it, or correct the address.",
        )


def dagger_cli() -> str | None:
    return shutil.which(os.environ.get("_EXPERIMENTAL_DAGGER_CLI_BIN") or "dagger")


def find_dagger(seconds: float = 180) -> str | None:
    """The version of the Dagger engine that answers, if one does."""
    if (cli := dagger_cli()) is None:
        return None
    # The first call on a machine pulls and starts the engine.
    found = process.run(
        [cli, "--silent", "core", "version"], env={"DAGGER_NO_NAG": "1"}, timeout=seconds
    )
    return found.output.strip() if found.ok else None


def import_dagger(*, check_types: bool) -> None:
    """Imports Dagger's SDK. Its type checks take a second, unless beartype sees this variable."""
    with process_variables({} if check_types else {"PYTHONOPTIMIZE": "1"}):
        import_module("dagger")


@contextmanager
def process_variables(env: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while. Dagger's SDK takes some settings in no other way."""
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def work_folder() -> Iterator[Path]:
    """A run's own folder. It is beside the default store, so that outputs can be hard-linked."""
    with writing_to(cache_dir()):
        _sweep(cache_dir() / "work")
        folder = pruned("work") / uuid.uuid4().hex[:16]
        cleaner = [sys.executable, "-P", "-m", __name__, str(folder.parent)]
        folder.mkdir(mode=0o700)
        with process.if_killed(cleaner), (folder / "unlocked").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / _LOCK)
            token = WORK_FOLDER.set(folder)
            try:
                yield folder
                (folder / MARKER).unlink(missing_ok=True)
            finally:
                WORK_FOLDER.reset(token)
                _remove(folder)


def note_project(project: str, variant: str, *folders: Path) -> None:
    """Mark a build's folders as its project's. This waits while `kiln disk` is freeing."""
    with _gate(fcntl.LOCK_SH):
        for folder in folders:
            write_text(folder / _PROJECT, f"{project} {variant}")


def project_of(folder: Path) -> tuple[str, str] | None:
    with suppress(OSError, ValueError):
        project, variant = (folder / _PROJECT).read_text(encoding="utf-8").split()
        return project, variant
    return None


def running_projects() -> set[str]:
    """The projects that this user's kiln is building."""
    running = set()
    for path in cache_dir().glob(f"work/*/{_LOCK}"):
        try:
            with path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            running |= {*(project_of(path.parent) or ())[:1]}
        except FileNotFoundError:
            continue
    return running


@contextmanager
def no_new_builds() -> Iterator[None]:
    """Makes new builds wait for the block's end, and removes what killed ones left."""
    _sweep(cache_dir() / "work")
    with _gate(fcntl.LOCK_EX):
        yield


@contextmanager
def _gate(kind: int) -> Iterator[None]:
    cache_dir().mkdir(parents=True, exist_ok=True)
    with (cache_dir() / "disk.lock").open("a+") as lock:
        fcntl.flock(lock, kind)
        yield


def _at_least(version: str, oldest: tuple[int, int]) -> bool:
    match = re.search(r"(\d+)\.(\d+)", version)
    return match is not None and (int(match[1]), int(match[2])) >= oldest


def _sweep(root: Path) -> None:
    for path in root.glob(f"*/{_LOCK}"):
        with suppress(OSError), path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path.parent)


def _remove(folder: Path) -> None:
    """Removes a work folder. Its lock goes last, so a later run finds whatever is left."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (_LOCK, MARKER):
                path.unlink()
        if (folder / MARKER).exists() and _remove_from_docker(folder.name):
            (folder / MARKER).unlink()
        if [path.name for path in folder.iterdir()] == [_LOCK]:
            shutil.rmtree(folder)


def _remove_from_docker(run: str) -> bool:
    if client := find_docker():
        daemon.remove_leftovers(client, run)
    return client is not None


if __name__ == "__main__":
    time.sleep(_SETTLING_SECONDS)
    _sweep(Path(sys.argv[1]))
