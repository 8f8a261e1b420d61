"""Registry logins, from where `docker login` puts them, or from AWS.

BuildKit and Dagger read only Docker's configuration. To give them the ECR logins that kiln gets
from boto3, `builder_env` makes a copy of it in which this module is the credential helper. The
helper is asked whenever a login is needed, so no password is written to a disk.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import replacing, sha256_json, write_private
from kiln.host.state import cache_dir
from kiln.oci.ecr import ecr_login, private_registries
from kiln.oci.reference import DOCKER_HUB, REFRESH_TOKEN, Login, server_of

_TIMED_OUT = 124
_HELPER = "kiln"


def host_login(registry: str) -> Login | None:
    return ecr_login(registry, docker_login(registry))


def docker_login(registry: str) -> Login | None:
    config, server = _docker_config(), server_of(registry)
    with _reading():
        helpers = config.get("credHelpers", {})
        if helper := helpers.get(registry) or helpers.get(server) or config.get("credsStore"):
            answer = process.run([f"docker-credential-{helper}", "get"], stdin=server, timeout=60)
            if answer.ok:
                fields = json.loads(answer.output)
                return Login(fields["Username"], fields["Secret"])
            if answer.code == _TIMED_OUT:
                raise ServiceError(answer.complaint, "Unlock or fix that helper, then try again.")
        for name in (server, f"https://{registry}", f"http://{registry}"):
            entry = config.get("auths", {}).get(name, {})
            if entry.get("identitytoken"):
                return Login(REFRESH_TOKEN, entry["identitytoken"])
            if entry.get("auth"):
                return Login.decode(entry["auth"])
    return None


def builder_env(images: Iterable[str]) -> dict[str, str]:
    """The variables for a builder that may pull these images. Only an image on ECR needs any."""
    registries = private_registries(" ".join(images))
    if not registries or registries <= (config := _docker_config()).get("credHelpers", {}).keys():
        return {}
    # A credential store serves every registry. Without one, the passwords are in the file.
    stored = config.pop("auths", {})
    servers = [*registries, *(() if config.get("credsStore") else stored)]
    helpers = {server_of(_registry_of(server)): _HELPER for server in servers}
    config["credHelpers"] = helpers | config.get("credHelpers", {})
    own = _docker_folder().absolute()
    # Builders, contexts and plugins stay where they are.
    rest = sorted(path.name for path in own.glob("*") if path.name != "config.json")
    command = shlex.join(["env", f"DOCKER_CONFIG={own}", sys.executable, "-P", "-m", __name__])
    folder = cache_dir() / "docker-config" / sha256_json([config, rest, command])[:16]
    write_private(folder / "config.json", json.dumps(config).encode())
    with replacing(folder / "bin" / f"docker-credential-{_HELPER}") as script:
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
    for name in rest:
        with suppress(FileExistsError):
            (folder / name).symlink_to(own / name)
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(folder / "bin")])
    return {"DOCKER_CONFIG": str(folder), "PATH": path}


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _docker_config() -> dict[str, Any]:
    with _reading(), suppress(FileNotFoundError):
        return dict(json.loads((_docker_folder() / "config.json").read_bytes()))
    return {}


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(
            f"{_docker_folder() / 'config.json'} cannot be read: {error}",
            "Fix it, or run `docker login` again.",
        ) from error


def _registry_of(server: str) -> str:
    host = server.rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host == f"index.{DOCKER_HUB}" else host


def _answer() -> int:
    """Answers as a Docker credential helper, whose errors go to standard output too."""
    server = sys.stdin.read().strip()
    try:
        login = host_login(_registry_of(server)) if sys.argv[1:] == ["get"] else None
    except KilnError as error:
        print(error)
        return 1
    if login is None:
        print("credentials not found in native keychain")
        return 1
    print(json.dumps({"ServerURL": server, "Username": login.username, "Secret": login.password}))
    return 0


if __name__ == "__main__":
    sys.exit(_answer())
