"""Exact pins on a stack's wheels, in place of the looser requirements that projects declare."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kiln.errors import InputError
from kiln.wheels import metadata

# Another platform's machine -> a wheel as this platform has it -> the same wheel on that platform.
# A wheel is named by the end of its version, such as k0a1b2c3d, or by a pin, such as torch==2.9.
# The last is empty if the other platform's version is unknown until it is built.
OtherPlatformPins = Mapping[str, Mapping[str, str]]

_MACHINE_MARKER = re.compile(r'platform_machine == "(\w+)"')


class Pinner:
    """Rewrites requirements so that they name the exact versions of a set of wheels."""

    def __init__(
        self, versions: Mapping[str, Version], warn: Callable[[str], None], *, public: bool
    ) -> None:
        """With `public`, a pin has no local part, and so the public release meets it too."""
        self._versions = {n: Version(v.public) if public else v for n, v in versions.items()}
        # The file of each project, if the pinner was made from files.
        self.wheels: dict[str, Path] = {}
        self.public = public
        self.warn = warn
        self._met: set[str] = set()

    @classmethod
    def of_wheels(
        cls, wheels: Iterable[Path], warn: Callable[[str], None], *, public: bool
    ) -> "Pinner":
        found = {wheel: metadata.read(wheel) for wheel in wheels}
        pinner = cls(metadata.versions_of(found.values()), warn, public=public)
        for wheel, about in found.items():
            if (other := pinner.wheels.setdefault(about.name, wheel)) != wheel:
                raise InputError(
                    f"{other.name} and {wheel.name} are both wheels of {about.name}", "Remove one."
                )
        return pinner

    def has(self, text: str) -> bool:
        """Whether a requirement is on one of the wheels."""
        requirement = parse(text)
        return requirement is not None and canonicalize_name(requirement.name) in self._versions

    def excludes(self, text: str) -> bool:
        """Whether pip would refuse one of the wheels under this constraint."""
        if (constraint := parse(text)) is None or not self.has(text):
            return False
        version = self._versions[canonicalize_name(constraint.name)]
        is_met = not constraint.url and constraint.specifier.contains(version, prereleases=True)
        return not (is_met or constraint.marker)

    def pin(self, text: str) -> str | None:
        """The pinned form of a requirement, with its extras and marker, if it is on a wheel."""
        requirement = parse(text)
        name = canonicalize_name(requirement.name) if requirement else ""
        if requirement is None or name not in self._versions:
            return None
        version = self._versions[name]
        if not _allows(requirement.specifier, version):
            self.warn(f"{name} {version} is pinned, which is outside {text}")
        self._met.add(name)
        requirement.name, requirement.url = name, None
        requirement.specifier = SpecifierSet(f"=={version}")
        return str(requirement)

    def all(self) -> list[str]:
        return [f"{name}=={version}" for name, version in sorted(self._versions.items())]

    def others(self) -> list[str]:
        """Pins for the wheels that no requirement has named so far."""
        return [pin for pin in self.all() if pin.partition("==")[0] not in self._met]


def parse(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def machine_of(requirement: Requirement) -> str | None:
    """The machine that a requirement is for, if that is all that its marker says."""
    found = _MACHINE_MARKER.fullmatch(str(requirement.marker))
    return found[1] if found else None


def spread(
    requires: Sequence[str],
    here: Mapping[str, Version],
    own: str,
    elsewhere: OtherPlatformPins,
    *,
    public: bool,
) -> list[str]:
    """Split each pin whose version differs between platforms into one pin for each platform.

    uv reads the requirements of one wheel of a version, and locks them for all platforms. So the
    engine's wheels must all have the same requirements, though their dependencies' versions differ.
    """
    if not elsewhere:
        return list(requires)
    versions: dict[str, dict[str, Version | None]] = {own: dict(here)}
    versions |= {
        machine: dict(_versions_there(here, known)) for machine, known in elsewhere.items()
    }
    bounds = {
        machine: {n: f"=={v.public if public else v}" if v else "" for n, v in held.items()}
        for machine, held in sorted(versions.items())
    }
    only_there = sorted({name for held in bounds.values() for name in held} - here.keys())
    named = {each.name for each in map(parse, requires) if each}
    lines = [*requires, *(name for name in only_there if name not in named)]
    kept, split = [], set[str]()
    for line in lines:
        requirement = parse(line)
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


def _allows(bounds: SpecifierSet, version: Version) -> bool:
    """Whether a version meets the bounds, also by its local part from before kiln extended it."""
    parts = (version.local or "").split(".")
    forms = [f"{version.public}+{'.'.join(parts[: n + 1])}".rstrip("+") for n in range(len(parts))]
    return any(bounds.contains(form, prereleases=True) for form in forms)


def _versions_there(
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
