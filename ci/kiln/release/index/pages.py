"""Renders a view's pages in the simple repository API, as HTML and JSON, and writes them.

Pages are written in an order in which a reader finds a whole build at any moment.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any
from urllib.parse import quote

from kiln.errors import InputError
from kiln.release.index.storage import IndexStorage, update
from kiln.release.index.view import NIGHTLY, IndexFile, Place, View

FLAT = "wheels.html"
_API = "1.1"
_STAMP = re.compile(rb"kiln-stamp ([a-z0-9._-]+) ([0-9]+)")
_AT_ONCE = 8

Pages = dict[str, bytes]


@dataclass(frozen=True)
class PageStamp:
    """A page's variant and serial number. A publisher never replaces a higher-numbered page."""

    variant: str
    number: int

    @classmethod
    def of(cls, page: bytes) -> "PageStamp | None":
        found = _STAMP.search(page)
        return cls(found[1].decode(), int(found[2])) if found else None

    def __str__(self) -> str:
        return f"kiln-stamp {self.variant} {self.number}"


def write_pages(storage: IndexStorage, place: Place, view: View) -> None:
    """Brings a view's pages up to date with its record.

    While a view moves, its base wheels' pages list the old and the new wheels, and the engine's
    pins choose between them. So the write of the engine's page is the whole switch.
    """
    projects = {file.project for file in view.files}
    top_level = {name for build in view.builds for name in build.top_level}
    moving, settled = (PageStamp(place.variant, 2 * view.serial + step) for step in (0, 1))
    now = list(view.files)
    if view.earlier:
        _write(
            storage,
            _project_pages(place, view, projects - top_level, [*view.earlier, *now], moving),
        )
    else:
        _write(storage, _project_pages(place, view, projects - top_level, now, settled))
    _write(storage, _project_pages(place, view, top_level, now, settled))
    _write(storage, _listings(place, view, settled))
    if view.earlier:
        _write(storage, _project_pages(place, view, projects - top_level, now, settled))
        # If the view has moved again, it may need these pages once more.
        if place.read(storage) == view:
            gone = {file.project for file in view.earlier} - projects
            _remove(storage, _project_pages(place, view, gone, [], settled), settled)
            if place.name == NIGHTLY and place.top not in _folders(place, view):
                _remove(storage, _former_default_pages(place, view, settled), settled)
        place.change(storage, partial(_settle, view))


def check_free(storage: IndexStorage, place: Place, view: View) -> None:
    """Refuse, before any write, to replace a page that is not kiln's."""

    def check(name: str) -> None:
        if held := storage.read(name):
            _stamp_of(storage, name, held.content)

    _each(check, _all_pages(place, view))


def erase_pages(storage: IndexStorage, place: Place, view: View) -> None:
    """Deletes a view's pages. The engine's go first, as it needs its base wheels' pages."""
    top_level = {name for build in view.builds for name in build.top_level}
    stamp = PageStamp(place.variant, 2 * view.serial + 1)
    _remove(
        storage,
        _project_pages(place, view, top_level, [], stamp) | _listings(place, view, stamp),
        stamp,
    )
    _remove(storage, _all_pages(place, view), stamp)


def project(folder: str, name: str, files: Collection[IndexFile], stamp: PageStamp) -> Pages:
    here = f"{folder}{name}/"
    entries = [
        {
            "filename": file.name,
            "url": _link(here, file),
            "hashes": {"sha256": file.sha256},
            "size": file.size,
            "requires-python": file.requires_python,
            "core-metadata": {"sha256": file.metadata_sha256},
        }
        for file in _in_order(files)
    ]
    versions = sorted({file.version for file in files})
    return {
        f"{here}index.html": _html(name, _anchors(here, files), stamp),
        f"{here}index.json": _json({"name": name, "versions": versions, "files": entries}, stamp),
    }


def listing(folder: str, files: Collection[IndexFile], stamp: PageStamp) -> Pages:
    """The list of projects, and one page of all files for --find-links."""
    names = sorted({file.project for file in files})
    anchors = [f'<a href="{name}/">{name}</a>' for name in names]
    return {
        folder + FLAT: _html("Wheels", _anchors(folder, files), stamp),
        f"{folder}index.html": _html("Projects", anchors, stamp),
        f"{folder}index.json": _json({"projects": [{"name": name} for name in names]}, stamp),
    }


def _in_order(files: Collection[IndexFile]) -> list[IndexFile]:
    # Of two files with one name, the later one in `files` stays.
    return [file for _, file in sorted({file.name: file for file in files}.items())]


def _link(folder: str, file: IndexFile) -> str:
    # S3 would read a bare + as a space.
    return quote(posixpath.relpath(f"/{file.path}", f"/{folder}"))


def _anchors(folder: str, files: Collection[IndexFile]) -> list[str]:
    anchors = []
    for file in _in_order(files):
        attributes = {
            "href": f"{_link(folder, file)}#sha256={file.sha256}",
            "data-requires-python": file.requires_python,
            "data-core-metadata": f"sha256={file.metadata_sha256}",
            # The attribute's name before PEP 714.
            "data-dist-info-metadata": f"sha256={file.metadata_sha256}",
        }
        text = " ".join(f'{key}="{escape(value)}"' for key, value in attributes.items() if value)
        anchors.append(f"<a {text}>{escape(file.name)}</a>")
    return anchors


def _html(title: str, anchors: list[str], stamp: PageStamp) -> bytes:
    lines = [
        "<!DOCTYPE html>",
        '<html><head><meta charset="utf-8">',
        f'<meta name="pypi:repository-version" content="{_API}">',
        f'<meta name="generator" content="{stamp}">',
        f"<title>{escape(title)}</title></head><body>",
        *(f"{anchor}<br>" for anchor in anchors),
        "</body></html>\n",
    ]
    return "\n".join(lines).encode()


def _json(body: dict[str, Any], stamp: PageStamp) -> bytes:
    meta = {"api-version": _API, "_generator": str(stamp)}
    return json.dumps({"meta": meta, **body}, indent=1).encode()


def _former_default_pages(place: Place, view: View, stamp: PageStamp) -> Pages:
    """The pages that a former default variant has left at the top, whose wheels will be pruned."""
    made = listing(place.top, [], stamp)
    for name in {file.project for file in (*view.earlier, *view.files)} - {place.variant}:
        made |= project(place.top, name, [], stamp)
    return made


def _settle(rendered: View, view: View | None) -> View:
    view = view or rendered
    return view.model_copy(update={"earlier": ()}) if view.serial == rendered.serial else view


def _folders(place: Place, view: View) -> list[str]:
    is_default = any(build.is_default for build in view.builds)
    return [place.folder, place.top] if is_default else [place.folder]


def _project_pages(
    place: Place, view: View, names: Iterable[str], files: list[IndexFile], stamp: PageStamp
) -> Pages:
    made: Pages = {}
    for name in sorted(names):
        own = [file for file in files if file.project == name]
        for folder in _folders(place, view):
            made |= project(folder, name, own, stamp)
    return made


def _listings(place: Place, view: View, stamp: PageStamp) -> Pages:
    made = (listing(folder, view.files, stamp) for folder in _folders(place, view))
    return {name: content for each in made for name, content in each.items()}


def _all_pages(place: Place, view: View) -> Pages:
    stamp, projects = PageStamp(place.variant, 0), {file.project for file in view.files}
    return _project_pages(place, view, projects, [], stamp) | _listings(place, view, stamp)


def _with_folder_pages(storage: IndexStorage, made: Pages) -> Iterator[tuple[str, bytes]]:
    for name, content in made.items():
        yield name, content
        if name.endswith("/index.html") and storage.needs_folder_pages:
            yield name.removesuffix("index.html"), content


def _write(storage: IndexStorage, made: Pages) -> None:
    contents = dict(_with_folder_pages(storage, made))

    def newer(name: str, held: bytes | None) -> bytes:
        ours, theirs = PageStamp.of(contents[name]), _stamp_of(storage, name, held or b"")
        assert ours is not None
        if held and theirs and theirs.variant == ours.variant and theirs.number > ours.number:
            return held
        return contents[name]

    _each(lambda name: update(storage, name, partial(newer, name)), contents)


def _remove(storage: IndexStorage, made: Pages, newest: PageStamp) -> None:
    """Deletes pages, except those that were written after `newest`."""

    def remove(name: str) -> None:
        # At the top, another variant may have become the default since.
        stamp = PageStamp.of(held.content) if (held := storage.read(name)) else None
        if stamp and stamp.variant == newest.variant and stamp.number <= newest.number:
            storage.delete(name, held)

    _each(remove, dict(_with_folder_pages(storage, made)))


def _stamp_of(storage: IndexStorage, name: str, content: bytes) -> PageStamp | None:
    if content and PageStamp.of(content) is None:
        raise InputError(
            f"{name} in {storage.location} is a page that kiln did not write",
            "Move it away, or publish to another folder.",
        )
    return PageStamp.of(content)


def _each(action: Callable[[str], object], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(action, names))
