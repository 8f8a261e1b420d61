"""Registry credentials, from where `docker login` puts them, or from AWS."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.execute.delivery import Extras
from kiln.oci import attachments
from kiln.oci.ecr import ecr_login
from kiln.oci.reference import REFRESH_TOKEN, Login, Reference
from kiln.oci.reference import server_of as server_of

# MERGED: (logins)

_TIMED_OUT = 124


def host_login(registry: str) -> Login | None:
    return ecr_login(registry, docker_login(registry))


def docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def docker_config() -> dict[str, Any]:
    with _reading(), suppress(FileNotFoundError):
        return dict(json.loads((docker_folder() / "config.json").read_bytes()))
    return {}


def docker_login(registry: str) -> Login | None:
    config, server = docker_config(), server_of(registry)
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


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise InputError(
            f"{docker_folder() / 'config.json'} cannot be read: {error}",
            "Fix it, or run `docker login` again.",
        ) from error


# MERGED: (attesting) Attaches an SBOM and a signature with this machine's syft, cosign and
# MERGED: logins.


def attachment_extras(*, toolchain: bool, sbom: bool, key: str | None) -> Extras:
    """A missing program or a wrong key is refused here, before the build."""
    if sbom:
        _require("syft", "--sbom")
    return Extras(
        toolchain, attachments.sbom if sbom else None, Signer.of(key).sign if key else None
    )


@dataclass(frozen=True)
class Signer:
    key: str

    @classmethod
    def of(cls, key: str) -> "Signer":
        _require("cosign", "--sign")
        _cosign(key).require_key()
        return cls(key)

    async def sign(self, image: Reference) -> None:
        await _cosign(self.key).sign(image, host_login(image.registry))


def _cosign(key: str) -> attachments.Cosign:
    return attachments.Cosign(key, os.environ.get("COSIGN_PASSWORD", ""))


def _require(program: str, option: str) -> None:
    if not shutil.which(program):
        raise InputError(f"{option} needs {program}, which is not installed", "Put it on PATH.")
