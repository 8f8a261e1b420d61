"""Turns a frame, a wheel that was built from stand-ins for its verbatim files, into the wheel."""

from collections.abc import Collection, Iterator
from pathlib import Path
from zipfile import ZipFile

from kiln.errors import KilnError
from kiln.sources.tree import STAND_IN_MARK, stand_in
from kiln.wheels.rewrite import rewrite


def check_frame(frame: Path, names: Collection[str]) -> None:
    """Refuse a build that did anything with a stand-in but copy it."""
    with ZipFile(frame) as archive:
        copies = dict(_copies(archive, names))
        for member in archive.namelist():
            if member not in copies and _is_marked(archive, member):
                raise KilnError(
                    f"{member} of {frame.name} was made from a verbatim file, and is no plain copy",
                    'Take that file out of the source\'s `verbatim`, with a pattern like "!FILE".',
                )


def fill(frame: Path, folder: Path, names: Collection[str], target: Path) -> set[str]:
    """Put the files of `folder` wherever the build put their stand-ins, and return where."""
    with ZipFile(frame) as archive:
        real = {member: (folder / name).read_bytes() for member, name in _copies(archive, names)}
    rewrite(frame, real, target)
    return set(real)


def _copies(archive: ZipFile, names: Collection[str]) -> Iterator[tuple[str, str]]:
    by_content = {stand_in(name): name for name in names}
    sizes = {len(content) for content in by_content}
    for member in archive.infolist():
        if member.file_size in sizes and (name := by_content.get(archive.read(member))):
            yield member.filename, name


def _is_marked(archive: ZipFile, member: str) -> bool:
    mark, window = STAND_IN_MARK.encode(), b""
    with archive.open(member) as stream:
        while chunk := stream.read(1 << 20):
            window = window[-len(mark) :] + chunk
            if mark in window:
                return True
    return False
