"""The part of the OCI distribution API that kiln uses."""

import json
import ssl
import uuid
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path

import anyio
import httpx
from anyio import to_thread

from kiln.errors import KilnError
from kiln.files import sha256_file
from kiln.images import oci
from kiln.images.connection import Connection, Logins
from kiln.images.reference import DOCKER_HUB, Reference

_MANIFEST_TYPES = ", ".join(
    [
        oci.INDEX,
        oci.MANIFEST,
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    ]
)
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
        self._logins = logins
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
        return None if manifest is None else oci.digest_of(manifest)

    async def check_push(self, reference: Reference) -> None:
        """Prove that a push is allowed, by opening an upload. Registries expire unused ones."""
        await (await self._to(reference)).request("POST", "blobs/uploads/")

    async def read(self, reference: Reference) -> oci.Image | None:
        """An image that kiln pushed. Its layers stay where they are."""
        if (manifest := await self._manifest(reference)) is None:
            return None
        try:
            config, layers = oci.parse_manifest(manifest)
            connection = await self._to(reference)
            answer = await connection.request("GET", f"blobs/{config}", or_missing=True)
            image = oci.Image(json.loads(answer.content), layers)
            if image.manifest_bytes != manifest:
                raise ValueError("kiln did not write it, or its config has changed")
        except ValueError as error:
            raise DamagedImageError(reference, str(error)) from error
        return image.held_by(reference)

    async def download(
        self, image: oci.Image, work: Path, *, omit: Collection[str] = ()
    ) -> oci.Image:
        """The same image, with every layer on this machine but those named in `omit`."""
        files: dict[str, Path] = {}

        async def get(layer: oci.Layer) -> None:
            async with self._transfers:
                files[layer.digest] = await self._file(layer, work)

        async with anyio.create_task_group() as tasks:
            for layer in image.distinct_layers:
                if layer.digest not in omit:
                    tasks.start_soon(get, layer)
        layers = (replace(each, path=files.get(each.digest, each.path)) for each in image.layers)
        return replace(image, layers=tuple(layers))

    async def push(self, reference: Reference, image: oci.Image, work: Path) -> Reference:
        """Add the blobs that are missing, and only then the manifest that moves the tag."""
        async with anyio.create_task_group() as tasks:
            for layer in image.distinct_layers:
                tasks.start_soon(self._add, reference, layer, work)
            tasks.start_soon(self._add, reference, image.config_bytes, work)
        await (await self._to(reference)).request(
            "PUT",
            f"manifests/{reference.tag or image.digest}",
            headers={"Content-Type": oci.MANIFEST},
            body=image.manifest_bytes,
        )
        return reference.at(image.digest)

    async def _manifest(self, reference: Reference) -> bytes | None:
        response = await (await self._to(reference)).request(
            "GET",
            f"manifests/{reference.digest or reference.tag or 'latest'}",
            headers={"Accept": _MANIFEST_TYPES},
            or_missing=True,
        )
        return None if response.status_code == 404 else response.content

    async def _add(self, reference: Reference, blob: oci.Layer | bytes, work: Path) -> None:
        digest = oci.digest_of(blob) if isinstance(blob, bytes) else blob.digest
        origin = None if isinstance(blob, bytes) else blob.origin
        connection, start = await self._to(reference), httpx.URL("blobs/uploads/")
        if origin and origin.registry == reference.registry:
            start = start.copy_with(params={"mount": digest, "from": origin.repository})
        async with self._transfers:
            if (await connection.request("HEAD", f"blobs/{digest}", or_missing=True)).is_success:
                return
            started = await connection.request("POST", start)
            # A registry that does not mount the blob opens an upload instead.
            if started.status_code == 201:
                return
            await connection.request(
                "PUT",
                started.url.join(started.headers["Location"]).copy_add_param("digest", digest),
                headers={"Content-Type": "application/octet-stream"},
                body=blob if isinstance(blob, bytes) else await self._file(blob, work),
            )

    async def _file(self, layer: oci.Layer, work: Path) -> Path:
        path = layer.path or work / f"layer--{layer.digest.removeprefix('sha256:')}"
        if layer.path or path.exists():
            return path
        assert layer.origin is not None
        partial, connection = work / uuid.uuid4().hex, await self._to(layer.origin)
        answer = await connection.request(
            "GET", f"blobs/{layer.digest}", save_as=partial, or_missing=True
        )
        found = await to_thread.run_sync(sha256_file, partial) if answer.is_success else None
        if f"sha256:{found}" != layer.digest:
            raise DamagedImageError(layer.origin, f"{layer.digest} is not what was stored")
        return partial.replace(path)

    async def _to(self, reference: Reference) -> Connection:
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
        if local not in self._clients:
            self._clients[local] = httpx.AsyncClient(
                verify=self._tls(),
                trust_env=not local,
                follow_redirects=True,
                timeout=httpx.Timeout(600, connect=10),
            )
        return Connection(self._clients[local], origin, reference, self._logins(host))
