"""Stages each platform's image under its commit, and joins a commit's platforms into one index."""

from collections.abc import Sequence
from datetime import UTC, datetime

from packaging.version import Version

from kiln.errors import InputError, KilnError, hints
from kiln.oci import attachments
from kiln.oci.image import Descriptor, Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import ImageCopy, Registries
from kiln.release.images.layout import BuildOrigin, Layout, Report
from kiln.tasks import each


class NotStagedError(KilnError):
    def __init__(self, reference: Reference, layout: Layout, platform: str, commit: str) -> None:
        super().__init__(
            f'"{layout.variant}" is not staged for {platform}: there is no {reference}',
            f"At that commit, run: {hints().stage(layout.variant, platform, commit)}",
        )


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
    origin, staged = BuildOrigin(Version(Version(version).public), now, commit, layout.variant), []
    for platform, children in found.items():
        target = layout.staged(commit, kind, platform)
        earlier = BuildOrigin.of(await registries.fetch(target))
        # A job that is run again must not make its commit look newer.
        kept = earlier if earlier and earlier.version == origin.version else origin
        index = Manifest.index(children, kept.annotations)
        await registries.put(target, index)
        staged.append(target.at(index.digest))
    return staged


async def join(
    registries: Registries,
    layouts: Sequence[Layout],
    commit: str,
    *,
    if_ready: bool = False,
    dry_run: bool = False,
) -> Report:
    report, indices = Report(dry_run), dict[Reference, Manifest]()
    for layout in layouts:
        # Images from plain Bake may come without their base.
        has_base = await registries.resolve(layout.staged(commit, "base", layout.platforms[0]))
        try:
            indices |= {
                layout.staged(commit, kind): await joined(registries, layout, commit, kind)
                for kind in (["runtime", "base"] if has_base else ["runtime"])
            }
        except NotStagedError as error:
            if not if_ready:
                raise
            report.notes.append(f"Waiting: {error.cause}")
    for target, index in reversed(indices.items()):
        await report.write(registries, target, index)
    return report


async def joined(registries: Registries, layout: Layout, commit: str, kind: str) -> Manifest:
    """The index of all declared platforms. Nothing is written."""
    places = {name: layout.staged(commit, kind, name) for name in sorted(layout.platforms)}
    origins: dict[str, BuildOrigin] = {}
    children: list[Descriptor] = []
    for platform, part in zip(places, await each(registries.fetch, places.values()), strict=True):
        if part is None or (origin := BuildOrigin.of(part)) is None:
            raise NotStagedError(places[platform], layout, platform, commit)
        origins[platform] = origin
        children += part.children
    if len({origin.version for origin in origins.values()}) > 1:
        versions = " and ".join(f"{origins[name].version} on {name}" for name in origins)
        raise KilnError(
            f'"{layout.variant}" of {commit[:12]} is staged as version {versions}',
            "Fetch the same git tags on both machines, and stage the older one again.",
        )
    return Manifest.index(children, max(origins.values()).annotations)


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
