"""Copies manifests between repositories by digest. No layer is stored on this machine."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from kiln.oci.bodies import Stream
from kiln.oci.manifests import Descriptor, Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import DamagedImageError, Registries
from kiln.tasks import each


@dataclass
class ImageCopy:
    """All that some indices refer to, and where it lies."""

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
        """Within a registry a blob is mounted, and between two it is streamed."""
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
