"""Attaches an SBOM and a signature inside a module, with the programs that a call hands over."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import dagger

from kiln.dagger_module.commands import SCRATCH
from kiln.dagger_module.opening import builder_of
from kiln.dagger_module.session import ModuleSession
from kiln.dagger_module.signing import Signing
from kiln.execute.context import Context
from kiln.oci import attachments
from kiln.oci.reference import Reference


async def sbom(syft: dagger.File) -> Callable[[Path, Reference], Awaitable[bytes]]:
    return partial(attachments.sbom, program=await _program(syft, "syft"))


async def signer(signing: Signing, context: Context) -> Callable[[Reference], Awaitable[None]]:
    # The engine keeps the files that a function leaves, but not its environment.
    os.environ["KILN_COSIGN_KEY"] = await signing.key.plaintext()
    password = await signing.password.plaintext() if signing.password else ""
    program = await _program(signing.cosign, "cosign")
    cosign = attachments.Cosign("env://KILN_COSIGN_KEY", password, program)
    cosign.require_key()
    session = builder_of(context).session
    assert isinstance(session, ModuleSession)

    async def sign(image: Reference) -> None:
        login, options = context.registries.logins(image.registry), []
        if image.on_loopback:
            options = ["--allow-http-registry", f"--sign-container-identity={image.name}"]
            image = replace(image, registry=await session.tunnel(image))
        await cosign.sign(image, login, *options)

    return sign


async def _program(file: dagger.File, name: str) -> str:
    await file.export(str(path := SCRATCH / "bin" / name))
    path.chmod(0o755)
    return str(path)
