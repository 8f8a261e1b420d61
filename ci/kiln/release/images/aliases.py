"""Moves `nightly` and `latest`: forward by a promotion, and back when asked."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import Version

from kiln.errors import InputError, KilnError
from kiln.oci.catalogue import Catalogue
from kiln.oci.copying import ImageCopy
from kiln.oci.manifests import Manifest
from kiln.oci.reference import Reference
from kiln.oci.refusals import RefusedError
from kiln.release.channel import Channel, is_among
from kiln.release.images.history import Promoted, alias_of, history
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.images.report import Report
from kiln.tasks import each

_COMMIT = re.compile("[0-9a-f]{12}")


@dataclass
class Aliases:
    catalogue: Catalogue
    channel: Channel
    report: Report

    async def may_advance(self, layout: Layout, entry: Promoted) -> bool:
        first = layout.slots[0].at(alias_of(layout, self.channel))
        if self.channel is Channel.release and entry.version.is_prerelease:
            self.report.notes.append(f"{first} stays, as {entry.version} is a pre-release.")
            return False
        shown = await self._shown(layout)
        newest = max([*await history(self.catalogue, layout, self.channel), *shown, entry])
        if newest.name != entry.name:
            self.report.notes.append(f"{first} stays, as {newest.name} is newer.")
            if any(each.name != newest.name for each in shown):
                self.report.notes.append(
                    f"It does not show {newest.name}. Unless you rolled back, promote that again."
                )
            return False
        return True

    async def advance(self, layout: Layout, entry: Promoted, manifests: Sequence[Manifest]) -> None:
        """A registry has no conditional write. So whoever may have overwritten the aliases of a
        newer promotion looks again afterwards, and puts them back."""
        await self._point(layout, manifests)
        while not self.report.dry_run:
            newest = max(await history(self.catalogue, layout, self.channel), default=entry)
            if newest <= entry:
                break
            entry = newest
            self.report.notes.append(f"{entry.name} was promoted meanwhile, and is newer.")
            await self._point(layout, await self._manifests(layout, entry))

    async def roll_back(
        self, layouts: Sequence[Layout], commit: str | None, version: str | None
    ) -> None:
        """Go to that nightly or release, or else to the one before the newest that is shown."""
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
        alias = alias_of(layout, self.channel)
        current = {slot.at(alias) for slot in layout.every_slot}
        for repository in dict.fromkeys(slot.repository for slot in layout.slots):
            tags = await self.catalogue.tags(repository)
            for tag in (tag for tag in tags if alias in tag and not _COMMIT.search(tag)):
                versions = (slot.find(layout.names.version, tag) for slot in layout.every_slot)
                is_release = any(text and text[0].isdigit() for text in versions)
                if (place := repository.tagged(tag)) in current or is_release:
                    continue
                origin = Origin.of(await self.catalogue.registries.fetch(place))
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
        for entry in await history(self.catalogue, layout, self.channel):
            origin = Origin.of(await self.catalogue.registries.fetch(first.at(entry.name)))
            if origin and is_among(origin.commit, [str(commit)]):
                return entry
        raise InputError(
            f'{commit} is no {self.channel} of "{layout.variant}" in {first.repository}',
            "Name a commit that was promoted, and has not been pruned.",
        )

    async def _one_back(self, layouts: Sequence[Layout]) -> list[tuple[Layout, Promoted]]:
        # A rollback that was killed has left some alias behind, so it finds the same target again.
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
                past = await history(self.catalogue, layout, self.channel)
                if not (older := [e for e in past if e < own[0] and e.name != newest.name]):
                    raise KilnError(
                        f'"{layout.variant}" has no {self.channel} before {newest.name}',
                        "Promote a newer one instead.",
                    )
                moves.append((layout, older[-1]))
        return moves

    async def _shown(self, layout: Layout) -> list[Promoted]:
        places = [slot.at(alias_of(layout, self.channel)) for slot in layout.slots]
        origins = map(Origin.of, await each(self.catalogue.registries.fetch, places))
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
        registries, alias = self.catalogue.registries, alias_of(layout, self.channel)
        for slot, manifest in reversed(list(zip(layout.slots, manifests, strict=True))):
            targets = [slot.at(alias)]
            if (former := slot.former) and former not in layout.slots:
                origin = Origin.of(await registries.fetch(former.at(alias)))
                targets += [former.at(alias)] if origin and origin.variant == layout.variant else []
            for target in reversed(targets):
                if await registries.resolve(target) != manifest.digest:
                    await self.report.write(registries, target, manifest)
