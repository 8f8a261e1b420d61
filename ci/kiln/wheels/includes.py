"""Pins a requirements file together with those that it includes, as pip would read them."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.wheels import requirements
from kiln.wheels.pins import Pinner

_INCLUDE = re.compile(r"(?:-([rc])\s*|--(r)equirement[\s=]+|--(c)onstraint[\s=]+)(.+)")
_MOST_FILES = 1000


def pinned(path: Path, pinner: Pinner, *, release: bool) -> str:
    """An included file that must change takes the place of its line, as only one is printed."""
    reader = _Reader(pinner, release)
    text = reader.text(path, ())
    return "".join(requirements.pinned(text, pinner, release=release, hashed=reader.hashed))


class _Reader:
    def __init__(self, pinner: Pinner, release: bool) -> None:
        self._pinner, self._release, self._files = pinner, release, 0
        self.hashed = False

    def text(self, path: Path, above: tuple[Path, ...]) -> str:
        self._files += 1
        if path.resolve() in above or self._files > _MOST_FILES:
            raise InputError(
                f"{path} includes itself, or is included too often", "Remove a -r line."
            )
        return "".join(self._entries(path, (*above, path.resolve())))

    def _entries(self, path: Path, above: tuple[Path, ...]) -> Iterator[str]:
        entries = requirements.entries(requirements.read(path))
        self.hashed |= any("--hash" in options for _, _, options, _ in entries)
        for entry, wanted, _, _ in entries:
            if not (found := _INCLUDE.fullmatch(wanted)):
                yield entry
                continue
            name, kind = found[4].strip("\"'"), found[1] or found[2] or found[3]
            if "://" in name or not (file := path.parent / name).is_file():
                self._pinner.warn(
                    f"{name}, which {path} includes, cannot be read and is not judged"
                )
                yield entry
            elif self._is_changed(
                inner := self.text(file, above), file, is_constraints=kind == "c"
            ):
                yield inner
            else:
                # The printed file takes the first one's place.
                moved = os.path.relpath(file, above[0].parent)
                yield entry if len(above) == 1 else f"-{kind} {shlex.quote(moved)}\n"

    def _is_changed(self, text: str, file: Path, *, is_constraints: bool) -> bool:
        is_changed = False
        for _, wanted, _, _ in requirements.entries(text):
            if is_constraints and self._pinner.excludes(wanted):
                raise KilnError(
                    f"{file} has the constraint {wanted}, which the built wheel does not meet",
                    "pip would refuse the two together. Change or remove that line.",
                )
            is_url = self._release and requirements.is_direct(wanted)
            is_changed |= is_url or self._pinner.has(requirements.project_in(wanted))
        return is_changed and not is_constraints
