"""Keeps each platform's image under its commit."""

from datetime import UTC, datetime

from packaging.version import Version

from kiln.errors import InputError
from kiln.oci import attachments
from kiln.oci.copying import ImageCopy
from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.tasks import each


async def stage(
    registries: Registries, layout: Layout, source: Reference, kind: str, commit: str, version: str
) -> list[Reference]:
    """Stage each declared platform that `source` has, with its attestations."""
    whole = await registries.fetch_as_index(source)
    found = {name: part for name in layout.platforms if (part := whole.children_for(name))}
    if not found:
        raise InputError(
            f'{source} is for none of the platforms of "{layout.variant}"',
            f"Name an image for {' or '.join(layout.platforms)}.",
        )
    copying = ImageCopy(registries)
    await copying.load(source, [child for children in found.values() for child in children])
    await copying.unload(layout.staging)
    await attachments.copy_all(registries, source, layout.staging, copying.manifests)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    origin, staged = Origin(Version(Version(version).public), now, commit, layout.variant), []
    for platform, children in found.items():
        target = layout.staged(commit, kind, platform)
        earlier = Origin.of(await registries.fetch(target))
        # A job that is run again must not make its commit look newer.
        kept = earlier if earlier and earlier.version == origin.version else origin
        index = Manifest.index(children, kept.annotations)
        await registries.put(target, index)
        staged.append(target.at(index.digest))
    return staged


async def restore(
    registries: Registries, staging: Reference, repository: Reference, index: Manifest
) -> None:
    """Copies again whichever of an index's images and attachments a prune has deleted."""
    digests = [child.digest for child in index.children]
    held = await each(registries.resolve, map(repository.at, digests))
    if lost := [child for child in index.children if child.digest not in held]:
        copying = ImageCopy(registries)
        await copying.load(staging, lost)
        await copying.unload(repository)
    await attachments.copy_all(registries, staging, repository, digests)
