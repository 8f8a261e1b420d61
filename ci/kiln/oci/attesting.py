"""An SBOM through syft, and signatures through cosign."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from anyio import to_thread

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import write_private
from kiln.oci.logins import REFRESH_TOKEN, Login, server_of
from kiln.oci.reference import Reference

# With a key alone: nothing is sent to Sigstore's public services, and the signature gets a tag.
_OFFLINE = ("--use-signing-config=false", "--tlog-upload=false", "--new-bundle-format=false")


@dataclass(frozen=True)
class Cosign:
    key: str
    # Without a password in its environment, cosign would ask for one.
    password: str = field(repr=False)
    program: str = "cosign"

    def require_key(self) -> None:
        command = [self.program, "public-key", f"--key={self.key}"]
        read = process.run(command, env={"COSIGN_PASSWORD": self.password})
        if not read.ok:
            raise InputError(
                f"--sign: cosign cannot use the key: {read.complaint}",
                "Name its file, env://VARIABLE or a KMS address, and set COSIGN_PASSWORD.",
            )

    async def sign(self, image: Reference, login: Login | None, *options: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_private(Path(folder, "config.json"), _docker_config(image.registry, login))
            command = [self.program, "sign", "--yes", f"--key={self.key}", *_OFFLINE, *options]
            env = {"DOCKER_CONFIG": folder, "COSIGN_PASSWORD": self.password}
            done = await _run([*command, f"{image.name}@{image.digest}"], env)
        if not done.ok:
            raise ServiceError(
                f"cosign could not sign {image}: {done.complaint}",
                "Signing needs cosign 3, and a login that may push there.",
            )


async def sbom(layout: Path, image: Reference, program: str = "syft") -> bytes:
    command = [program, "scan", f"oci-dir:{layout}", "--quiet", "--output=spdx-json"]
    command += [f"--source-name={image.name}", f"--source-version={image.digest}"]
    done = await _run(command, {"SYFT_CHECK_FOR_APP_UPDATE": "false"})
    if not done.ok:
        raise KilnError(f"syft could not read {image}: {done.complaint}", "Upgrade syft.")
    return done.output.encode()


async def _run(command: list[str], env: dict[str, str]) -> process.Result:
    return await to_thread.run_sync(partial(process.run, command, env=env), abandon_on_cancel=True)


def _docker_config(registry: str, login: Login | None) -> bytes:
    """The login that kiln found, which may come from AWS and not from Docker."""
    entry = {}
    if login:
        entry = {"auth": login.header.removeprefix("Basic ")}
        if login.username == REFRESH_TOKEN:
            entry = {"identitytoken": login.password}
    return json.dumps({"auths": {server_of(registry): entry} if entry else {}}).encode()
