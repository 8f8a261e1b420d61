"""An SBOM through syft, and signatures through cosign."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyio import to_thread

from kiln import process
from kiln.build.push import Extras
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import write_private
from kiln.host.logins import host_login, server_of
from kiln.oci.logins import REFRESH_TOKEN
from kiln.oci.reference import Reference

# With a key alone: nothing is sent to Sigstore's public services, and the signature gets a tag.
_OFFLINE = ("--use-signing-config=false", "--tlog-upload=false", "--new-bundle-format=false")


def extras(*, toolchain: bool, sbom: bool, key: str | None) -> Extras:
    """A missing program or a wrong key is refused here, before the build."""
    if sbom:
        _require("syft", "--sbom")
    return Extras(toolchain, _sbom if sbom else None, Signer.of(key).sign if key else None)


@dataclass(frozen=True)
class Signer:
    key: str

    @classmethod
    def of(cls, key: str) -> "Signer":
        _require("cosign", "--sign")
        read = process.run(["cosign", "public-key", f"--key={key}"], env=_password())
        if not read.ok:
            raise InputError(
                f"--sign: cosign cannot use the key: {read.complaint}",
                "Name its file, env://VARIABLE or a KMS address, and set COSIGN_PASSWORD.",
            )
        return cls(key)

    async def sign(self, image: Reference) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_private(Path(folder, "config.json"), _docker_config(image.registry))
            command = ["cosign", "sign", "--yes", f"--key={self.key}", *_OFFLINE]
            env = {"DOCKER_CONFIG": folder, **_password()}
            done = await _run([*command, f"{image.name}@{image.digest}"], env)
        if not done.ok:
            raise ServiceError(
                f"cosign could not sign {image}: {done.complaint}",
                "Signing needs cosign 3, and a login that may push there.",
            )


async def _sbom(layout: Path, image: Reference) -> bytes:
    command = ["syft", "scan", f"oci-dir:{layout}", "--quiet", "--output=spdx-json"]
    command += [f"--source-name={image.name}", f"--source-version={image.digest}"]
    done = await _run(command, {"SYFT_CHECK_FOR_APP_UPDATE": "false"})
    if not done.ok:
        raise KilnError(f"syft could not read {image}: {done.complaint}", "Upgrade syft.")
    return done.output.encode()


async def _run(command: list[str], env: dict[str, str]) -> process.Result:
    return await to_thread.run_sync(partial(process.run, command, env=env), abandon_on_cancel=True)


def _require(program: str, option: str) -> None:
    if not shutil.which(program):
        raise InputError(f"{option} needs {program}, which is not installed", "Put it on PATH.")


def _password() -> dict[str, str]:
    """Without the variable, cosign would ask."""
    return {"COSIGN_PASSWORD": os.environ.get("COSIGN_PASSWORD", "")}


def _docker_config(registry: str) -> bytes:
    """The login that kiln found, which may come from AWS and not from Docker."""
    entry = {}
    if login := host_login(registry):
        entry = {"auth": login.header.removeprefix("Basic ")}
        if login.username == REFRESH_TOKEN:
            entry = {"identitytoken": login.password}
    return json.dumps({"auths": {server_of(registry): entry} if entry else {}}).encode()
