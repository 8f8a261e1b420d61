"""Gives a commit's staged images their public names: those that never move, and then aliases."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kiln.errors import InputError, KilnError
from kiln.oci import attachments
from kiln.oci.catalogue import Catalogue
from kiln.oci.copying import ImageCopy
from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.refusals import RefusedError
from kiln.oci.registry import Registries
from kiln.plan.revision import version_of_ref
from kiln.release.channel import Channel, require_tag
from kiln.release.images import last_release
from kiln.release.images.aliases import Aliases
from kiln.release.images.history import Promoted
from kiln.release.images.joining import joined
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.images.report import Report
from kiln.release.images.staging import restore

_CHANNEL = "kiln.channel"


@dataclass
class _Variant:
    layout: Layout
    entry: Promoted
    # What each slot shows, in the slots' order, and those of the names that are not there yet.
    manifests: list[Manifest] = field(default_factory=list)
    due: dict[Reference, Manifest] = field(default_factory=dict)


async def promote(
    catalogue: Catalogue,
    layouts: Sequence[Layout],
    channel: Channel,
    commit: str,
    tags: Sequence[str],
    *,
    dry_run: bool = False,
    sign: Callable[[Reference], Awaitable[None]] | None = None,
) -> Report:
    """`tags` are the commit's in git. All is checked before the first write.

    `sign` is given each index that a name is about to show.
    """
    _require_public(layouts)
    registries, report = catalogue.registries, Report(dry_run)
    cargoes: dict[Reference, ImageCopy] = {}
    variants = [await _read(catalogue, each, channel, commit, tags, cargoes) for each in layouts]
    aliases = Aliases(catalogue, channel, report)
    moving = [each for each in variants if await aliases.may_advance(each.layout, each.entry)]
    if not dry_run:
        for repository in cargoes:
            await registries.check_push(repository)
        for repository, copying in cargoes.items():
            await copying.unload(repository)
        for each in variants:
            await _attach(registries, each, sign)
            # A prune deletes attachments first, so they were all there if the images still are.
            await joined(registries, each.layout, commit, "runtime")
    firsts = {each.layout.slots[0].at(each.entry.name) for each in variants}
    due = [pair for each in variants for pair in each.due.items()]
    due.sort(key=lambda pair: pair[0] in firsts)

    async def write_names() -> None:
        for target, manifest in due:
            if str(target) not in report.written:
                await report.write(registries, target, manifest)

    # Until it has a name, a prune can take an image that an old nightly shares.
    with suppress(RefusedError):
        await write_names()
    for each in () if dry_run else variants:
        for slot, manifest in zip(each.layout.slots, each.manifests, strict=True):
            await restore(registries, each.layout.staging, slot.repository, manifest)
    await write_names()
    for each in moving:
        await aliases.advance(each.layout, each.entry, each.manifests)
        await aliases.name_leftovers(each.layout)
    return report


async def roll_back(
    catalogue: Catalogue,
    layouts: Sequence[Layout],
    channel: Channel,
    commit: str | None,
    tag: str | None,
    *,
    dry_run: bool = False,
) -> Report:
    _require_public(layouts)
    if tag and not version_of_ref(tag):
        raise InputError(f"the tag {tag} names no version", "Write it as v1.2.0.")
    report = Report(dry_run)
    await Aliases(catalogue, channel, report).roll_back(layouts, commit, version_of_ref(tag))
    return report


async def _attach(
    registries: Registries,
    variant: _Variant,
    sign: Callable[[Reference], Awaitable[None]] | None,
) -> None:
    pairs = list(zip(variant.layout.slots, variant.manifests, strict=True))
    for repository in dict.fromkeys(slot.repository for slot, _ in pairs):
        indices = {index.digest: index for slot, index in pairs if slot.repository == repository}
        images = {child.digest for index in indices.values() for child in index.children}
        digests = [*sorted(images), *indices]
        await attachments.copy_all(registries, variant.layout.staging, repository, digests)
        for digest, index in indices.items() if sign else ():
            assert sign is not None
            await registries.put(repository.at(digest), index)
            await sign(repository.at(digest))


def _require_public(layouts: Sequence[Layout]) -> None:
    for layout in layouts:
        if not layout.slots:
            raise InputError(
                f'"{layout.variant}" has no public repository',
                "Set release.repositories in the stack, or --to.",
            )


async def _read(
    catalogue: Catalogue,
    layout: Layout,
    channel: Channel,
    commit: str,
    tags: Sequence[str],
    cargoes: dict[Reference, ImageCopy],
) -> _Variant:
    registries, wholes = catalogue.registries, {}
    for kind in dict.fromkeys(slot.kind for slot in layout.slots):
        wholes[kind] = await joined(registries, layout, commit, kind)
        # What was tested under the joined tag must be what goes out.
        tested = await registries.fetch(layout.staged(commit, kind))
        if tested and tested.children != wholes[kind].children:
            raise KilnError(
                f"a platform was staged again after {layout.staged(commit, kind)} was joined",
                f"Run kiln manifest {layout.variant} again.",
            )
    origin = Origin.of(wholes["runtime"])
    assert origin is not None
    if channel is Channel.release:
        require_tag(tags, [str(origin.version)], commit)
        await last_release.require_kernels(registries, layout, wholes["runtime"])
    variant = _Variant(layout, Promoted.of(origin, layout, channel))
    for slot in layout.slots:
        whole, target = wholes[slot.kind], slot.at(variant.entry.name)
        children = whole.children_for(slot.platform) if slot.platform else whole.children
        manifest = await registries.fetch(target)
        if manifest is None:
            manifest = Manifest.index(children, origin.annotations)
            nightly = slot.at(Promoted.of(origin, layout, Channel.nightly).name)
            if channel is Channel.release and await registries.resolve(nightly) == manifest.digest:
                # Deleting the nightly's index would delete every tag that has its digest.
                manifest = Manifest.index(children, origin.annotations | {_CHANNEL: channel.value})
            variant.due[target] = manifest
            copying = cargoes.setdefault(slot.repository, ImageCopy(registries))
            await copying.load(layout.staging, children)
        elif manifest.children != children:
            raise KilnError(
                f"{target} exists, and is another image than the one that is staged",
                "A published name never changes. Promote a new commit or version.",
            )
        variant.manifests.append(manifest)
    # An earlier run may have written that name from an earlier staging.
    variant.entry = Promoted.of(Origin.of(variant.manifests[0]) or origin, layout, channel)
    return variant
