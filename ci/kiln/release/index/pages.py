"""The pages of the simple repository API, as HTML and as JSON."""

import json
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from html import escape
from typing import Any
from urllib.parse import quote

from kiln.release.index.view import File

FLAT = "wheels.html"

_API = "1.1"
_STAMP = re.compile(rb"kiln-stamp ([a-z0-9._-]+) ([0-9]+)")

Pages = dict[str, bytes]


@dataclass(frozen=True)
class Stamp:
    """In each page. A publisher never replaces a page whose stamp is higher than its own."""

    variant: str
    number: int

    @classmethod
    def of(cls, page: bytes) -> "Stamp | None":
        found = _STAMP.search(page)
        return cls(found[1].decode(), int(found[2])) if found else None

    def __str__(self) -> str:
        return f"kiln-stamp {self.variant} {self.number}"


def project(folder: str, name: str, files: Collection[File], stamp: Stamp) -> Pages:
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


def listing(folder: str, files: Collection[File], stamp: Stamp) -> Pages:
    """The list of projects, and one page of all files for --find-links."""
    names = sorted({file.project for file in files})
    anchors = [f'<a href="{name}/">{name}</a>' for name in names]
    return {
        folder + FLAT: _html("Wheels", _anchors(folder, files), stamp),
        f"{folder}index.html": _html("Projects", anchors, stamp),
        f"{folder}index.json": _json({"projects": [{"name": name} for name in names]}, stamp),
    }


def _in_order(files: Collection[File]) -> list[File]:
    # Of two files with one name, the later one in `files` stays.
    return [file for _, file in sorted({file.name: file for file in files}.items())]


def _link(folder: str, file: File) -> str:
    # S3 would read a bare + as a space.
    return quote(posixpath.relpath(f"/{file.path}", f"/{folder}"))


def _anchors(folder: str, files: Collection[File]) -> list[str]:
    anchors = []
    for file in _in_order(files):
        attributes = {
            "href": f"{_link(folder, file)}#sha256={file.sha256}",
            "data-requires-python": file.requires_python,
            "data-core-metadata": f"sha256={file.metadata_sha256}",
            # Its name before PEP 714.
            "data-dist-info-metadata": f"sha256={file.metadata_sha256}",
        }
        text = " ".join(f'{key}="{escape(value)}"' for key, value in attributes.items() if value)
        anchors.append(f"<a {text}>{escape(file.name)}</a>")
    return anchors


def _html(title: str, anchors: list[str], stamp: Stamp) -> bytes:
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


def _json(body: dict[str, Any], stamp: Stamp) -> bytes:
    meta = {"api-version": _API, "_generator": str(stamp)}
    return json.dumps({"meta": meta, **body}, indent=1).encode()
