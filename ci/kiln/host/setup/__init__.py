"""`kiln host up` and `down`: adds what this machine lacks for a build, and stops it again."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kiln.errors import InputError, KilnError, choices
from kiln.files import write_private, write_text
from kiln.host import engines
from kiln.host.folders import host_dir
from kiln.host.mirrors import host_settings
from kiln.host.programs import search_path, unpacked
from kiln.host.setup import bootstrap, debian, emulation, services
from kiln.host.setup.services import Say
from kiln.host.state import HostState
from kiln.stack.fields import PLATFORMS


@contextmanager
def _locked_state() -> Iterator[HostState]:
    host_dir().mkdir(parents=True, exist_ok=True)
    with (host_dir() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield HostState.load()


def up(say: Say, platforms: Sequence[str] = ()) -> None:
    if unknown := set(platforms) - PLATFORMS.keys():
        raise InputError(f"{min(unknown)} is no platform", choices(min(unknown), PLATFORMS))
    with _locked_state() as state:
        if os.environ.get("DOCKER_HOST", "") not in ("", f"unix://{host_dir() / 'docker.sock'}"):
            # An engine that the user named is never replaced by another.
            engines.connect_docker()
        elif engines.find_docker() is None and state.docker_host is None:
            services.start_engine(state, say)
        if engines.find_buildx() is None:
            if not debian.release():
                raise KilnError("Docker Buildx is missing or too old", engines.NO_BUILDX)
            debian.unpack(["docker-buildx"], say)
        if not services.registry_answers(state):
            services.start_registry(state, say)
        bootstrap.ensure_base_image(state, say)
        for platform in platforms:
            emulation.ensure(PLATFORMS[platform], state, say)
            bootstrap.ensure_platform(platform, state, say)


def down(say: Say) -> None:
    with _locked_state() as state:
        services.stop_all(state, say)
        emulation.remove(state, say)


def dagger_defaults() -> dict[str, str]:
    """This machine's settings, as the defaults that `dagger call` reads from a .env file."""
    settings, defaults = host_settings(), {}
    for name, content in settings.mounts().items():
        write_private(host_dir() / name, content.encode())
    if settings.ca_bundle:
        defaults["KILN_CABUNDLE"] = str(host_dir() / "kiln-ca")
    if settings.env:
        defaults["KILN_MIRRORS"] = f"file://{host_dir() / 'kiln-settings'}"
    if settings.image_overrides:
        pairs = map("=".join, settings.image_overrides.items())
        defaults["KILN_IMAGEOVERRIDES"] = " ".join(pairs)
    if (state := HostState.load()).registry_port:
        defaults["KILN_REGISTRY"] = f"tcp://{state.registry_address}"
    return defaults


def shell_env() -> dict[str, str]:
    """The variables that let `docker` and `docker buildx` use what `up` set up."""
    state = HostState.load()
    env = {"DOCKER_HOST": state.docker_host} if state.docker_host else {}
    if unpacked("docker"):
        env["PATH"] = search_path()
    if buildx := unpacked("docker-buildx"):
        config = host_dir() / "client" / "config.json"
        if not config.exists():
            write_text(config, json.dumps({"cliPluginsExtraDirs": [str(buildx.parent)]}))
        env["DOCKER_CONFIG"] = str(config.parent)
    if services.registry_answers(state):
        env["KILN_REGISTRY"] = state.registry_address
    return env
