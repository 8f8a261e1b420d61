"""Deletes the wheels of old nightlies, unless a view still shows them."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from packaging.version import Version

from kiln.release.index import rendering
from kiln.release.index.storage import IndexStorage
from kiln.release.index.view import RECORD, Place, View
from kiln.release.retention import Retentions


def prune_wheels(
    storage: IndexStorage,
    retentions: Retentions,
    variants: Sequence[str] = (),
    *,
    dry_run: bool = False,
) -> list[str]:
    """Of these variants, or of all. Returns the folders that went."""
    views, times = _views(storage)
    shown = {
        Place(file.commit, place.variant)
        for place, view in views.items()
        for file in (*view.files, *view.earlier)
        if file.commit != place.name
    }
    doomed = []
    for variant in variants or sorted({place.variant for place in views}):
        nightlies = [p for p, view in views.items() if view.nightly and p.variant == variant]
        nightlies.sort(key=lambda place: (_version(views[place]), times[place]))
        unfinished = {place.name for place in nightlies if not views[place].shipped}
        old = retentions(variant).old([place.name for place in nightlies], unfinished)
        doomed += [Place(name, variant) for name in old if Place(name, variant) not in shown]
    if doomed and not dry_run:
        for place in doomed:
            rendering.erase(storage, place, views[place])
        # Read again, as a commit that was published meanwhile may share their wheels.
        kept = [view for place, view in _views(storage)[0].items() if place not in doomed]
        needed = {file.path for view in kept for file in (*view.files, *view.earlier)}
        for place in doomed:
            _delete(storage, place, views[place], needed)
    return [f"{storage.location}/{place.folder}" for place in doomed]


def _views(storage: IndexStorage) -> tuple[dict[Place, View], dict[Place, float]]:
    """Every view, and when it was written."""
    times = {
        Place(*name.removesuffix(f"/{RECORD}").rpartition("/")[::2]): time
        for name, time in storage.names().items()
        if name.endswith(f"/{RECORD}") and name.count("/") <= 2
    }
    with ThreadPoolExecutor(8) as pool:
        found = zip(times, pool.map(lambda place: place.read(storage), times), strict=True)
        return {place: view for place, view in found if view}, times


def _version(view: View) -> list[Version]:
    return max(build.versions_beside(build) for build in view.builds)


def _delete(storage: IndexStorage, place: Place, view: View, needed: Collection[str]) -> None:
    """The record goes last, so that a prune which was killed finds the rest again."""
    for file in view.files:
        # Commits and variants share a wheel that has the same bytes in both.
        if file.path not in needed:
            storage.delete(file.path)
            storage.delete(f"{file.path}.metadata")
    storage.delete(place.folder + RECORD)
