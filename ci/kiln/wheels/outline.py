"""What a build must know of a stored wheel, so that it need not have the wheel itself."""

import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from kiln.binaries.contents import open_wheel
from kiln.wheels import metadata


def installed_path(member: str) -> str:
    return re.sub(r"^[^/]+\.data/((pure|plat)lib/)?", "", member)


def of(wheel: Path) -> dict[str, Any]:
    about = metadata.read(wheel)
    with open_wheel(wheel) as archive:
        tops = {installed_path(name).partition("/")[0] for name in archive.namelist()}
        listed = f"{about.folder}/entry_points.txt"
        entry_points = archive.read(listed) if listed in archive.NameToInfo else b""
    return {
        "name": about.name,
        "version": str(about.version),
        "requires": [text.encode(errors="replace").decode() for text in about.requires],
        "tops": sorted(tops - {""}),
        "entry_points": sha256(entry_points).hexdigest(),
    }


def write(outline: Mapping[str, Any], wheel: Path) -> Path:
    """A wheel that holds nothing but its name, its version and its requirements."""
    lines = [f"Name: {outline['name']}", f"Version: {outline['version']}"]
    lines += [f"Requires-Dist: {text}" for text in outline["requires"]]
    wheel.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(wheel, "w") as archive:
        archive.writestr("outline.dist-info/METADATA", "\n".join(lines))
    return wheel
