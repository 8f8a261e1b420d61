"""Deletes the images of old nightlies, without taking anything that a kept tag needs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kiln.oci.attachments import KINDS, place_of
from kiln.oci.catalogue import Catalogue
from kiln.oci.manifests import INDEX_TYPES, Manifest
from kiln.oci.reference import Reference
from kiln.release.images.layout import Layout
from kiln.release.images.origin import Origin
from kiln.release.retention import Retention, Retentions
from kiln.tasks import each

# A manifest, as its repository's name and its digest.
_Held = tuple[str, str]


@dataclass
class _Nightly:
    origin: Origin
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
    places = [repo.tagged(tag) for repo in repositories for tag in await catalogue.tags(repo)]
    found = await each(catalogue.registries.fetch, places)
    tagged = {place: manifest for place, manifest in zip(places, found, strict=True) if manifest}

    async def needed_without(names: Iterable[Reference]) -> set[_Held]:
        return await _reach(catalogue, tagged, tagged.keys() - set(names))

    old = [
        n
        for layout in layouts
        if layout.slots
        for n in _old(layout, retentions(layout.variant), tagged)
    ]
    needed = await needed_without(name for each in old for name in (*each.public, *each.staged))
    old = [n for n in old if all((p.name, tagged[p].digest) not in needed for p in n.public)]
    # The first slot goes last, so that a prune which was killed finds the rest again.
    doomed = [name for each in old for name in (*each.staged, *reversed(each.public))]
    needed = await needed_without(doomed)
    doomed = [name for name in doomed if (name.name, tagged[name].digest) not in needed]
    if not dry_run:
        # Attachments go first, as nothing would refer to them afterwards.
        gone = await _reach(catalogue, tagged, doomed) - needed
        beside = [
            place
            for repository, digest in sorted(gone)
            for kind in KINDS
            if (place := place_of(Reference.parse(repository), digest, kind)) in tagged
        ]
        needed = await needed_without([*beside, *doomed])
        await _delete(catalogue, {name: tagged[name] for name in (*beside, *doomed)}, needed)
    return sorted(map(str, doomed))


def _old(layout: Layout, retention: Retention, tagged: dict[Reference, Manifest]) -> list[_Nightly]:
    nightlies: dict[str, _Nightly] = {}
    for slot in layout.slots:
        for place, manifest in tagged.items():
            if place.name != slot.repository.name:
                continue
            commit = slot.find(layout.names.commit, place.tag or "")
            origin = Origin.of(manifest) if commit else None
            if origin and (origin.commit, origin.variant) == (commit, layout.variant):
                staged = [name for name in layout.all_staged(origin.commit) if name in tagged]
                # The commit may have been staged again since, as a release.
                staged = [n for n in staged if _version(tagged[n]) == origin.version]
                entry = nightlies.setdefault(origin.commit, _Nightly(origin, [], staged))
                entry.public.append(place)
    commits = sorted(nightlies, key=lambda commit: nightlies[commit].origin)
    first = layout.slots[0]
    unfinished = {
        commit
        for commit in commits
        if first.at(layout.names.commit.replace("{commit}", commit)) not in tagged
    }
    return [nightlies[commit] for commit in retention.old(commits, unfinished)]


def _version(manifest: Manifest) -> object:
    return origin.version if (origin := Origin.of(manifest)) else None


async def _reach(
    catalogue: Catalogue, tagged: dict[Reference, Manifest], names: Collection[Reference]
) -> set[_Held]:
    reached: set[_Held] = set()
    due = [(name, tagged[name]) for name in names]
    while due:
        name, manifest = due.pop()
        reached.add((name.name, manifest.digest))
        for child in manifest.children:
            is_new = (name.name, child.digest) not in reached
            reached.add((name.name, child.digest))
            if is_new and child.mediaType in INDEX_TYPES:
                inner = await catalogue.registries.fetch(name.at(child.digest))
                due += [(name, inner)] if inner else []
    return reached


async def _delete(
    catalogue: Catalogue, doomed: dict[Reference, Manifest], needed: set[_Held]
) -> None:
    """A child goes right after its last index, as ECR keeps it while one refers to it."""
    indices: dict[_Held, list[Reference]] = {}
    for name, manifest in doomed.items():
        indices.setdefault((name.name, manifest.digest), []).append(name)
    parents = Counter(
        (repository, child.digest)
        for (repository, _), names in indices.items()
        for child in doomed[names[0]].children
    )
    for (repository, digest), names in indices.items():
        place = Reference.parse(repository)
        await catalogue.delete(place, digest, [name.tag or "" for name in names])
        for child in doomed[names[0]].children:
            parents[held := (repository, child.digest)] -= 1
            if not parents[held] and held not in needed:
                await catalogue.delete(place, child.digest, [])
