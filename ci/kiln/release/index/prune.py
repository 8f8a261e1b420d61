"""Deletes the wheels of old nightlies, unless a view still shows them.

A prune may stall at any point while a publisher runs, and neither waits for the other:

- A prune first marks a nightly's record as `pruned`. That write is conditional, so it fails if a
  publisher has changed the record since the prune judged it.
- A prune retires a wheel's path, then reads every view, and deletes the wheel if none has it.
  A publisher claims a path in its view, then reads the retired paths, and takes another if its
  own is among them. So at least one of the two sees the other's write.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from packaging.version import Version
from pydantic import TypeAdapter, ValidationError

from kiln.release.channel import Retentions
from kiln.release.index import pages
from kiln.release.index.storage import IndexStorage, update
from kiln.release.index.view import NIGHTLY, RECORD, Place, View, damaged, forward

_RETIRED = "_pruned.json"


class Retired:
    """The paths that a prune may delete at any time. No publisher uses one again."""

    def __init__(self, storage: IndexStorage, adding: Iterable[str] = ()) -> None:
        def parse(content: bytes | None) -> set[str]:
            try:
                return TypeAdapter(set[str]).validate_json(content or b"[]")
            except ValidationError:
                raise damaged(storage, _RETIRED) from None

        def extend(content: bytes | None) -> bytes:
            return json.dumps(sorted(parse(content) | added)).encode()

        if added := set(map(self._hash, adding)):
            self._hashes = parse(update(storage, _RETIRED, extend))
        else:
            self._hashes = parse(held.content if (held := storage.read(_RETIRED)) else None)

    def __contains__(self, path: str) -> bool:
        return self._hash(path) in self._hashes

    @staticmethod
    def _hash(path: str) -> str:
        """A short hash of a path, which keeps the ever-growing list small."""
        return hashlib.sha256(path.encode()).hexdigest()[:16]


def prune_wheels(
    storage: IndexStorage,
    retentions: Retentions,
    variants: Sequence[str] = (),
    *,
    dry_run: bool = False,
) -> list[str]:
    """Prunes these variants, or all, and finishes any killed prune. Returns the deleted folders."""
    names = storage.names()
    views = _views(storage, names)
    old = _old(views, names, retentions, variants)
    places = list(dict.fromkeys([*old, *(place for place in views if views[place].pruned)]))
    if not dry_run and (places or _unused(names, Retired(storage), views.values())):
        for place in old:
            place.replace(storage, views[place], views[place].model_copy(update={"pruned": True}))
        deleted = _delete_marked(storage)
        places = [place for place in places if place in deleted]
    return [f"{storage.location}/{place.folder}" for place in places]


def reopen(storage: IndexStorage, place: Place, view: View) -> None:
    """Empties a view that a prune has marked, so that its commit can be published again."""
    pages.erase_pages(storage, place, view)
    Retired(storage, view.paths)
    place.replace(storage, view, View(serial=view.serial, builds=()))


def _old(
    views: Mapping[Place, View],
    times: Mapping[str, float],
    retentions: Retentions,
    variants: Sequence[str],
) -> list[Place]:
    shown = {
        Place(file.commit, place.variant)
        for place, view in views.items()
        for file in (*view.files, *view.earlier)
        if file.commit != place.name
    }

    def is_wanted(place: Place) -> bool:
        """Whether a channel shows it, or its publisher is about to move one to it."""
        view, channel = views[place], views.get(Place(NIGHTLY, place.variant))
        is_next = view.shipped and any(
            channel is None
            or (each.versions_beside(channel.builds[0]) and forward(channel, each) != channel)
            for each in view.builds
        )
        return place in shown or view.released or is_next

    found = []
    for variant in variants or sorted({place.variant for place in views}):
        own = (place for place in views if place.variant == variant)
        nightlies = [place for place in own if views[place].nightly and not views[place].pruned]
        nightlies.sort(key=lambda place: (_version(views[place]), times[place.folder + RECORD]))
        unfinished = {place.name for place in nightlies if not views[place].shipped}
        old = retentions(variant).old([place.name for place in nightlies], unfinished)
        found += [Place(name, variant) for name in old]
    return [place for place in found if not is_wanted(place)]


def _delete_marked(storage: IndexStorage) -> list[Place]:
    """Deletes pages, then wheels, then records, so that the next prune finds what a kill left."""

    def kept(views: Mapping[Place, View]) -> list[View]:
        return [view for place, view in views.items() if marked.get(place) != view]

    views = _views(storage, storage.names())
    marked = {place: view for place, view in views.items() if view.pruned}
    for place, view in marked.items():
        pages.erase_pages(storage, place, view)
    # Commits and variants share a wheel that has the same bytes in both.
    retired = Retired(storage, _paths(marked.values()) - _paths(kept(views)))
    names = storage.names()
    for name in _unused(names, retired, kept(_views(storage, names))):
        storage.delete(name)
    deleted = []
    for place, view in marked.items():
        place.replace(storage, view, None)
        if (now := place.read(storage)) is None:
            deleted.append(place)
        elif now.builds and not now.pruned:
            # The view was published again. A server without conditional deletes may have lost its
            # pages.
            pages.write_pages(storage, place, now)
    return deleted


def _unused(names: Iterable[str], retired: Retired, views: Iterable[View]) -> list[str]:
    """The retired wheels that none of these views has, and their metadata."""
    needed, paths = _paths(views), {name: name.removesuffix(".metadata") for name in names}
    return [name for name, path in paths.items() if path in retired and path not in needed]


def _paths(views: Iterable[View]) -> set[str]:
    return {path for view in views for path in view.paths}


def _views(storage: IndexStorage, names: Iterable[str]) -> dict[Place, View]:
    places = [
        Place(*name.removesuffix(f"/{RECORD}").rpartition("/")[::2])
        for name in names
        if name.endswith(f"/{RECORD}") and name.count("/") <= 2
    ]
    with ThreadPoolExecutor(8) as pool:
        found = zip(places, pool.map(partial(Place.read, storage=storage), places), strict=True)
        return {place: view for place, view in found if view}


def _version(view: View) -> list[Version]:
    return max(build.versions_beside(build) for build in view.builds)
