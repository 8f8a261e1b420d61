"""Gives a commit's staged images their public names: first the fixed ones, and then the aliases.

A channel's history is read from the public tags themselves. Kiln keeps no other record of it.
"""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from packaging.version import InvalidVersion, Version

from kiln import receipt
from kiln.errors import InputError, KilnError, hints
from kiln.oci import attachments
from kiln.oci.catalogue import Catalogue
from kiln.oci.image import Manifest
from kiln.oci.reference import Reference
from kiln.oci.registry import ImageCopy, Registries
from kiln.oci.session import RefusedError
from kiln.plan.revision import version_of_ref
from kiln.release import kernel_loss
from kiln.release.channel import Channel, is_among, require_tag
from kiln.release.images.layout import BuildOrigin, Layout, Report
from kiln.release.images.staging import joined, restore
from kiln.release.kernel_loss import Counts
from kiln.tasks import each

_COMMIT = re.compile("[0-9a-f]{12}")
_CHANNEL = "kiln.channel"


@dataclass(frozen=True, order=True)
class Promoted:
    """One nightly or release in a channel's history."""

    version: Version
    # The staging time orders nightlies of one version. It is empty for a release.
    staged: str
    name: str

    @classmethod
    def of(cls, origin: BuildOrigin, layout: Layout, channel: Channel) -> "Promoted":
        if channel is Channel.release:
            return cls.release(origin.version, layout)
        name = layout.names.commit.replace("{commit}", origin.commit)
        return cls(origin.version, origin.staged, name)

    @classmethod
    def release(cls, version: Version, layout: Layout) -> "Promoted":
        return cls(version, "", layout.names.version.replace("{version}", str(version)))


@dataclass
class _Aliases:
    """Moves `nightly` and `latest`: forward in a promotion, and back in a rollback."""

    catalogue: Catalogue
    channel: Channel
    report: Report

    async def may_advance(self, layout: Layout, entry: Promoted) -> bool:
        first = layout.slots[0].at(_alias_of(layout, self.channel))
        if self.channel is Channel.release and entry.version.is_prerelease:
            self.report.notes.append(f"{first} stays, as {entry.version} is a pre-release.")
            return False
        shown = await self._shown(layout)
        newest = max([*await _history(self.catalogue, layout, self.channel), *shown, entry])
        if newest.name != entry.name:
            self.report.notes.append(f"{first} stays, as {newest.name} is newer.")
            if any(each.name != newest.name for each in shown):
                self.report.notes.append(
                    f"It does not show {newest.name}. Unless you rolled back, promote that again."
                )
            return False
        return True

    async def advance(self, layout: Layout, entry: Promoted, manifests: Sequence[Manifest]) -> None:
        """Points the aliases at `entry`.

        A registry has no conditional write, so this may overwrite the aliases of a newer promotion.
        It therefore reads the history again afterwards, and puts them back.
        """
        await self._point(layout, manifests)
        while not self.report.dry_run:
            newest = max(await _history(self.catalogue, layout, self.channel), default=entry)
            if newest <= entry:
                break
            entry = newest
            self.report.notes.append(f"{entry.name} was promoted meanwhile, and is newer.")
            await self._point(layout, await self._manifests(layout, entry))

    async def roll_back(
        self, layouts: Sequence[Layout], commit: str | None, version: str | None
    ) -> None:
        """Points the aliases at that nightly or release, or else at the one before the current."""
        if commit or version:
            moves = [(each, await self._named(each, commit, version)) for each in layouts]
        else:
            moves = await self._one_back(layouts)
        ready = [(layout, await self._manifests(layout, entry)) for layout, entry in moves]
        copies = defaultdict[Reference, ImageCopy](lambda: ImageCopy(self.catalogue.registries))
        for layout, manifests in () if self.report.dry_run else ready:
            for slot, manifest in zip(layout.slots, manifests, strict=True):
                await copies[slot.repository].load(slot.repository, manifest.children)
        # Until an alias shows it, a prune can take an old nightly. The copies put its images back.
        with suppress(RefusedError):
            for layout, manifests in ready:
                await self._point(layout, manifests)
        for repository, copying in copies.items():
            await copying.unload(repository)
        for layout, manifests in ready:
            await self._point(layout, manifests)

    async def name_leftovers(self, layout: Layout) -> None:
        """Notes the aliases that the stack no longer gives, as after a change of its templates."""
        alias = _alias_of(layout, self.channel)
        current = {slot.at(alias) for slot in layout.every_slot}
        for repository in dict.fromkeys(slot.repository for slot in layout.slots):
            tags = await self.catalogue.tags(repository)
            for tag in (tag for tag in tags if alias in tag and not _COMMIT.search(tag)):
                versions = (slot.find(layout.names.version, tag) for slot in layout.every_slot)
                is_release = any(text and text[0].isdigit() for text in versions)
                if (place := repository.tagged(tag)) in current or is_release:
                    continue
                origin = BuildOrigin.of(await self.catalogue.registries.fetch(place))
                if origin and origin.commit not in tag:
                    note = (
                        f"{place} stays at {origin.version}, as the stack no longer gives that "
                        "name. Delete it, or add it to release.tags."
                    )
                    self.report.notes += [] if note in self.report.notes else [note]

    async def _named(self, layout: Layout, commit: str | None, version: str | None) -> Promoted:
        if version:
            return Promoted.release(Version(version), layout)
        first = layout.slots[0]
        for entry in await _history(self.catalogue, layout, self.channel):
            origin = BuildOrigin.of(await self.catalogue.registries.fetch(first.at(entry.name)))
            if origin and is_among(origin.commit, [str(commit)]):
                return entry
        raise InputError(
            f'{commit} is no {self.channel} of "{layout.variant}" in {first.repository}',
            "Name a commit that was promoted, and has not been pruned.",
        )

    async def _one_back(self, layouts: Sequence[Layout]) -> list[tuple[Layout, Promoted]]:
        # After a killed rollback some alias still shows the newest, so a rerun finds the same
        # target.
        shown = {layout: await self._shown(layout) for layout in layouts}
        newest = max((entry for entries in shown.values() for entry in entries), default=None)
        if newest is None:
            raise InputError(
                f"no alias shows a {self.channel} that kiln promoted",
                "Name the build to roll back to, with --commit or --tag.",
            )
        moves = []
        for layout, entries in shown.items():
            if own := [entry for entry in entries if entry.name == newest.name]:
                past = await _history(self.catalogue, layout, self.channel)
                if not (older := [e for e in past if e < own[0] and e.name != newest.name]):
                    raise KilnError(
                        f'"{layout.variant}" has no {self.channel} before {newest.name}',
                        "Promote a newer one instead.",
                    )
                moves.append((layout, older[-1]))
        return moves

    async def _shown(self, layout: Layout) -> list[Promoted]:
        places = [slot.at(_alias_of(layout, self.channel)) for slot in layout.slots]
        origins = map(BuildOrigin.of, await each(self.catalogue.registries.fetch, places))
        return [Promoted.of(origin, layout, self.channel) for origin in origins if origin]

    async def _manifests(self, layout: Layout, entry: Promoted) -> list[Manifest]:
        places = [slot.at(entry.name) for slot in layout.slots]
        found = await each(self.catalogue.registries.fetch, places)
        if None in found:
            raise KilnError(
                f"there is no {places[found.index(None)]} for its alias to point to",
                "Promote that commit again, or choose another.",
            )
        return list(filter(None, found))

    async def _point(self, layout: Layout, manifests: Sequence[Manifest]) -> None:
        registries, alias = self.catalogue.registries, _alias_of(layout, self.channel)
        for slot, manifest in reversed(list(zip(layout.slots, manifests, strict=True))):
            targets = [slot.at(alias)]
            if (former := slot.former) and former not in layout.slots:
                origin = BuildOrigin.of(await registries.fetch(former.at(alias)))
                targets += [former.at(alias)] if origin and origin.variant == layout.variant else []
            for target in reversed(targets):
                if await registries.resolve(target) != manifest.digest:
                    await self.report.write(registries, target, manifest)


@dataclass
class _Variant:
    layout: Layout
    entry: Promoted
    # Each slot's manifest, in the slots' order, and the names that are still to be written.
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
    """Promotes a commit's staged images. Everything is checked before the first write.

    `tags` are the commit's git tags. `sign` is called for each index before a name points to it.
    """
    _require_public(layouts)
    registries, report = catalogue.registries, Report(dry_run)
    copies: dict[Reference, ImageCopy] = {}
    variants = [await _prepare(catalogue, each, channel, commit, tags, copies) for each in layouts]
    aliases = _Aliases(catalogue, channel, report)
    moving = [each for each in variants if await aliases.may_advance(each.layout, each.entry)]
    if not dry_run:
        for repository in copies:
            await registries.check_push(repository)
        for repository, copying in copies.items():
            await copying.unload(repository)
        for variant in variants:
            await _attach(registries, variant, sign)
            # A prune deletes attachments first, so they were all there if the images still are.
            await joined(registries, variant.layout, commit, "runtime")
    firsts = {each.layout.slots[0].at(each.entry.name) for each in variants}
    due = [pair for each in variants for pair in each.due.items()]
    due.sort(key=lambda pair: pair[0] in firsts)

    async def write_names() -> None:
        for target, manifest in due:
            if str(target) not in report.written:
                await report.write(registries, target, manifest)

    # Until an index has a name, a prune can delete an image that it shares with an old nightly.
    with suppress(RefusedError):
        await write_names()
    for variant in () if dry_run else variants:
        for slot, manifest in zip(variant.layout.slots, variant.manifests, strict=True):
            await restore(registries, variant.layout.staging, slot.repository, manifest)
    await write_names()
    for variant in moving:
        await aliases.advance(variant.layout, variant.entry, variant.manifests)
        await aliases.name_leftovers(variant.layout)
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
    await _Aliases(catalogue, channel, report).roll_back(layouts, commit, version_of_ref(tag))
    return report


def _require_public(layouts: Sequence[Layout]) -> None:
    for layout in layouts:
        if not layout.slots:
            raise InputError(
                f'"{layout.variant}" has no public repository',
                "Set release.repositories in the stack, or --to.",
            )


async def _prepare(
    catalogue: Catalogue,
    layout: Layout,
    channel: Channel,
    commit: str,
    tags: Sequence[str],
    copies: dict[Reference, ImageCopy],
) -> _Variant:
    registries, wholes = catalogue.registries, {}
    for kind in dict.fromkeys(slot.kind for slot in layout.slots):
        wholes[kind] = await joined(registries, layout, commit, kind)
        # The published image must be the one that was tested under the joined tag.
        tested = await registries.fetch(layout.staged(commit, kind))
        if tested and tested.children != wholes[kind].children:
            raise KilnError(
                f"a platform was staged again after {layout.staged(commit, kind)} was joined",
                f"Run this again: {hints().manifest(layout.variant, commit)}",
            )
    origin = BuildOrigin.of(wholes["runtime"])
    assert origin is not None
    if channel is Channel.release:
        require_tag(tags, [str(origin.version)], commit)
        await _require_kernels(registries, layout, wholes["runtime"])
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
            copying = copies.setdefault(slot.repository, ImageCopy(registries))
            await copying.load(layout.staging, children)
        elif manifest.children != children:
            raise KilnError(
                f"{target} exists, and is another image than the one that is staged",
                "A published name never changes. Promote a new commit or version.",
            )
        variant.manifests.append(manifest)
    # An earlier run may have written that name from an earlier staging.
    variant.entry = Promoted.of(BuildOrigin.of(variant.manifests[0]) or origin, layout, channel)
    return variant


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


async def _require_kernels(registries: Registries, layout: Layout, staged: Manifest) -> None:
    """Refuses staged images with fewer kernels than the newest release, by their receipts.

    An image that another tool built has no receipt, and is not compared.
    """
    if layout.dropped_kernels.everything:
        return
    for slot in (slot for slot in layout.slots if slot.kind == "runtime"):
        released = await registries.fetch(slot.at(_alias_of(layout, Channel.release)))
        old, new = BuildOrigin.of(released), BuildOrigin.of(staged)
        if not (released and old and new and old.version < new.version):
            continue
        before = await _receipts(registries, slot.repository, released)
        after = await _receipts(registries, layout.staging, staged)
        for platform in sorted(before.keys() & after.keys()):
            counts = _comparable(before[platform], after[platform])
            kernel_loss.check(*counts, f"{layout.variant} {old.version}", layout.dropped_kernels)
        if slot.platform is None:
            return


async def _receipts(
    registries: Registries, repository: Reference, index: Manifest
) -> dict[str, receipt.Receipt]:
    found = {}
    for image in (repository.at(child.digest) for child in index.children):
        if content := await attachments.read_file(registries, image, "receipt"):
            parsed = receipt.parse(content, f"the receipt of {image}")
            found[parsed.platform] = parsed
    return found


def _comparable(old: receipt.Receipt, new: receipt.Receipt) -> tuple[Counts, Counts]:
    """Both receipts' kernel counts: by library if both have those, and otherwise by step."""
    if old.gpu_libraries is None or new.gpu_libraries is None:
        return old.gpu_code, new.gpu_code
    return _by_library(old), _by_library(new)


def _by_library(of: receipt.Receipt) -> Counts:
    return {path: n for held in (of.gpu_libraries or {}).values() for path, n in held.items()}


def _alias_of(layout: Layout, channel: Channel) -> str:
    return layout.names.latest if channel is Channel.release else layout.names.nightly


async def _history(catalogue: Catalogue, layout: Layout, channel: Channel) -> list[Promoted]:
    """Every build that the channel's aliases could point to, oldest first."""
    slot = layout.slots[0]
    tags = await catalogue.tags(slot.repository)
    if channel is Channel.nightly:
        named = [slot.repository.tagged(t) for t in tags if slot.commit_in(layout.names, t)]
        origins = map(BuildOrigin.of, await each(catalogue.registries.fetch, named))
        found = [
            Promoted.of(origin, layout, channel)
            for origin in origins
            if origin and origin.variant == layout.variant
        ]
    else:
        # The tag alone says the version, so releases from before kiln count too.
        found = []
        for text in filter(None, (slot.find(layout.names.version, tag) for tag in tags)):
            with suppress(InvalidVersion):
                if not (version := Version(text)).is_prerelease:
                    found.append(Promoted.release(version, layout))
    return sorted({entry for entry in found if slot.at(entry.name).tag in tags})
