"""Brings a view's pages up to its record, so that a reader finds a whole build at any moment."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kiln.errors import InputError
from kiln.release.index import pages
from kiln.release.index.pages import Pages, Stamp
from kiln.release.index.storage import IndexStorage, update
from kiln.release.index.view import NIGHTLY, File, Place, View

_AT_ONCE = 8


def render(storage: IndexStorage, place: Place, view: View) -> None:
    """While a view moves, its base wheels' pages list the old and the new, and the engine's pins
    choose between them. So the write of the engine's page is the whole switch."""
    projects = {file.project for file in view.files}
    top_level = {name for build in view.builds for name in build.top_level}
    moving, settled = (Stamp(place.variant, 2 * view.serial + step) for step in (0, 1))
    now = list(view.files)
    if view.earlier:
        _write(storage, _of(place, view, projects - top_level, [*view.earlier, *now], moving))
    else:
        _write(storage, _of(place, view, projects - top_level, now, settled))
    _write(storage, _of(place, view, top_level, now, settled))
    _write(storage, _listings(place, view, settled))
    if view.earlier:
        _write(storage, _of(place, view, projects - top_level, now, settled))
        # Only a view that has not moved again is sure to be rid of these.
        if place.read(storage) == view:
            gone = {file.project for file in view.earlier} - projects
            _remove(storage, _of(place, view, gone, [], settled), settled)
            if place.name == NIGHTLY and place.top not in _folders(place, view):
                _remove(storage, _of_the_default(place, view, settled), settled)
        place.change(storage, partial(_settle, view))


def check_free(storage: IndexStorage, place: Place, view: View) -> None:
    """Refuse, before any write, to replace a page that is not kiln's."""

    def check(name: str) -> None:
        if held := storage.read(name):
            _stamp_of(storage, name, held.content)

    _each(check, _all(place, view))


def erase(storage: IndexStorage, place: Place, view: View) -> None:
    """The engine's pages go first, so that nobody finds it without its base wheels."""
    top_level = {name for build in view.builds for name in build.top_level}
    stamp = Stamp(place.variant, 2 * view.serial + 1)
    _remove(storage, _of(place, view, top_level, [], stamp) | _listings(place, view, stamp), stamp)
    _remove(storage, _all(place, view), stamp)


def _of_the_default(place: Place, view: View, stamp: Stamp) -> Pages:
    """The pages that a former default variant has left at the top, whose wheels will be pruned."""
    made = pages.listing(place.top, [], stamp)
    for name in {file.project for file in (*view.earlier, *view.files)} - {place.variant}:
        made |= pages.project(place.top, name, [], stamp)
    return made


def _settle(rendered: View, view: View | None) -> View:
    view = view or rendered
    return view.model_copy(update={"earlier": ()}) if view.serial == rendered.serial else view


def _folders(place: Place, view: View) -> list[str]:
    is_default = any(build.is_default for build in view.builds)
    return [place.folder, place.top] if is_default else [place.folder]


def _of(place: Place, view: View, names: Iterable[str], files: list[File], stamp: Stamp) -> Pages:
    made: Pages = {}
    for name in sorted(names):
        own = [file for file in files if file.project == name]
        for folder in _folders(place, view):
            made |= pages.project(folder, name, own, stamp)
    return made


def _listings(place: Place, view: View, stamp: Stamp) -> Pages:
    made = (pages.listing(folder, view.files, stamp) for folder in _folders(place, view))
    return {name: content for each in made for name, content in each.items()}


def _all(place: Place, view: View) -> Pages:
    stamp, projects = Stamp(place.variant, 0), {file.project for file in view.files}
    return _of(place, view, projects, [], stamp) | _listings(place, view, stamp)


def _with_folder_pages(storage: IndexStorage, made: Pages) -> Iterator[tuple[str, bytes]]:
    for name, content in made.items():
        yield name, content
        if name.endswith("/index.html") and storage.needs_folder_pages:
            yield name.removesuffix("index.html"), content


def _write(storage: IndexStorage, made: Pages) -> None:
    contents = dict(_with_folder_pages(storage, made))

    def newer(name: str, held: bytes | None) -> bytes:
        ours, theirs = Stamp.of(contents[name]), _stamp_of(storage, name, held or b"")
        assert ours is not None
        if held and theirs and theirs.variant == ours.variant and theirs.number > ours.number:
            return held
        return contents[name]

    _each(lambda name: update(storage, name, partial(newer, name)), contents)


def _remove(storage: IndexStorage, made: Pages, newest: Stamp) -> None:
    """A page that was written after `newest` stays."""

    def remove(name: str) -> None:
        # At the top, another variant may have become the default since.
        stamp = Stamp.of(held.content) if (held := storage.read(name)) else None
        if stamp and stamp.variant == newest.variant and stamp.number <= newest.number:
            storage.delete(name, held)

    _each(remove, dict(_with_folder_pages(storage, made)))


def _stamp_of(storage: IndexStorage, name: str, content: bytes) -> Stamp | None:
    if content and Stamp.of(content) is None:
        raise InputError(
            f"{name} in {storage.location} is a page that kiln did not write",
            "Move it away, or publish to another folder.",
        )
    return Stamp.of(content)


def _each(action: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(action, names))
