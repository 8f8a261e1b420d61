"""Deletes the images of old nightlies, without taking anything that a kept tag needs.

A registry has no conditional delete, and a new tag may come to share an old nightly's image at any
moment. So a prune reads the tags again around each deletion, and puts back what one needs by then.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kiln.oci.attachments import KINDS, place_of
from kiln.oci.catalogue import Catalogue, Tagged
from kiln.oci.image import Manifest
from kiln.oci.reference import DOCKER_HUB, Reference
from kiln.oci.registry import DamagedImageError, Registries
from kiln.oci.session import KeptError
from kiln.release.channel import Retention, Retentions
from kiln.release.images.layout import BuildOrigin, Layout
from kiln.release.images.promotion import Promoted
from kiln.release.images.staging import restore
from kiln.tasks import each

_log = logging.getLogger(__name__)
# A manifest, as its repository's name and its digest.
_Held = tuple[str, str]


@dataclass
class _Nightly:
    # Each name and its digest, in the order of the slots.
    public: dict[Reference, str]
    staged: dict[Reference, str]
    aliases: list[Reference]
    # Maps each public name to the name that a release of the same version would have.
    releases: dict[Reference, Reference]


@dataclass(frozen=True)
class _Deletion:
    held: _Held
    names: tuple[Reference, ...]
    nightly: _Nightly

    @property
    def repository(self) -> Reference:
        return Reference.parse(self.held[0])

    @property
    def watched(self) -> list[Reference]:
        """The tags that may move to this manifest, or to an index of it."""
        names = (*self.nightly.aliases, *self.nightly.staged)
        return [name for name in names if name.name == self.held[0]]


@dataclass
class _Sweep:
    """The deletions of one prune."""

    catalogue: Catalogue
    old: list[_Nightly]
    # Every tag that was seen. Deleted tags stay here, in case they must be restored.
    tagged: dict[Reference, Tagged] = field(default_factory=dict)
    # In the order of their deletion, each with its manifest.
    _done: dict[_Held, tuple[_Deletion, Manifest | None]] = field(default_factory=dict)
    # The manifests that the registry would not delete, and their parts.
    _kept: set[_Held] = field(default_factory=set)

    def plan(self) -> tuple[list[_Deletion], set[_Held]]:
        """The deletions, in order, and the manifests that the other tags need."""
        tagged = self.tagged

        def unmoved(names: Mapping[Reference, str]) -> list[Reference]:
            return [name for name in names if name in tagged and tagged[name].digest == names[name]]

        def is_among(name: Reference, held: set[_Held]) -> bool:
            return name in tagged and (name.name, tagged[name].digest) in held

        def is_wanted(nightly: _Nightly) -> bool:
            pairs = [pair for pair in nightly.releases.items() if {*pair} <= tagged.keys()]
            is_released = any(tagged[a].parts == tagged[b].parts for a, b in pairs)
            return is_released or any(is_among(name, needed) for name in nightly.releases)

        theirs = {name for each in self.old for name in unmoved(each.public | each.staged)}
        needed = self._reach(tagged.keys() - theirs)
        # `slots[0]` is deleted last, so that a rerun after a kill finds the rest again.
        doomed = {
            name: each
            for each in self.old
            if not is_wanted(each)
            for name in (*unmoved(each.staged), *reversed(unmoved(each.public)))
        }
        needed = self._reach(tagged.keys() - doomed.keys())
        doomed = {name: each for name, each in doomed.items() if not is_among(name, needed)}
        # Attachments go first, as nothing would refer to them afterwards.
        beside = {
            place: each
            for name, each in doomed.items()
            for _, digest in sorted(self._reach([name]) - needed)
            for kind in KINDS
            if (place := place_of(name, digest, kind)) in tagged
        }
        needed = self._reach(tagged.keys() - beside.keys() - doomed.keys())
        return self._in_order(beside | doomed, needed), needed

    def _reach(self, names: Iterable[Reference]) -> set[_Held]:
        found = ((name.name, self.tagged[name]) for name in names)
        return {(at, digest) for at, each in found for digest in (each.digest, *each.parts)}

    def _in_order(self, doomed: dict[Reference, _Nightly], needed: set[_Held]) -> list[_Deletion]:
        """Puts each child right after its last index. Registries keep it until that is gone."""
        indices: dict[_Held, list[Reference]] = defaultdict(list)
        for name in doomed:
            indices[name.name, self.tagged[name].digest].append(name)
        parts = {held: self.tagged[names[0]].parts for held, names in indices.items()}
        parents = Counter((held[0], part) for held in parts for part in parts[held])
        deletions = []
        for held, names in indices.items():
            deletions.append(_Deletion(held, tuple(names), doomed[names[0]]))
            for child in ((held[0], part) for part in parts[held]):
                parents[child] -= 1
                if not parents[child] and child not in needed:
                    deletions.append(_Deletion(child, (), doomed[names[0]]))
        return deletions

    async def run(self, repositories: Iterable[Reference]) -> list[_Deletion]:
        """Deletes the planned manifests, and returns the deletions that were not undone."""
        due, watched = self.plan()[0], None
        while step := next(filter(self._is_open, due), None):
            if step.watched != watched:
                watched = step.watched
                changed = await self._look(step.repository, watched)
            else:
                await self._delete(step)
                changed = await self._look(step.repository, step.watched, step)
            due = await self._put_back() if changed else due
        for repository in repositories:
            names = [name for name in self.tagged if name.name == repository.name]
            if await self._look(repository, [n for n in names if "sha256-" not in str(n.tag)]):
                await self._put_back()
        return [step for step, _ in self._done.values()]

    def _is_open(self, step: _Deletion) -> bool:
        return step.held not in self._done and step.held not in self._kept

    async def _delete(self, step: _Deletion) -> None:
        repository, digest = step.repository, step.held[1]
        # Docker Hub keeps a manifest that has lost its tags, and would count this read.
        is_hub = repository.registry == DOCKER_HUB
        copy = None if is_hub else await self.catalogue.registries.fetch(repository.at(digest))
        try:
            await self.catalogue.delete(repository, digest, [str(n.tag) for n in step.names])
        except KeptError as error:
            _log.warning("warning: %s", error.cause)
            self._kept |= {step.held, *self._reach(step.names)}
        else:
            self._done[step.held] = step, copy

    async def _look(
        self, repository: Reference, watched: Sequence[Reference], last: _Deletion | None = None
    ) -> bool:
        """Reads the tags that are new, and those of `watched` that moved. True if there are any."""
        deleted = {name for step, _ in self._done.values() for name in step.names}
        listed = set(map(repository.tagged, await self.catalogue.tags(repository)))
        names = [*{*watched, *(n for n in listed if n not in self.tagged or n in deleted)}]
        digests = await each(self.catalogue.registries.resolve, names)
        changed, moved = False, []
        for name, digest in zip(names, digests, strict=True):
            known = self.tagged.get(name)
            if digest and not (known and known.digest == digest):
                moved.append(str(name.tag))
            elif digest and name in deleted and name in listed:
                # The tag was written again, so it no longer belongs to an old nightly.
                for nightly in self.old:
                    changed |= bool(
                        nightly.public.pop(name, None) or nightly.staged.pop(name, None)
                    )
            elif known and not digest and last and last.names and name in last.nightly.aliases:
                # A rollback moved this alias to the index that was just deleted, which deleted it
                # too.
                self.tagged[name], changed = self.tagged[last.names[0]], True
        if moved:
            self.tagged |= await self.catalogue.contents(repository, moved)
        return changed or bool(moved)

    async def _put_back(self) -> list[_Deletion]:
        """Restores the deleted manifests that a tag now needs. Returns the new plan."""
        registries, (due, needed) = self.catalogue.registries, self.plan()
        for held in [held for held in reversed(self._done) if held in needed]:
            step, copy = self._done.pop(held)
            image = step.repository.at(held[1])
            names = [name for name in self.tagged if (name.name, self.tagged[name].digest) == held]
            if manifest := copy or await registries.fetch(image):
                for target in names or [image]:
                    await registries.put(target, manifest)
        return due


async def prune_images(
    catalogue: Catalogue,
    layouts: Sequence[Layout],
    retentions: Retentions,
    *,
    dry_run: bool = False,
) -> list[str]:
    """Deletes old nightlies, and returns the names that were deleted."""
    layouts = [layout for layout in layouts if layout.slots]
    repositories = {slot.repository for layout in layouts for slot in layout.slots}
    repositories |= {each.staging for each in layouts if each.given_staging}
    for layout in () if dry_run else layouts:
        await _mend_aliases(catalogue.registries, layout)
    tags = {repository.name: await catalogue.tags(repository) for repository in repositories}
    old = [
        nightly
        for layout in layouts
        for nightly in await _old(catalogue.registries, layout, retentions(layout.variant), tags)
    ]
    if not old:
        return []
    sweep = _Sweep(catalogue, old)
    for repository in repositories:
        sweep.tagged |= await catalogue.contents(repository, tags[repository.name])
    deletions = sweep.plan()[0] if dry_run else await sweep.run(repositories)
    own = {name for each in old for name in (*each.public, *each.staged)}
    return sorted(str(name) for each in deletions for name in each.names if name in own)


async def _mend_aliases(registries: Registries, layout: Layout) -> None:
    """Finishes the repair of a prune that was killed while it raced with a promotion."""
    # Docker Hub deletes tags and no images, and counts each read.
    slots = [slot for slot in layout.slots if slot.repository.registry != DOCKER_HUB]
    for slot in slots if layout.given_staging else ():
        for alias in (slot.at(layout.names.nightly), slot.at(layout.names.latest)):
            try:
                if (index := await registries.fetch(alias)) and BuildOrigin.of(index):
                    await restore(registries, layout.staging, slot.repository, index)
            except DamagedImageError:
                _log.warning("warning: %s lacks an image. Stage and promote it again.", alias)


async def _old(
    registries: Registries, layout: Layout, retention: Retention, tags: Mapping[str, list[str]]
) -> list[_Nightly]:
    """A variant's old nightlies. Docker Hub counts each read, so a kept one costs only one."""
    named: dict[str, list[Reference]] = defaultdict(list)
    for slot in layout.slots:
        for tag in tags[slot.repository.name]:
            if commit := slot.commit_in(layout.names, tag):
                named[commit].append(slot.repository.tagged(tag))

    async def ours(commit: str, place: Reference) -> tuple[BuildOrigin, str] | None:
        manifest = await registries.fetch(place)
        origin = BuildOrigin.of(manifest)
        if manifest and origin and (origin.commit, origin.variant) == (commit, layout.variant):
            return origin, manifest.digest
        return None

    async def first_origin(commit: str) -> BuildOrigin | None:
        for place in named[commit]:
            if found := await ours(commit, place):
                return found[0]
        return None

    def name_of(commit: str) -> str:
        return layout.names.commit.replace("{commit}", commit)

    async def nightly(commit: str) -> _Nightly:
        version = origins[commit].version
        release = Promoted.release(version, layout).name
        aliases = [slot.at(layout.names.nightly) for slot in layout.slots]
        releases = {slot.at(name_of(commit)): slot.at(release) for slot in layout.slots}
        old = _Nightly({}, {}, aliases, {})
        for place in named[commit]:
            if found := await ours(commit, place):
                old.public[place], old.releases[place] = found[1], releases[place]
        for place in (name for name in layout.all_staged(commit) if name.tag in tags[name.name]):
            # The commit may have been staged again since, as a release.
            if (found := await ours(commit, place)) and found[0].version == version:
                old.staged[place] = found[1]
        return old

    origins = {origin.commit: origin for origin in await each(first_origin, named) if origin}
    unfinished = {c for c in origins if layout.slots[0].at(name_of(c)) not in named[c]}
    return await each(nightly, retention.old(sorted(origins, key=origins.__getitem__), unfinished))
