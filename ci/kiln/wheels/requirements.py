"""Pins a requirements file. Every line that is not about one of the wheels stays as it is."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from kiln.errors import InputError, KilnError
from kiln.files import sha256_file
from kiln.wheels.pins import Pinner, parse

# A line with those that continue it. pip does not continue a comment.
_ENTRY = re.compile(r"(?:(?![ \t]*#).*\\\n)*.*\n")
_COMMENT = re.compile(r"(?:^|\s+)#.*")
_URL = re.compile(r"(?:(?:-e|--editable)[\s=]*)?[a-z][a-z0-9+]*://", re.IGNORECASE)
_WHEEL = re.compile(r"(?:^|/)([\w.]+)-[^/\s]+\.whl(?:[#?]\S*)?$")
_EGG = re.compile(r"[#&]egg=([^&\s;]+)")


def read(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it is not UTF-8 or UTF-16"
        raise InputError(f"{path} cannot be read: {problem}", "Name a requirements file.") from None
    return "".join(f"{line}\n" for line in text.splitlines())


def entries(text: str) -> list[tuple[str, str, str, str]]:
    """Each as it was written, and then its requirement, options and comment."""
    found = [(entry, *_split(entry)) for entry in _ENTRY.findall(text.removesuffix("\\\n") + "\n")]
    while found and not found[-1][0].strip():
        found.pop()
    return found


def is_direct(wanted: str) -> bool:
    return bool(_URL.match(wanted) or getattr(parse(wanted), "url", None))


def project_in(wanted: str) -> str:
    """The requirement, with its project's name in place of an address that only implies one."""
    place, *marker = wanted.split("; ", 1)
    named = _EGG.search(place) or _WHEEL.search(place.rstrip())
    is_implied = named and not getattr(parse(wanted), "url", None)
    return "; ".join([named[1], *marker]) if named and is_implied else wanted


def pinned(text: str, pinner: Pinner, *, release: bool, hashed: bool = False) -> Iterator[str]:
    listed = entries(text)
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
        if pin := pinner.pin(project_in(wanted)):
            yield f"{line(pin)}{comment}\n"
        elif release and is_direct(wanted):
            raise KilnError(
                f"a release cannot require a direct URL: {entry.strip()}",
                "Require a version of it, or build it as a component.",
            )
        else:
            yield entry
    yield from (f"{line(pin)}\n" for pin in pinner.others())


def _split(entry: str) -> tuple[str, str, str]:
    """The requirement, its options, and its comment."""
    joined = entry.replace("\\\n", "").rstrip()
    code = _COMMENT.sub("", joined)
    wanted, *options = re.split(r"\s+(?=--[a-z])", code.strip(), maxsplit=1)
    return wanted, "".join(options), joined[len(code) :]
