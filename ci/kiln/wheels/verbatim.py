"""A build gets placeholders for its verbatim files. The real files replace them in the wheel."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from zipfile import ZipFile

from kiln.errors import KilnError
from kiln.wheels.rewrite import rewrite

PLACEHOLDER_MARK = "kiln: this file is verbatim, so the build cannot read it"


def placeholder(name: str) -> bytes:
    """What a build finds in place of a verbatim file. It names the file, and fails if imported."""
    return f"raise RuntimeError({json.dumps(f'{PLACEHOLDER_MARK}: {name}')})\n".encode()


def check_unstamped(unstamped: Path, names: Collection[str]) -> None:
    """Refuse a build that did anything with a placeholder but copy it."""
    with ZipFile(unstamped) as archive:
        copies = dict(_copies(archive, names))
        for member in archive.namelist():
            if member not in copies and _is_marked(archive, member):
                raise KilnError(
                    f"{member} of {unstamped.name} was made from a verbatim file, "
                    "and is no plain copy",
                    'Take that file out of the source\'s `verbatim`, with a pattern like "!FILE".',
                )


def fill(unstamped: Path, folder: Path, names: Collection[str], target: Path) -> set[str]:
    """Put the files of `folder` wherever the build put their placeholders, and return where."""
    with ZipFile(unstamped) as archive:
        real = {member: (folder / name).read_bytes() for member, name in _copies(archive, names)}
    rewrite(unstamped, real, target)
    return set(real)


def _copies(archive: ZipFile, names: Collection[str]) -> Iterator[tuple[str, str]]:
    by_content = {placeholder(name): name for name in names}
    sizes = {len(content) for content in by_content}
    for member in archive.infolist():
        if member.file_size in sizes and (name := by_content.get(archive.read(member))):
            yield member.filename, name


def _is_marked(archive: ZipFile, member: str) -> bool:
    mark, window = PLACEHOLDER_MARK.encode(), b""
    with archive.open(member) as stream:
        while chunk := stream.read(1 << 20):
            window = window[-len(mark) :] + chunk
            if mark in window:
                return True
    return False
