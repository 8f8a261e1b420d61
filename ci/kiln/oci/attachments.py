"""An image's attachments: its receipt, toolchain, SBOM (from syft) and signatures (from cosign).

Each lies under the tag sha256-HEX.KIND, and never changes the image's digest. The tags are
cosign's. Unlike the referrers API, they work on every registry.
"""

import json
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from anyio import to_thread

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import canonical_json, write_private
from kiln.oci.image import CONFIG, MANIFEST, Manifest, digest_of
from kiln.oci.reference import REFRESH_TOKEN, Login, Reference, server_of
from kiln.oci.registry import DamagedImageError, ImageCopy, Registries
from kiln.oci.session import ImmutableTagError
from kiln.tasks import each

KINDS = ("receipt", "toolchain", "sbom", "sig", "att")
_MEDIA_TYPES = {"receipt": "application/vnd.kiln.receipt.v1+json", "sbom": "text/spdx+json"}
# This annotation makes each manifest unique, because deleting a manifest removes all its tags.
_SUBJECT = "kiln.subject"
_LARGEST = 64 << 20
# Sign with the key alone: nothing goes to Sigstore's public services, and the signature gets a tag.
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


def place_of(repository: Reference, digest: str, kind: str) -> Reference:
    return repository.tagged(f"{digest.replace(':', '-')}.{kind}")


async def attach_file(
    registries: Registries,
    image: Reference,
    kind: str,
    content: bytes,
    annotations: Mapping[str, str],
) -> None:
    async def upload(blob: bytes, media_type: str) -> dict[str, object]:
        async def body() -> bytes:
            return blob

        await (await registries.connection(image)).add_blob(digest_of(blob), None, body)
        return {"mediaType": media_type, "digest": digest_of(blob), "size": len(blob)}

    assert image.digest is not None
    # The file is wrapped as an image, because a registry may accept nothing else.
    rootfs = {"type": "layers", "diff_ids": [digest_of(content)]}
    config = canonical_json({"architecture": "", "os": "", "rootfs": rootfs})
    document = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": await upload(config, CONFIG),
        "layers": [await upload(content, _MEDIA_TYPES[kind])],
        "annotations": {**annotations, _SUBJECT: image.digest},
    }
    manifest = Manifest.parse(canonical_json(document), MANIFEST)
    await _put(registries, place_of(image, image.digest, kind), manifest)


async def attach_image(
    registries: Registries, image: Reference, kind: str, other: Reference
) -> None:
    """Copy `other` into the image's repository, where an index keeps it from being collected."""
    assert image.digest is not None
    children, copying = (await registries.fetch_as_index(other)).children, ImageCopy(registries)
    await copying.load(other, children)
    await copying.unload(Reference(image.registry, image.repository))
    index = Manifest.index(children, {_SUBJECT: image.digest})
    await _put(registries, place_of(image, image.digest, kind), index)


async def read_file(registries: Registries, image: Reference, kind: str) -> bytes | None:
    assert image.digest is not None
    place = place_of(image, image.digest, kind)
    if (manifest := await registries.fetch(place)) is None:
        return None
    if len(manifest.blobs) != 2 or manifest.blobs[1].size > _LARGEST:
        raise DamagedImageError(place, "it is not one small file")
    blob, content = manifest.blobs[1], bytearray()
    async with aclosing((await registries.connection(place)).read_blob(blob.digest)) as chunks:
        async for chunk in chunks:
            content += chunk
            if len(content) > blob.size:
                break
    if digest_of(bytes(content)) != blob.digest:
        raise DamagedImageError(place, f"{blob.digest} is not what was stored")
    return bytes(content)


async def copy_all(
    registries: Registries, source: Reference, target: Reference, digests: Iterable[str]
) -> None:
    """Copies these images' attachments. One that `target` already has is left as it is."""

    async def copy(pair: tuple[str, str]) -> None:
        if not await registries.resolve(place_of(source, *pair)):
            return
        if await registries.resolve(place_of(target, *pair)):
            return
        if (manifest := await registries.fetch(place_of(source, *pair))) is None:
            return
        copying = ImageCopy(registries)
        await copying.load(source, [manifest.described({})])
        await copying.unload(Reference(target.registry, target.repository))
        await _put(registries, place_of(target, *pair), manifest)

    if source.name != target.name:
        await each(copy, [(digest, kind) for digest in digests for kind in KINDS])


async def sbom(layout: Path, image: Reference, program: str = "syft") -> bytes:
    command = [program, "scan", f"oci-dir:{layout}", "--quiet", "--output=spdx-json"]
    # This adds the wheels' own SBOMs, which list the libraries that were copied into them.
    command += ["--select-catalogers=+sbom-cataloger"]
    command += [f"--source-name={image.name}", f"--source-version={image.digest}"]
    done = await _run(command, {"SYFT_CHECK_FOR_APP_UPDATE": "false"})
    if not done.ok:
        raise KilnError(f"syft could not read {image}: {done.complaint}", "Upgrade syft.")
    return done.output.encode()


async def _put(registries: Registries, place: Reference, manifest: Manifest) -> None:
    # Where tags are immutable, the first attachment stays. It describes the same image.
    with suppress(ImmutableTagError):
        await registries.put(place, manifest)


async def _run(command: list[str], env: dict[str, str]) -> process.Result:
    return await to_thread.run_sync(partial(process.run, command, env=env), abandon_on_cancel=True)


def _docker_config(registry: str, login: Login | None) -> bytes:
    """A Docker configuration with kiln's login, which may come from AWS and not from Docker."""
    entry = {}
    if login:
        entry = {"auth": login.header.removeprefix("Basic ")}
        if login.username == REFRESH_TOKEN:
            entry = {"identitytoken": login.password}
    return json.dumps({"auths": {server_of(registry): entry} if entry else {}}).encode()
