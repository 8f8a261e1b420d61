"""The stores that a call was given, opened from inside a module."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import dagger
from dagger import object_type

from kiln.errors import InputError

if TYPE_CHECKING:
    from kiln.dagger_module.volume import Volume
    from kiln.s3.location import S3Location
    from kiln.settings import Settings
    from kiln.store.layered import Stores
    from kiln.store.protocol import Store


@object_type
@dataclass(kw_only=True)
class Caches:
    """Where a build finds earlier work, and keeps its own"""

    store: str
    read_stores: list[str]
    image_store: str
    read_image_stores: list[str]
    sccache: str
    aws: dagger.Secret | None
    storage: dagger.Service | None

    async def open_stores(self, fallback: Path, volume: "Volume | None" = None) -> "Stores":
        """Without a volume, the store is the folder, and lasts for one call."""
        from kiln.dagger_module.volume import VolumeCopies, VolumeStore
        from kiln.store.directory import DirectoryStore
        from kiln.store.layered import Stores

        own: Store = VolumeStore(volume) if volume else DirectoryStore(fallback)
        own = await self._open(self.store) if self.store else own
        others = [await self._open(address) for address in self.read_stores]
        # The volume's own entries need no copies, and so are never deltas.
        copies = VolumeCopies(volume) if volume and (self.store or others) else None
        return Stores(own, others, copies)

    def with_sccache(self, settings: "Settings") -> "Settings":
        if not self.sccache:
            return settings
        from kiln.s3.location import S3Location
        from kiln.store.sccache import SccacheBucket

        return settings.with_sccache(SccacheBucket(S3Location.parse(self.sccache)))

    def sccache_env(self) -> dict[str, str]:
        from kiln.settings import Settings

        return dict(self.with_sccache(Settings()).sccache)

    def service_for(self, endpoint: str) -> dagger.Service:
        if self.storage is None:
            address = urlsplit(endpoint).netloc
            raise InputError(
                f"{address} is on your loopback, which a module cannot see",
                f"Put --storage tcp://{address} before the function's name.",
            )
        return self.storage

    async def _open(self, address: str) -> "Store":
        from kiln.store.s3 import S3Store

        return S3Store(await self.reach(address))

    async def reach(self, address: str) -> "S3Location":
        from kiln.oci.reference import is_loopback
        from kiln.s3.location import S3Location

        if "://" not in address:
            raise InputError(
                f"{address} is a folder, which a module cannot write to",
                "Name a place in S3, or use the kiln command.",
            )
        place = S3Location.parse(address)
        endpoint = urlsplit(place.endpoint or "")
        if place.endpoint and is_loopback(endpoint.hostname or ""):
            service = self.service_for(place.endpoint)
            if (port := await port_of(service)) not in (None, endpoint.port or 80):
                raise InputError(
                    f"{endpoint.netloc} is on your loopback, and --storage leads to port {port}",
                    f"Put --storage tcp://{endpoint.netloc} before the function's name.",
                )
            service = await service.start()
            place = replace(place, endpoint=await service.endpoint(scheme=endpoint.scheme))
        return place


async def port_of(service: dagger.Service) -> int | None:
    """Where a service on the caller's machine listens, if it has one port."""
    ports = await (await service.start()).ports()
    return await ports[0].port() if len(ports) == 1 else None
