"""What a wheel says of itself."""

import re
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kiln.binaries.contents import UnreadableError, open_wheel

_LARGEST = 16 * 1024 * 1024


@dataclass(frozen=True)
class Metadata:
    name: str
    version: Version
    requires: list[str]
    # Its folder in the wheel, and the whole file.
    folder: str
    text: str


def read(wheel: Path) -> Metadata:
    with open_wheel(wheel) as archive:
        found = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        if len(found) != 1 or archive.getinfo(found[0]).file_size > _LARGEST:
            raise UnreadableError(wheel.name, "a wheel needs one .dist-info/METADATA")
        text = archive.read(found[0]).decode(errors="surrogateescape")
    headers = HeaderParser().parsestr(text)
    try:
        name = canonicalize_name(str(headers.get("Name", "")), validate=True)
        version = Version(str(headers.get("Version", "")))
    except (InvalidVersion, ValueError) as error:
        raise UnreadableError(wheel.name, error) from None
    requires = [" ".join(str(line).split()) for line in headers.get_all("Requires-Dist", [])]
    return Metadata(name, version, requires, found[0].partition("/")[0], text)


def with_fields(text: str, fields: dict[str, list[str]]) -> bytes:
    """A METADATA or WHEEL file with these values for these fields, each in its first's place."""
    head, *body = re.split(r"(?<=\n)(?=\r?\n)", text, maxsplit=1)
    lines, due = [], {name.lower(): name for name in fields}
    replaced = set(due)
    for entry in re.split(r"(?<=\n)(?=\S)", head.removesuffix("\n") + "\n"):
        key = entry.partition(":")[0].lower()
        if key not in replaced:
            lines.append(entry)
        elif name := due.pop(key, None):
            lines += [f"{name}: {value}\n" for value in fields[name]]
    lines += [f"{name}: {value}\n" for name in due.values() for value in fields[name]]
    return "".join([*lines, *body]).encode(errors="surrogateescape")
