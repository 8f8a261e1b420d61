"""Attaches an SBOM and a signature with this machine's syft, cosign and logins."""

import os
import shutil
from dataclasses import dataclass

from kiln.build.push import Extras
from kiln.errors import InputError
from kiln.host.logins import host_login
from kiln.oci import attesting
from kiln.oci.reference import Reference


def extras(*, toolchain: bool, sbom: bool, key: str | None) -> Extras:
    """A missing program or a wrong key is refused here, before the build."""
    if sbom:
        _require("syft", "--sbom")
    return Extras(toolchain, attesting.sbom if sbom else None, Signer.of(key).sign if key else None)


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


def _cosign(key: str) -> attesting.Cosign:
    return attesting.Cosign(key, os.environ.get("COSIGN_PASSWORD", ""))


def _require(program: str, option: str) -> None:
    if not shutil.which(program):
        raise InputError(f"{option} needs {program}, which is not installed", "Put it on PATH.")
