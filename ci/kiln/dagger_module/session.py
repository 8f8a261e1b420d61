"""How the Dagger builder reaches files, images and the caller's machine from inside a module."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import dagger
from dagger import dag

from kiln.builders.protocol import Need, Task
from kiln.dagger_module.inputs import engine_directory, engine_file
from kiln.dagger_module.spans import start_service
from kiln.dagger_module.volume import Volume
from kiln.errors import InputError
from kiln.oci.image import Image, digest_of
from kiln.oci.reference import Reference, is_loopback
from kiln.oci.registry import Registries
from kiln.s3.location import S3Location
from kiln.tasks import in_thread


@dataclass(frozen=True)
class ModuleSession:
    """Implements `kiln.builders.dagger.Session`."""

    # The services of `--registry` and `--storage`.
    registry: dagger.Service | None
    storage: dagger.Service | None
    sccache_endpoint: str
    volume: Volume | None = None
    # The port of `registry`.
    registry_port: int | None = None

    @property
    def client(self) -> dagger.Client:
        return dag

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        yield

    def directory(self, path: Path) -> dagger.Directory:
        return engine_directory(path)

    def file(self, path: Path) -> dagger.File:
        return engine_file(path)

    async def needed(self, need: Need, task: Task) -> dagger.Directory:
        if self.volume is not None and await in_thread(self.volume.has, need.sha256):
            return self.volume.directory(need.sha256, f"wheels/{need.filename}")
        return self.directory(task.large_needs / need.step)

    @asynccontextmanager
    async def serving(
        self, image: Image, registries: Registries, work: Path
    ) -> AsyncIterator[tuple[dagger.Service, int]]:
        volume = self.volume
        assert volume is not None
        hashes = {layer.digest: layer.digest.removeprefix("sha256:") for layer in image.layers}
        held = [digest for digest, sha256 in hashes.items() if await in_thread(volume.has, sha256)]
        for layer in (await registries.download(image, work, omit=held)).distinct_layers:
            if layer.digest not in held:
                await in_thread(volume.add, hashes[layer.digest], layer.file)
        for content in (image.config_bytes, image.manifest_bytes):
            await in_thread(volume.add, digest_of(content).removeprefix("sha256:"), content)
        yield volume.service, 80

    def loopback(self, host: str, port: int) -> dagger.Service:
        if port == urlsplit(self.sccache_endpoint).port:
            return self._storage_at(self.sccache_endpoint)
        if self.registry is None or self.registry_port not in (None, port):
            other = f", and --registry leads to port {self.registry_port}" if self.registry else ""
            raise InputError(
                f"{host}:{port} is on your loopback, which a module cannot see{other}",
                f"Put --registry tcp://{host}:{port} before the function's name.",
            )
        return self.registry

    async def tunnel(self, reference: Reference) -> str:
        service = await _opened(self.loopback(reference.host, reference.port or 80))
        return await service.endpoint()

    async def reach(self, address: str) -> S3Location:
        """A place in S3. One on the caller's loopback is reached through `--storage`."""
        if "://" not in address:
            raise InputError(
                f"{address} is a folder, which a module cannot write to",
                "Name a place in S3, or use the kiln command.",
            )
        place = S3Location.parse(address)
        endpoint = urlsplit(place.endpoint or "")
        if place.endpoint and is_loopback(endpoint.hostname or ""):
            service = self._storage_at(place.endpoint)
            if (port := await port_of(service)) not in (None, endpoint.port or 80):
                raise InputError(
                    f"{endpoint.netloc} is on your loopback, and --storage leads to port {port}",
                    f"Put --storage tcp://{endpoint.netloc} before the function's name.",
                )
            service = await _opened(service)
            place = replace(place, endpoint=await service.endpoint(scheme=endpoint.scheme))
        return place

    def _storage_at(self, endpoint: str) -> dagger.Service:
        if self.storage is None:
            address = urlsplit(endpoint).netloc
            raise InputError(
                f"{address} is on your loopback, which a module cannot see",
                f"Put --storage tcp://{address} before the function's name.",
            )
        return self.storage


async def port_of(service: dagger.Service) -> int | None:
    """Where a service on the caller's machine listens, if it has one port."""
    ports = await (await _opened(service)).ports()
    return await ports[0].port() if len(ports) == 1 else None


async def _opened(service: dagger.Service) -> dagger.Service:
    return await start_service(service, "tunnel to the caller's machine")
