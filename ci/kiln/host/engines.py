"""Finds the container engines that answer on this machine."""

import os
import re
import shutil
from dataclasses import dataclass

import docker
import docker.errors
import requests

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.host.programs import unpacked
from kiln.host.state import HostState
from kiln.masking import hide_login

OLDEST_DOCKER = (25, 0)
OLDEST_BUILDX = (0, 19)
DAGGER_VERSION = "0.21.8"
_REMOTE_SECONDS = 30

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


def _at_least(version: str, oldest: tuple[int, int]) -> bool:
    match = re.search(r"(\d+)\.(\d+)", version)
    return match is not None and (int(match[1]), int(match[2])) >= oldest


def docker_env() -> dict[str, str]:
    """What points a Docker client to the private engine, unless the user chose another."""
    private = HostState.load().docker_host
    return {"DOCKER_HOST": private} if private and not os.environ.get("DOCKER_HOST") else {}


def connect_docker() -> docker.DockerClient:
    env = {**os.environ, **docker_env()}
    if not env.get("DOCKER_HOST"):
        # The SDK knows nothing of contexts, which Docker Desktop and rootless Docker use.
        context = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
        if (found := process.run(context, timeout=20)).ok:
            env["DOCKER_HOST"] = found.output.strip()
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


def find_docker() -> docker.DockerClient | None:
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


def build_network(client: docker.DockerClient | None) -> str:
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
