"""Deletes the images of old nightlies, without taking anything that a kept tag needs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kiln.oci.attachments import KINDS, place_of
from kiln.oci.catalogue import Catalogue, Tagged
from kiln.oci.reference import Reference
from kiln.oci.refusals import KeptError
from kiln.oci.registry import Registries
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.retention import Retention, Retentions
from kiln.tasks import each

_log = logging.getLogger(__name__)

# A manifest, as its repository's name and its digest.
_Held = tuple[str, str]


@dataclass
class _Nightly:
    # In the order of the slots.
    public: list[Reference]
    staged: list[Reference]


async def prune_images(
    catalogue: Catalogue,
    layouts: Sequence[Layout],
    retentions: Retentions,
    *,
    dry_run: bool = False,
) -> list[str]:
    """Returns the names that went."""
    repositories = {slot.repository for layout in layouts for slot in layout.slots}
    repositories |= {each.staging for each in layouts if each.slots and each.given_staging}
    tags = {repository.name: await catalogue.tags(repository) for repository in repositories}
    old = [
        nightly
        for layout in layouts
        if layout.slots
        for nightly in await _old(catalogue.registries, layout, retentions(layout.variant), tags)
    ]
    if not old:
        return []
    tagged: dict[Reference, Tagged] = {}
    for repository in repositories:
        tagged |= await catalogue.contents(repository, tags[repository.name])

    def reach(names: Iterable[Reference]) -> set[_Held]:
        return {(n.name, digest) for n in names for digest in (tagged[n].digest, *tagged[n].parts)}

    def is_among(name: Reference, held: set[_Held]) -> bool:
        return name in tagged and (name.name, tagged[name].digest) in held

    needed = reach(tagged.keys() - {name for each in old for name in (*each.public, *each.staged)})
    old = [each for each in old if not any(is_among(name, needed) for name in each.public)]
    # The first slot goes last, so that a prune which was killed finds the rest again.
    doomed = [name for each in old for name in (*each.staged, *reversed(each.public))]
    needed = reach(tagged.keys() - set(doomed))
    doomed = [name for name in doomed if name in tagged and not is_among(name, needed)]
    if dry_run:
        return sorted(map(str, doomed))
    # Attachments go first, as nothing would refer to them afterwards.
    beside = [
        place
        for repository, digest in sorted(reach(doomed) - needed)
        for kind in KINDS
        if (place := place_of(Reference.parse(repository), digest, kind)) in tagged
    ]
    needed = reach(tagged.keys() - {*beside, *doomed})
    kept = await _delete(catalogue, {name: tagged[name] for name in (*beside, *doomed)}, needed)
    return sorted(str(name) for name in doomed if name not in kept)


async def _old(
    registries: Registries, layout: Layout, retention: Retention, tags: Mapping[str, list[str]]
) -> list[_Nightly]:
    """Of a nightly that stays, one manifest is read, since Docker Hub counts each as a pull."""
    named: dict[str, list[Reference]] = defaultdict(list)
    for slot in layout.slots:
        for tag in tags[slot.repository.name]:
            if commit := slot.commit_in(layout.names, tag):
                named[commit].append(slot.repository.tagged(tag))

    async def origin_of(commit: str, place: Reference) -> Origin | None:
        origin = Origin.of(await registries.fetch(place))
        is_ours = origin and (origin.commit, origin.variant) == (commit, layout.variant)
        return origin if is_ours else None

    async def first_origin(commit: str) -> Origin | None:
        for place in named[commit]:
            if origin := await origin_of(commit, place):
                return origin
        return None

    async def nightly(commit: str) -> _Nightly:
        found = _Nightly([place for place in named[commit] if await origin_of(commit, place)], [])
        for place in layout.all_staged(commit):
            if place.tag in tags[place.name]:
                staged = Origin.of(await registries.fetch(place))
                # The commit may have been staged again since, as a release.
                if staged and staged.version == origins[commit].version:
                    found.staged.append(place)
        return found

    origins = {origin.commit: origin for origin in await each(first_origin, named) if origin}
    unfinished = {
        commit
        for commit in origins
        if layout.slots[0].at(layout.names.commit.replace("{commit}", commit)) not in named[commit]
    }
    return await each(nightly, retention.old(sorted(origins, key=origins.__getitem__), unfinished))


async def _delete(
    catalogue: Catalogue, doomed: dict[Reference, Tagged], needed: set[_Held]
) -> set[Reference]:
    """A child goes right after its last index, as registries keep it while one refers to it.

    Returns the names that the registry would not delete.
    """

    async def delete(repository: str, digest: str, names: Sequence[Reference] = ()) -> bool:
        try:
            await catalogue.delete(Reference.parse(repository), digest, [str(n.tag) for n in names])
        except KeptError as error:
            _log.warning("warning: %s", error.cause)
            return False
        return True

    indices: dict[_Held, list[Reference]] = defaultdict(list)
    for name, tagged in doomed.items():
        indices[name.name, tagged.digest].append(name)
    parents = Counter(
        (repository, part)
        for (repository, _), names in indices.items()
        for part in doomed[names[0]].parts
    )
    kept: set[Reference] = set()
    for (repository, digest), names in indices.items():
        if not await delete(repository, digest, names):
            kept.update(names)
            continue
        for part in doomed[names[0]].parts:
            parents[held := (repository, part)] -= 1
            if not parents[held] and held not in needed:
                await delete(repository, part)
    return kept
