"""`kiln doctor` and `kiln host`: find what this machine lacks for a build, start it, and stop it.

That may be a private Docker engine, a registry on the loopback, and a base image.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import docker.errors
import httpx

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError, choices
from kiln.files import write_private, write_text
from kiln.host import bootstrap, engines
from kiln.host.mirrors import host_settings
from kiln.host.state import Daemon, HostState, cache_dir, host_dir, search_path, unpacked
from kiln.oci.reference import Reference
from kiln.sources.index import Index
from kiln.stack.fields import PLATFORMS

Say = Callable[[str], None]

_REGISTRY_IMAGE = "registry:2"
_FIRST_PORT = 5000
# A unix socket's path holds 107 bytes, and containerd adds about 40 to the folder's.
_LONGEST_HOST_DIR = 60
# Free bytes for the stack `debian`, and for torch from source with its dependents.
_ENOUGH_DISK, _ENOUGH_FOR_TORCH = 20 * 10**9, 50 * 10**9


@dataclass(frozen=True)
class Finding:
    """One line of `kiln doctor`."""

    name: str
    ok: bool
    detail: str
    next_step: str = ""


def up(say: Say, platforms: Sequence[str] = ()) -> None:
    if unknown := set(platforms) - PLATFORMS.keys():
        raise InputError(f"{min(unknown)} is no platform", choices(min(unknown), PLATFORMS))
    with _locked_state() as state:
        if os.environ.get("DOCKER_HOST", "") not in ("", f"unix://{host_dir() / 'docker.sock'}"):
            # An engine that the user named is never replaced by another.
            engines.connect_docker()
        elif engines.find_docker() is None and state.docker_host is None:
            _start_engine(state, say)
        if engines.find_buildx() is None:
            if not bootstrap.debian_release():
                raise KilnError("Docker Buildx is missing or too old", engines.NO_BUILDX)
            bootstrap.unpack_packages(["docker-buildx"], say)
        if not registry_answers(state):
            _start_registry(state, say)
        bootstrap.ensure_base_image(state, say)
        for platform in platforms:
            bootstrap.add_emulator(PLATFORMS[platform], state, say)
            bootstrap.ensure_platform(platform, state, say)


def down(say: Say) -> None:
    with _locked_state() as state:
        _stop_all(state, say)
        bootstrap.remove_emulators(state, say)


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
    if registry_answers(state):
        env["KILN_REGISTRY"] = state.registry_address
    return env


def examine() -> list[Finding]:
    return [*_builders(), _base_image(), _index(), *_basics()]


def can_build(findings: list[Finding]) -> bool:
    ok = {finding.name for finding in findings if finding.ok}
    return ({"docker", "buildx"} <= ok or "dagger" in ok) and {"base image", "package index"} <= ok


@contextmanager
def _locked_state() -> Iterator[HostState]:
    host_dir().mkdir(parents=True, exist_ok=True)
    with (host_dir() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield HostState.load()


def _start_engine(state: HostState, say: Say) -> None:
    if os.geteuid() != 0 or not bootstrap.debian_release():
        raise KilnError(
            "no Docker engine answers, and kiln starts its own only as root on Debian 12 or 13",
            "Install Docker 25 or newer with Buildx (https://docs.docker.com/engine/install/), "
            "and check that `docker info` works for your user.",
        )
    home = host_dir()
    if len(bytes(home)) > _LONGEST_HOST_DIR:
        raise KilnError(
            f"{home} is too long a path for the engine's sockets",
            f"Set KILN_HOST_DIR to a folder of at most {_LONGEST_HOST_DIR} characters.",
        )
    programs = bootstrap.unpack_packages(["dockerd", "containerd", "runc", "docker"], say)
    say(f"Starting a private Docker engine on {home / 'docker.sock'}")
    # What an engine that was killed left behind would keep the new one from starting.
    shutil.rmtree(home / "run", ignore_errors=True)
    (home / "run").mkdir(exist_ok=True)
    config = {
        "hosts": [f"unix://{home / 'docker.sock'}"],
        "data-root": str(home / "docker"),
        "exec-root": str(home / "run"),
        "pidfile": str(home / "run" / "docker.pid"),
        "containerd-namespace": "kiln",
        "features": {"containerd-snapshotter": True},
        "builder": {
            "gc": {"enabled": True, "policy": [{"keepStorage": _cache_size(home), "all": True}]}
        },
        # With these, the machine's network and firewall stay as they are.
        "bridge": "none",
        "iptables": False,
        "ip6tables": False,
        "ip-forward": False,
        "ip-masq": False,
        "userland-proxy": False,
    }
    write_text(home / "daemon.json", json.dumps(config, indent=2))
    log = home / "docker.log"
    command: process.Command = [programs["dockerd"], "--config-file", home / "daemon.json"]
    state.engine = Daemon.of(process.start_daemon(command, env={"PATH": search_path()}, log=log))
    state.save()
    _wait("the Docker engine", lambda: engines.find_docker() is not None, state.engine, log)


def _cache_size(home: Path) -> str:
    """Half of the disk, as BuildKit's default would drop a step's sccache after two idle days."""
    return f"{max(40, shutil.disk_usage(home).total // 2 >> 30)}GB"


def registry_answers(state: HostState) -> bool:
    if not (state.registry_container or (state.registry and state.registry.running)):
        return False
    try:
        return httpx.get(f"http://{state.registry_address}/v2/", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _start_registry(state: HostState, say: Say) -> None:
    _stop_registry(state)
    state.registry_port = _free_port(state.registry_port or _FIRST_PORT)
    log = host_dir() / "registry.log"
    program = shutil.which("docker-registry")
    if not program and bootstrap.debian_release():
        program = str(bootstrap.unpack_packages(["docker-registry"], say)["docker-registry"])
    say(f"Starting a registry on {state.registry_address}")
    if program:
        config = {
            "version": "0.1",
            "log": {"level": "warn", "accesslog": {"disabled": True}},
            "http": {"addr": state.registry_address},
            "storage": {
                "filesystem": {"rootdirectory": str(host_dir() / "registry")},
                "delete": {"enabled": True},
            },
        }
        write_text(host_dir() / "registry.json", json.dumps(config, indent=2))
        command = [program, "serve", str(host_dir() / "registry.json")]
        state.registry = Daemon.of(process.start_daemon(command, env={}, log=log))
    else:
        state.registry_container = _run_registry_container(state.registry_port)
    state.save()
    _wait("the registry", lambda: registry_answers(state), state.registry, log)


def _stop_all(state: HostState, say: Say) -> None:
    """Stop what kiln started, and nothing else. Images and caches stay on disk."""
    if _stop_registry(state):
        say("Stopped the registry")
    if _stop(state.engine):
        say("Stopped the private Docker engine")
    if state.engine:
        _release_mounts()
    state.engine = None
    state.save()


def _release_mounts() -> None:
    """Undo what dockerd leaves mounted: a network namespace and, after a kill, its own folder."""
    home = host_dir().resolve()
    for mount in Path("/proc/self/mountinfo").read_text().splitlines():
        root, target = mount.split()[3:5]
        # A disk that the user mounted there has / as its root.
        onto_itself = Path(target) == home / "docker" and root != "/" and target.endswith(root)
        if onto_itself or Path(target).parent == home / "run" / "netns":
            process.run(["umount", target])


def _run_registry_container(port: int) -> str | None:
    try:
        return (
            engines.connect_docker()
            .containers.run(
                _REGISTRY_IMAGE,
                detach=True,
                ports={"5000/tcp": ("127.0.0.1", port)},
                volumes=["kiln-registry:/var/lib/registry"],
                environment={"REGISTRY_STORAGE_DELETE_ENABLED": "true"},
            )
            .id
        )
    except docker.errors.APIError as error:
        raise ServiceError(
            f"the image {_REGISTRY_IMAGE} could not be started: {error.explanation}",
            "Install your system's docker-registry package, and run this again.",
        ) from error


def _stop_registry(state: HostState) -> bool:
    stopped = _stop(state.registry)
    if state.registry_container and (client := engines.find_docker()):
        with suppress(docker.errors.NotFound):
            client.containers.get(state.registry_container).remove(force=True)
            stopped = True
    state.registry = state.registry_container = None
    return stopped


def _stop(daemon: Daemon | None) -> bool:
    if daemon is None or not daemon.running:
        return False
    os.kill(daemon.pid, signal.SIGTERM)
    deadline = time.monotonic() + 60
    while daemon.running:
        if time.monotonic() > deadline:
            os.killpg(daemon.pid, signal.SIGKILL)
            break
        time.sleep(0.1)
    return True


def _free_port(preferred: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _wait(what: str, ready: Callable[[], bool], daemon: Daemon | None, log: Path) -> None:
    deadline = time.monotonic() + 120
    while not ready():
        if time.monotonic() > deadline or (daemon and not daemon.running):
            raise ServiceError(f"{what} did not start", f"See why in {log}")
        time.sleep(0.2)


def _builders() -> Iterator[Finding]:
    try:
        version = engines.connect_docker().version()["Version"]
        yield Finding("docker", True, version + (", private" if engines.docker_env() else ""))
    except KilnError as error:
        yield Finding("docker", False, error.cause, error.next_step)
    if buildx := engines.find_buildx():
        yield Finding("buildx", True, buildx.version)
    else:
        yield Finding("buildx", False, "not found, or too old", engines.NO_BUILDX)
    if version := engines.find_dagger():
        tested = version.startswith(f"v{engines.DAGGER_VERSION}")
        note = "" if tested else f" (kiln is tested with v{engines.DAGGER_VERSION})"
        yield Finding("dagger", True, version + note)
    elif engines.dagger_cli():
        next_step = "See why with `dagger core version`."
        yield Finding("dagger", False, "installed, but its engine does not answer", next_step)
    else:
        yield Finding("dagger", False, "not installed; builds use Bake", engines.NO_DAGGER)


def _base_image() -> Finding:
    name = str(bootstrap.BASE_IMAGE)
    override = HostState.load().image_overrides().get(name)
    if anyio.run(bootstrap.exists, Reference.parse(override or name)):
        return Finding("base image", True, f"bootstrapped, at {override}" if override else name)
    return Finding(
        "base image",
        False,
        f"{override or name} cannot be pulled",
        "Run `kiln host up`, which serves one from the Debian mirror on a loopback registry.",
    )


def _index() -> Finding:
    try:
        Index(host_settings()).files("build==1.2.2", "wheel")
    except KilnError as error:
        return Finding("package index", False, error.cause, error.next_step)
    return Finding("package index", True, "answers")


def _basics() -> Iterator[Finding]:
    if git := shutil.which("git"):
        yield Finding("git", True, git)
    else:
        yield Finding("git", False, "not installed", "Install git if your stack has git sources.")
    cache_dir().mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache_dir()).free
    next_step = "" if free >= _ENOUGH_DISK else "Free 20 GB, or move XDG_CACHE_HOME."
    detail = f"{free / 1e9:.0f} GB free in {cache_dir()}"
    if _ENOUGH_DISK <= free < _ENOUGH_FOR_TORCH:
        detail += ", enough for a small stack. Torch from source needs 50 GB or more"
    yield Finding("disk", not next_step, detail, next_step)
