"""A wheel's metadata: reading it, editing it, and the summary that is stored beside a wheel."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from email.parser import HeaderParser
from hashlib import sha256
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kiln.binaries.library import UnreadableError, open_wheel

_LARGEST_METADATA = 16 * 1024 * 1024


_STATED_VERSION = re.compile(
    rb"(?m)^(?:\w+ = )?__version__(?:: *str)? *= *(?:\w+ = )?[\"']([^\"'\s]+)[\"']"
)


@dataclass(frozen=True)
class Metadata:
    name: str
    version: Version
    requires: list[str]
    # The name of the .dist-info folder, and the text of its METADATA.
    folder: str
    text: str


@dataclass(frozen=True)
class WheelSummary:
    """What a build needs to know of a stored wheel, so that it need not download the wheel."""

    name: str
    version: str
    requires: list[str]
    # The names at the top of site-packages, and the hash of its entry_points.txt.
    tops: list[str]
    entry_points: str = ""


def read(wheel: Path) -> Metadata:
    with open_wheel(wheel) as archive:
        found = [n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)]
        if len(found) != 1 or archive.getinfo(found[0]).file_size > _LARGEST_METADATA:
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
    """A METADATA or WHEEL file with these fields replaced, each where it first occurred."""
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


def installed_path(member: str) -> str:
    """The path of a wheel's member after installation, relative to its install scheme."""
    return re.sub(r"^[^/]+\.data/((pure|plat)lib/)?", "", member)


def summary_of(wheel: Path) -> WheelSummary:
    about = read(wheel)
    with open_wheel(wheel) as archive:
        tops = {installed_path(name).partition("/")[0] for name in archive.namelist()}
        listed = f"{about.folder}/entry_points.txt"
        entry_points = archive.read(listed) if listed in archive.NameToInfo else b""
    return WheelSummary(
        name=about.name,
        version=str(about.version),
        requires=[text.encode(errors="replace").decode() for text in about.requires],
        tops=sorted(tops - {""}),
        entry_points=sha256(entry_points).hexdigest(),
    )


def versions_of(wheels: Iterable[Metadata | WheelSummary]) -> dict[str, Version]:
    return {each.name: Version(str(each.version)) for each in wheels}


def version_disagreement(wheel: Path) -> str | None:
    """A sentence about a `__version__` in the wheel's Python that its metadata contradicts."""
    about = read(wheel)
    with open_wheel(wheel) as archive:
        modules = [name for name in archive.namelist() if name.endswith(".py")]
        tops = {re.split(r"[/.]", name)[0] for name in modules}
        # Beside the package of its own name, a wheel may hold copies of other projects.
        tops = {top for top in tops if top.lower() == about.name.replace("-", "_")} or tops
        files = ("/__init__.py", "/_version.py", "/version.py", "/__about__.py", ".py")
        for name in sorted({top + file for top in tops for file in files} & {*modules}):
            found = _STATED_VERSION.search(archive.read(name))
            stated = found[1].decode(errors="replace") if found else ""
            try:
                if Version(stated).public != about.version.public:
                    return f"its version is {about.version}, but {name} has __version__ {stated}"
            except InvalidVersion:
                continue
    return None
