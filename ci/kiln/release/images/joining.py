"""Joins the staged platforms of a commit into one index."""

from collections.abc import Sequence

from kiln.errors import KilnError
from kiln.oci.manifests import Descriptor, Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import Registries
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.images.report import Report
from kiln.tasks import each


class NotStagedError(KilnError):
    def __init__(self, reference: Reference, layout: Layout, platform: str) -> None:
        super().__init__(
            f'"{layout.variant}" is not staged for {platform}: there is no {reference}',
            f"At that commit, run: kiln build {layout.variant} --platform {platform} --stage",
        )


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
    origins: dict[str, Origin] = {}
    children: list[Descriptor] = []
    for platform, part in zip(places, await each(registries.fetch, places.values()), strict=True):
        if part is None or (origin := Origin.of(part)) is None:
            raise NotStagedError(places[platform], layout, platform)
        origins[platform] = origin
        children += part.children
    if len({origin.version for origin in origins.values()}) > 1:
        versions = " and ".join(f"{origins[name].version} on {name}" for name in origins)
        raise KilnError(
            f'"{layout.variant}" of {commit[:12]} is staged as version {versions}',
            "Fetch the same git tags on both machines, and stage the older one again.",
        )
    return Manifest.index(children, max(origins.values()).annotations)
