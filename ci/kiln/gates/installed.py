"""Holds the Python packages that a started image reports against the build, and each other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from kiln.errors import KilnError
from kiln.wheels import metadata, pins


class Package(BaseModel):
    name: str
    version: str
    place: str
    requires: list[str]


class Installed(BaseModel):
    """What docker/installed.py prints. Packages come in the order that Python finds them."""

    environment: dict[str, str]
    packages: list[Package]
    # Each path that several packages have with other contents, and their names.
    shared_files: dict[str, list[str]] = {}


def check_installed(
    installed: Installed,
    wheels: Sequence[Path],
    conflicts: Mapping[str, Collection[str]],
    within: str = "",
) -> None:
    """A conflict counts only if one of its two packages lies `within` that folder."""
    copies: dict[str, list[Package]] = {}
    for package in installed.packages:
        copies.setdefault(canonicalize_name(package.name), []).append(package)
    for wheel in wheels:
        built = metadata.read(wheel)
        found = copies.get(built.name, [])
        # A copy further down the path is hidden. One in the same folder is mixed with ours.
        seen = [each.version for each in found if each.place == found[0].place]
        if list(map(_version, seen)) != [built.version]:
            raise KilnError(
                f"the image has {built.name} {' and '.join(seen) or 'nowhere'}, "
                f"but the build made {built.version}",
                "In runtime.python_packages, remove whatever installs the other version.",
            )
    visible = {name: found[0] for name, found in copies.items()}
    if broken := list(_unmet(visible, installed.environment, conflicts, within)):
        raise KilnError(
            "the image's packages are not consistent:\n" + "\n".join(f"    {b}" for b in broken),
            "Add what is missing to runtime.python_packages, or declare it in checks.conflicts.",
        )


def _unmet(
    packages: Mapping[str, Package],
    environment: dict[str, str],
    conflicts: Mapping[str, Collection[str]],
    within: str,
) -> Iterator[str]:
    for name, package in sorted(packages.items()):
        for requirement in filter(None, map(pins.parse, package.requires)):
            wanted, marker = canonicalize_name(requirement.name), requirement.marker
            if wanted in conflicts.get(name, ()):
                continue
            if marker and not marker.evaluate(environment | {"extra": ""}):
                continue
            found = packages.get(wanted)
            if not any(each.place.startswith(within) for each in (package, found) if each):
                continue
            version = _version(found.version) if found else None
            if not found or (version and not requirement.specifier.contains(version, True)):
                has = f"{wanted} is {found.version}" if found else "that is missing"
                yield f"{name} {package.version} requires {requirement}, but {has}"


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
