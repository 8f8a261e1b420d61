"""Pins a requirements file and its includes to a set of wheels. Other lines stay as they are."""

import codecs
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.files import sha256_file
from kiln.wheels.pins import Pinner, parse

# A line and its continuation lines. pip does not continue a comment.
_ENTRY = re.compile(r"(?:(?![ \t]*#).*\\\n)*.*\n")
_COMMENT = re.compile(r"(?:^|\s+)#.*")
_URL = re.compile(r"(?:(?:-e|--editable)[\s=]*)?[a-z][a-z0-9+]*://", re.IGNORECASE)
_WHEEL = re.compile(r"(?:^|/)([\w.]+)-[^/\s]+\.whl(?:[#?]\S*)?$")
_EGG = re.compile(r"[#&]egg=([^&\s;]+)")


_INCLUDE = re.compile(r"(?:-([rc])\s*|--(r)equirement[\s=]+|--(c)onstraint[\s=]+)(.+)")
_MOST_FILES = 1000


def read(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it is not UTF-8 or UTF-16"
        raise InputError(f"{path} cannot be read: {problem}", "Name a requirements file.") from None
    return "".join(f"{line}\n" for line in text.splitlines())


def is_direct(wanted: str) -> bool:
    return bool(_URL.match(wanted) or getattr(parse(wanted), "url", None))


def pin_file(text: str, pinner: Pinner, *, release: bool, hashed: bool = False) -> Iterator[str]:
    listed = _entries(text)
    # One hash in any file makes pip ask for a hash of everything.
    hashed = hashed or any("--hash" in options for _, _, options, _ in listed)

    if hashed and pinner.public:
        raise InputError(
            "the file has hashes, and those of the public wheels are not known here",
            "Pin the file that it was compiled from, and compile that again.",
        )

    def line(pin: str) -> str:
        wheel = pinner.wheels[re.split(r"[\[=]", pin)[0]]
        return f"{pin} --hash=sha256:{sha256_file(wheel)}" if hashed else pin

    for entry, wanted, _, comment in listed:
        if pin := pinner.pin(_project_in(wanted)):
            yield f"{line(pin)}{comment}\n"
        elif release and is_direct(wanted):
            raise KilnError(
                f"a release cannot require a direct URL: {entry.strip()}",
                "Require a version of it, or build it as a component.",
            )
        else:
            yield entry
    yield from (f"{line(pin)}\n" for pin in pinner.others())


def pin_with_includes(path: Path, pinner: Pinner, *, release: bool) -> str:
    """The pinned text of a file. An included file that must change is inlined into it."""
    reader = _Includes(pinner, release)
    text = reader.text(path, ())
    return "".join(pin_file(text, pinner, release=release, hashed=reader.hashed))


def _entries(text: str) -> list[tuple[str, str, str, str]]:
    """For each entry of a file: its text as written, its requirement, options and comment."""
    found = [(entry, *_split(entry)) for entry in _ENTRY.findall(text.removesuffix("\\\n") + "\n")]
    while found and not found[-1][0].strip():
        found.pop()
    return found


def _project_in(wanted: str) -> str:
    """The requirement, with its project's name in place of an address that only implies one."""
    place, *marker = wanted.split("; ", 1)
    named = _EGG.search(place) or _WHEEL.search(place.rstrip())
    is_implied = named and not getattr(parse(wanted), "url", None)
    return "; ".join([named[1], *marker]) if named and is_implied else wanted


def _split(entry: str) -> tuple[str, str, str]:
    """The requirement, its options, and its comment."""
    joined = entry.replace("\\\n", "").rstrip()
    code = _COMMENT.sub("", joined)
    wanted, *options = re.split(r"\s+(?=--[a-z])", code.strip(), maxsplit=1)
    return wanted, "".join(options), joined[len(code) :]


class _Includes:
    """Reads a requirements file and follows its -r and -c lines, as pip would."""

    def __init__(self, pinner: Pinner, release: bool) -> None:
        self._pinner, self._release, self._files = pinner, release, 0
        self.hashed = False

    def text(self, path: Path, above: tuple[Path, ...]) -> str:
        self._files += 1
        if path.resolve() in above or self._files > _MOST_FILES:
            raise InputError(
                f"{path} includes itself, or is included too often", "Remove a -r line."
            )
        return "".join(self._expand(path, (*above, path.resolve())))

    def _expand(self, path: Path, above: tuple[Path, ...]) -> Iterator[str]:
        entries = _entries(read(path))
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
                # The output replaces the top file, so the path must be relative to that.
                moved = os.path.relpath(file, above[0].parent)
                yield entry if len(above) == 1 else f"-{kind} {shlex.quote(moved)}\n"

    def _is_changed(self, text: str, file: Path, *, is_constraints: bool) -> bool:
        is_changed = False
        for _, wanted, _, _ in _entries(text):
            if is_constraints and self._pinner.excludes(wanted):
                raise KilnError(
                    f"{file} has the constraint {wanted}, which the built wheel does not meet",
                    "pip would refuse the two together. Change or remove that line.",
                )
            is_url = self._release and is_direct(wanted)
            is_changed |= is_url or self._pinner.has(_project_in(wanted))
        return is_changed and not is_constraints
