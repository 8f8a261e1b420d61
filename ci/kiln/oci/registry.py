"""The registry client: the part of the OCI distribution API that kiln uses, and image copies.

httpx takes long to import, so it is imported with the first connection.
"""

from __future__ import annotations

import hashlib
import json
import re
import ssl
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread

from kiln.errors import InputError, KilnError
from kiln.oci.image import (
    MANIFEST,
    MANIFEST_TYPES,
    Descriptor,
    Image,
    Layer,
    Manifest,
    digest_of,
    parse_manifest,
)
from kiln.oci.reference import DOCKER_HUB, Account, Logins, Reference
from kiln.oci.session import (
    Body,
    DeniedError,
    ImmutableTagError,
    RefusedError,
    Stream,
    limit_send_queue,
    timeout,
)
from kiln.tasks import each

if TYPE_CHECKING:
    import httpx

    from kiln.oci.blobs import Connection

_BLOBS_AT_ONCE = 8

# The address at which this process reaches a registry that is on the user's loopback.
Tunnel = Callable[[Reference], Awaitable[str]]


class DamagedImageError(KilnError):
    def __init__(self, where: object, problem: str) -> None:
        super().__init__(
            f"{where} is damaged: {problem}", "Delete it from the registry, and build again."
        )


class Registries:
    """A client for any number of registries. Leaving its `async with` closes the connections."""

    def __init__(
        self,
        tls: Callable[[], ssl.SSLContext],
        logins: Logins = lambda _: None,
        tunnel: Tunnel | None = None,
    ) -> None:
        self._tls = tls
        self.logins = logins
        self._accounts: dict[str, Account] = {}
        # By repository and digest, the manifests that Docker Hub has counted a pull for.
        self._pulled: dict[tuple[str, str], httpx.Response] = {}
        self._tunnel = tunnel
        # One client for the loopback, which needs no proxy, and one for all other hosts.
        self._clients: dict[bool, httpx.AsyncClient] = {}
        self._connections: dict[str, Connection] = {}
        self._connecting = anyio.Lock()
        self._transfers = anyio.Semaphore(_BLOBS_AT_ONCE)

    async def __aenter__(self) -> Registries:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connections.clear()
        self._accounts.clear()
        while self._clients:
            await self._clients.popitem()[1].aclose()

    async def resolve(self, reference: Reference) -> str | None:
        """The digest that a reference points to, or None if the registry does not have it."""
        # Docker Hub counts a GET as a pull. But a HEAD may name no digest, and explains no refusal.
        with suppress(DeniedError, RefusedError):
            if (head := await self._ask("HEAD", reference)) is None:
                return None
            digest = reference.digest or head.headers.get("Docker-Content-Digest", "")
            if re.fullmatch("sha256:[0-9a-f]{64}", digest):
                return digest
        manifest = await self._ask("GET", reference)
        return None if manifest is None else digest_of(manifest.content)

    async def check_push(self, reference: Reference) -> None:
        """Prove that a push is allowed, by opening an upload. Registries expire unused ones."""
        await (await self.connection(reference)).request("POST", "blobs/uploads/")

    async def read(self, reference: Reference) -> Image | None:
        """An image that kiln pushed. Its layers stay where they are."""
        if (manifest := await self._manifest(reference)) is None:
            return None
        try:
            config, layers = parse_manifest(manifest.content)
            connection = await self.connection(reference)
            answer = await connection.request("GET", f"blobs/{config}", or_missing=True)
            image = Image(json.loads(answer.content), layers)
            if image.manifest_bytes != manifest.content:
                raise ValueError("kiln did not write it, or its config has changed")
        except ValueError as error:
            raise DamagedImageError(reference, str(error)) from error
        return image.held_by(reference)

    async def download(self, image: Image, work: Path, *, omit: Collection[str] = ()) -> Image:
        """The same image, with every layer on this machine but those named in `omit`."""
        files: dict[str, Path] = {}

        async def get(layer: Layer) -> None:
            async with self._transfers:
                files[layer.digest] = await self._file(layer, work)

        async with anyio.create_task_group() as tasks:
            for layer in image.distinct_layers:
                if layer.digest not in omit:
                    tasks.start_soon(get, layer)
        layers = (replace(each, path=files.get(each.digest, each.path)) for each in image.layers)
        return replace(image, layers=tuple(layers))

    async def push(self, reference: Reference, image: Image, work: Path) -> Reference:
        """Add the blobs that are missing, and only then the manifest that moves the tag."""
        async with anyio.create_task_group() as tasks:
            for layer in image.distinct_layers:
                tasks.start_soon(self._add, reference, layer, work)
            tasks.start_soon(self._add, reference, image.config_bytes, work)
        await self.put(reference, Manifest.parse(image.manifest_bytes, MANIFEST))
        return reference.at(image.digest)

    async def fetch(self, reference: Reference) -> Manifest | None:
        """Any tool's manifest or index, or None if the registry does not have it."""
        if (answer := await self._manifest(reference)) is None:
            return None
        try:
            manifest = Manifest.parse(answer.content, answer.headers.get("Content-Type", ""))
        except ValueError:
            raise DamagedImageError(reference, "its manifest cannot be read") from None
        if reference.digest not in (None, manifest.digest):
            raise DamagedImageError(reference, "its manifest has another digest")
        return manifest

    async def fetch_as_index(self, reference: Reference) -> Manifest:
        """An image's index. A single image is wrapped in an index that names its platform."""
        if (manifest := await self.fetch(reference)) is None:
            raise InputError(f"there is no image {reference}", "Push it, or correct the name.")
        if not manifest.blobs:
            return manifest
        connection = await self.connection(reference)
        answer = await connection.request("GET", f"blobs/{manifest.blobs[0].digest}")
        try:
            return Manifest.index([manifest.described(answer.json())], {})
        except (ValueError, TypeError):
            raise DamagedImageError(reference, "its config cannot be read") from None

    async def put(self, reference: Reference, manifest: Manifest) -> None:
        """Writes a manifest. The repository must already hold everything that it refers to."""
        try:
            await (await self.connection(reference)).request(
                "PUT",
                f"manifests/{reference.tag or manifest.digest}",
                headers={"Content-Type": manifest.media_type},
                body=manifest.content,
            )
        except (DeniedError, RefusedError) as error:
            # Where tags are immutable, even the manifest that a tag already has may be refused.
            place = replace(reference, digest=None if reference.tag else manifest.digest)
            if (held := await self.resolve(place)) == manifest.digest:
                return
            if held and "immutab" in error.cause.lower():
                raise ImmutableTagError(place, held) from None
            raise

    async def _manifest(self, reference: Reference) -> httpx.Response | None:
        if reference.registry != DOCKER_HUB:
            return await self._ask("GET", reference)
        if (digest := await self.resolve(reference)) is None:
            return None
        if (key := (reference.name, digest)) not in self._pulled:
            if (answer := await self._ask("GET", reference.at(digest))) is None:
                return None
            self._pulled[key] = answer
        return self._pulled[key]

    async def _ask(self, method: str, reference: Reference) -> httpx.Response | None:
        response = await (await self.connection(reference)).request(
            method,
            f"manifests/{reference.digest or reference.tag or 'latest'}",
            headers={"Accept": ", ".join(MANIFEST_TYPES)},
            or_missing=True,
        )
        return None if response.status_code == 404 else response

    async def _add(self, reference: Reference, blob: Layer | bytes, work: Path) -> None:
        digest = digest_of(blob) if isinstance(blob, bytes) else blob.digest
        origin = None if isinstance(blob, bytes) else blob.origin

        async def body() -> Body:
            return blob if isinstance(blob, bytes) else await self._file(blob, work)

        async with self._transfers:
            await (await self.connection(reference)).add_blob(digest, origin, body)

    async def _file(self, layer: Layer, work: Path) -> Path:
        path = layer.path or work / f"layer--{layer.digest.removeprefix('sha256:')}"
        if layer.path or path.exists():
            return path
        if layer.fetch:
            return await to_thread.run_sync(layer.fetch, abandon_on_cancel=True)
        assert layer.origin is not None
        partial, connection = work / uuid.uuid4().hex, await self.connection(layer.origin)
        hashed = hashlib.sha256()
        with partial.open("wb") as file:

            def keep(piece: bytes) -> None:
                hashed.update(piece)
                file.write(piece)

            try:
                async with aclosing(connection.read_blob(layer.digest)) as pieces:
                    async for piece in pieces:
                        await to_thread.run_sync(keep, piece)
            except RefusedError as error:
                if error.response.status_code != 404:
                    raise
        if f"sha256:{hashed.hexdigest()}" != layer.digest:
            raise DamagedImageError(layer.origin, f"{layer.digest} is not what was stored")
        return partial.replace(path)

    def account(self, registry: str) -> Account:
        return self._accounts.setdefault(registry, Account(registry, self.logins))

    async def connection(self, reference: Reference) -> Connection:
        async with self._connecting:
            if reference.name not in self._connections:
                self._connections[reference.name] = await self._connect(reference)
            return self._connections[reference.name]

    async def _connect(self, reference: Reference) -> Connection:
        from kiln.oci.blobs import Connection

        host, local = reference.registry, reference.on_loopback
        if local:
            origin = f"http://{await self._tunnel(reference) if self._tunnel else host}"
        else:
            origin = f"https://registry-1.{host}" if host == DOCKER_HUB else f"https://{host}"
        return Connection(self.client(local=local), origin, reference, self.account(host))

    def client(self, *, local: bool) -> httpx.AsyncClient:
        import httpx

        if local not in self._clients:
            self._clients[local] = httpx.AsyncClient(
                verify=self._tls(),
                trust_env=not local,
                follow_redirects=True,
                timeout=timeout(),
                event_hooks={"request": [limit_send_queue]},
            )
        return self._clients[local]


@dataclass
class ImageCopy:
    """Copies manifests and their blobs between repositories. No layer is stored on this machine."""

    registries: Registries
    # By digest. A manifest comes after its children.
    manifests: dict[str, Manifest] = field(default_factory=dict)
    blobs: dict[str, tuple[Descriptor, Reference]] = field(default_factory=dict)

    async def load(self, source: Reference, children: Iterable[Descriptor]) -> None:
        """Read these manifests, and make sure that `source` has their blobs."""
        connection = await self.registries.connection(source)
        for child in children:
            if child.digest in self.manifests:
                continue
            if (manifest := await self.registries.fetch(source.at(child.digest))) is None:
                raise DamagedImageError(source, f"{child.digest} is missing")
            await self.load(source, manifest.children)
            new = {blob.digest: blob for blob in manifest.blobs if blob.digest not in self.blobs}
            for digest, held in zip(new, await each(connection.has_blob, new), strict=True):
                if not held:
                    raise DamagedImageError(source, f"{digest} is missing")
                self.blobs[digest] = new[digest], source
            self.manifests[child.digest] = manifest

    async def unload(self, target: Reference) -> None:
        """Writes everything to `target`. A blob is mounted within a registry, and else streamed."""
        registries, connection = self.registries, await self.registries.connection(target)

        async def stream(blob: Descriptor, source: Reference) -> Stream:
            origin = await registries.connection(source)
            return Stream(blob.size, partial(origin.read_blob, blob.digest))

        async def add(digest: str) -> None:
            blob, source = self.blobs[digest]
            await connection.add_blob(digest, source, partial(stream, blob, source))

        await each(add, self.blobs)
        for digest, manifest in self.manifests.items():
            if await registries.resolve(target.at(digest)) is None:
                await registries.put(target.at(digest), manifest)
