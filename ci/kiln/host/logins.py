"""Registry credentials, from where `docker login` puts them, or from AWS."""

import json
import os
from pathlib import Path

from kiln import process
from kiln.errors import InputError
from kiln.oci.connection import REFRESH_TOKEN, Login
from kiln.oci.ecr import ecr_login
from kiln.oci.reference import DOCKER_HUB


def host_login(registry: str) -> Login | None:
    return docker_login(registry) or ecr_login(registry)


def server_of(registry: str) -> str:
    """What Docker's configuration knows a registry by."""
    return f"https://index.{DOCKER_HUB}/v1/" if registry == DOCKER_HUB else registry


def docker_login(registry: str) -> Login | None:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    server = server_of(registry)
    try:
        config = json.loads(path.read_bytes())
        if helper := config.get("credHelpers", {}).get(registry) or config.get("credsStore"):
            answer = process.run([f"docker-credential-{helper}", "get"], stdin=server, timeout=60)
            if answer.ok:
                fields = json.loads(answer.output)
                return Login(fields["Username"], fields["Secret"])
        for name in (server, f"https://{registry}", f"http://{registry}"):
            entry = config.get("auths", {}).get(name, {})
            if entry.get("identitytoken"):
                return Login(REFRESH_TOKEN, entry["identitytoken"])
            if entry.get("auth"):
                return Login.decode(entry["auth"])
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"{path} cannot be read: {error}", "Fix it, or run `docker login` again."
        ) from error
    return None
