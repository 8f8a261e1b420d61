"""The part of the OCI distribution API that kiln uses."""

import json
import ssl
import uuid
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

import anyio
import httpx
from anyio import to_thread

from kiln.errors import InputError, KilnError
from kiln.files import sha256_file
from kiln.oci import manifests
from kiln.oci.connection import Body, Connection, Logins
from kiln.oci.image import MANIFEST, Image, Layer, digest_of, parse_manifest
from kiln.oci.manifests import Manifest
from kiln.oci.reference import DOCKER_HUB, Reference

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
        self.logins = cache(logins)
        self._tunnel = tunnel
        # One for the loopback, which no proxy serves, and one for the rest.
        self._clients: dict[bool, httpx.AsyncClient] = {}
        self._connections: dict[str, Connection] = {}
        self._connecting = anyio.Lock()
        self._transfers = anyio.Semaphore(_BLOBS_AT_ONCE)

    async def __aenter__(self) -> "Registries":
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connections.clear()
        while self._clients:
            await self._clients.popitem()[1].aclose()

    async def resolve(self, reference: Reference) -> str | None:
        """The digest that a reference points to, or None if the registry does not have it."""
        manifest = await self._manifest(reference)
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
        """Anyone's manifest or index, or None if the registry does not have it."""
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
        """A single image comes as an index of one, which names its platform."""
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
        """The repository must already hold all that the manifest refers to."""
        await (await self.connection(reference)).request(
            "PUT",
            f"manifests/{reference.tag or manifest.digest}",
            headers={"Content-Type": manifest.media_type},
            body=manifest.content,
        )

    async def _manifest(self, reference: Reference) -> httpx.Response | None:
        response = await (await self.connection(reference)).request(
            "GET",
            f"manifests/{reference.digest or reference.tag or 'latest'}",
            headers={"Accept": ", ".join(manifests.TYPES)},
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
        assert layer.origin is not None
        partial, connection = work / uuid.uuid4().hex, await self.connection(layer.origin)
        answer = await connection.request(
            "GET", f"blobs/{layer.digest}", save_as=partial, or_missing=True
        )
        found = await to_thread.run_sync(sha256_file, partial) if answer.is_success else None
        if f"sha256:{found}" != layer.digest:
            raise DamagedImageError(layer.origin, f"{layer.digest} is not what was stored")
        return partial.replace(path)

    async def connection(self, reference: Reference) -> Connection:
        async with self._connecting:
            if reference.name not in self._connections:
                self._connections[reference.name] = await self._connect(reference)
            return self._connections[reference.name]

    async def _connect(self, reference: Reference) -> Connection:
        host, local = reference.registry, reference.on_loopback
        if local:
            origin = f"http://{await self._tunnel(reference) if self._tunnel else host}"
        else:
            origin = f"https://registry-1.{host}" if host == DOCKER_HUB else f"https://{host}"
        return Connection(self.client(local=local), origin, reference, self.logins(host))

    def client(self, *, local: bool) -> httpx.AsyncClient:
        if local not in self._clients:
            self._clients[local] = httpx.AsyncClient(
                verify=self._tls(),
                trust_env=not local,
                follow_redirects=True,
                timeout=httpx.Timeout(600, connect=10),
            )
        return self._clients[local]
