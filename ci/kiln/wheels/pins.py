"""Turns requirements on a stack's wheels into exact ones."""

from collections.abc import Callable, Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kiln.errors import InputError
from kiln.wheels import metadata


class Pinner:
    def __init__(self, wheels: Iterable[Path], warn: Callable[[str], None], *, public: bool):
        """With `public`, a pin has no local part, and so the public release meets it too."""
        self.wheels: dict[str, Path] = {}
        self._versions: dict[str, Version] = {}
        self.public = public
        self.warn = warn
        self._met: set[str] = set()
        for wheel in wheels:
            found = metadata.read(wheel)
            if (other := self.wheels.setdefault(found.name, wheel)) != wheel:
                raise InputError(
                    f"{other.name} and {wheel.name} are both wheels of {found.name}", "Remove one."
                )
            self._versions[found.name] = Version(found.version.public) if public else found.version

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


def _allows(bounds: SpecifierSet, version: Version) -> bool:
    """Kiln lengthens a local part, so a bound that names the shorter one is still met."""
    parts = (version.local or "").split(".")
    forms = [f"{version.public}+{'.'.join(parts[: n + 1])}".rstrip("+") for n in range(len(parts))]
    return any(bounds.contains(form, prereleases=True) for form in forms)
