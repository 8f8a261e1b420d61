"""Gives BuildKit and Dagger the ECR logins that kiln gets from boto3.

They read only Docker's configuration. So they get a copy of it in which this module is the
credential helper. It is asked whenever a login is needed, and no password is written to a disk.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from kiln.errors import KilnError
from kiln.files import replacing, sha256_json, write_private
from kiln.host.logins import docker_config, docker_folder, host_login, server_of
from kiln.host.state import cache_dir
from kiln.oci.ecr import private_registries
from kiln.oci.reference import DOCKER_HUB

if TYPE_CHECKING:
    pass


_HELPER = "kiln"


def builder_env(images: Iterable[str]) -> dict[str, str]:
    """The variables for a builder that may pull these. None are needed unless one is on ECR."""
    registries = private_registries(" ".join(images))
    if not registries or registries <= (config := docker_config()).get("credHelpers", {}).keys():
        return {}
    # A store answers for every registry. Without one, the passwords are in the file itself.
    stored = config.pop("auths", {})
    servers = [*registries, *(() if config.get("credsStore") else stored)]
    helpers = {server_of(_registry_of(server)): _HELPER for server in servers}
    config["credHelpers"] = helpers | config.get("credHelpers", {})
    own = docker_folder().absolute()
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


def _registry_of(server: str) -> str:
    host = server.rpartition("://")[2].partition("/")[0]
    return DOCKER_HUB if host == f"index.{DOCKER_HUB}" else host


def _answer() -> int:
    """Docker's protocol for credential helpers, in which errors too go to standard output."""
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
