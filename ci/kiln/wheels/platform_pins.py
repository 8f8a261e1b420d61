"""Pins that name every platform's version of a wheel.

uv reads the requirements of one wheel of a version, and locks them for all platforms. So the
engine's wheels must agree, though what they were built on has another version on each platform.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.version import Version

from kiln.wheels import metadata, pins

# For each other machine, and each wheel that it has: how this platform knows that wheel, and what
# differs there. Both are the end of a version, such as k0a1b2c3d, or a pin such as torch==2.9.
# The second is empty if that version cannot be known before it is built.
Elsewhere = Mapping[str, Mapping[str, str]]

_MARKER = re.compile(r'platform_machine == "(\w+)"')


def machine_of(requirement: Requirement) -> str | None:
    """The machine that a requirement is for, if that is all that its marker says."""
    found = _MARKER.fullmatch(str(requirement.marker))
    return found[1] if found else None


def spread(
    requires: Sequence[str], pinned: Sequence[Path], own: str, elsewhere: Elsewhere, *, public: bool
) -> list[str]:
    """Split each pin that differs between machines into one for each."""
    if not elsewhere:
        return list(requires)
    here = {(about := metadata.read(wheel)).name: about.version for wheel in pinned}
    versions: dict[str, dict[str, Version | None]] = {own: dict(here)}
    versions |= {machine: dict(_there(here, known)) for machine, known in elsewhere.items()}
    bounds = {
        machine: {n: f"=={v.public if public else v}" if v else "" for n, v in held.items()}
        for machine, held in sorted(versions.items())
    }
    only_there = sorted({name for held in bounds.values() for name in held} - here.keys())
    named = {each.name for each in map(pins.parse, requires) if each}
    lines = [*requires, *(name for name in only_there if name not in named)]
    kept, split = [], set[str]()
    for line in lines:
        requirement = pins.parse(line)
        name = requirement.name if requirement else ""
        if requirement is None or len({held.get(name) for held in bounds.values()}) == 1:
            kept.append(line)
            continue
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        for machine in (machine for machine, held in bounds.items() if name in held):
            marker = f'platform_machine == "{machine}"'
            marker = f"({requirement.marker}) and {marker}" if requirement.marker else marker
            split.add(f"{name}{extras}{bounds[machine][name]}; {Marker(marker)}")
    return kept + sorted(split)


def _there(
    here: Mapping[str, Version], known: Mapping[str, str]
) -> Iterator[tuple[str, Version | None]]:
    for ours, theirs in known.items():
        if "==" in theirs:
            name, _, version = theirs.partition("==")
            yield name, Version(version)
            continue
        for name, own in here.items():
            if ours == f"{name}=={own}" or (own.local or "").endswith(ours):
                yield name, Version(str(own).removesuffix(ours) + theirs) if theirs else None
