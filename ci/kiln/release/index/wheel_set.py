"""A folder of wheels, checked to be one whole build."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from kiln.binaries.library import UnreadableError, open_wheel
from kiln.errors import InputError, choices
from kiln.files import sha256_file
from kiln.receipt import Receipt, read
from kiln.release.channel import is_among
from kiln.release.index.view import ANY, FILENAME, IndexFile
from kiln.stack.fields import PLATFORMS
from kiln.wheels import folder as folders
from kiln.wheels import metadata
from kiln.wheels.pins import machine_of

# Well-known systems, each with the N of its glibc 2.N.
_GLIBC = {
    "RHEL 8": 28,
    "Ubuntu 20.04": 31,
    "Debian 11": 31,
    "RHEL 9": 34,
    "Amazon Linux 2023": 34,
    "Ubuntu 22.04": 35,
    "Debian 12": 36,
    "RHEL 10": 39,
    "Ubuntu 24.04": 39,
    "Debian 13": 41,
}


@dataclass(frozen=True)
class Wheel:
    """One wheel that is about to be published."""

    path: Path
    project: str
    version: Version
    sha256: str
    requires_python: str | None
    requires: tuple[Requirement, ...] = field(compare=False)
    metadata: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path, expected: str | None) -> "Wheel":
        """Reads and verifies a wheel: by the `expected` hash, or else by reading every member."""
        if not re.fullmatch(FILENAME, path.name):
            raise UnreadableError(path.name, "its name has a character that no wheel's may")
        sha256 = sha256_file(path)
        if expected is None:
            with open_wheel(path) as archive:
                if damaged := archive.testzip():
                    raise UnreadableError(path.name, f"{damaged} is damaged")
        elif sha256 != expected:
            raise UnreadableError(path.name, "its hash is not the receipt's")
        about = metadata.read(path)
        python = " ".join(
            str(HeaderParser().parsestr(about.text).get("Requires-Python", "")).split()
        )
        try:
            if parse_wheel_filename(path.name)[:2] != (about.name, about.version):
                raise UnreadableError(path.name, f"it says it is {about.name} {about.version}")
            SpecifierSet(python)
            requires = tuple(map(Requirement, about.requires))
        except (InvalidWheelFilename, InvalidSpecifier, InvalidRequirement) as error:
            raise UnreadableError(path.name, error) from None
        for requirement in requires:
            requirement.name = canonicalize_name(requirement.name)
        text = about.text.encode(errors="surrogateescape")
        return cls(path, about.name, about.version, sha256, python or None, requires, text)

    def under(self, commit: str) -> IndexFile:
        return IndexFile(
            project=self.project,
            version=str(self.version),
            name=self.path.name,
            commit=commit,
            sha256=self.sha256,
            size=self.path.stat().st_size,
            metadata_sha256=hashlib.sha256(self.metadata).hexdigest(),
            requires_python=self.requires_python,
        )


@dataclass(frozen=True)
class WheelSet:
    wheels: tuple[Wheel, ...]
    # The projects that users ask for, and their public versions.
    top_level: dict[str, str]
    platforms: dict[str, tuple[Wheel, ...]]
    receipt: Receipt | None
    # Whether nobody named the top-level projects, which are then the wheels that no other requires.
    is_guess: bool

    @classmethod
    def read(cls, folder: Path, engine: str | None = None) -> "WheelSet":
        """Reads a build's output, which holds all its Pythons, or only its wheels/ folder."""
        whole = cls._of_one_python(folder, engine)
        for other in folders.other_pythons(folder) if whole.receipt else ():
            whole = whole._with(cls._of_one_python(other, engine), other)
        return whole

    def _with(self, other: "WheelSet", folder: Path) -> "WheelSet":
        def identity(each: WheelSet) -> tuple[object, ...]:
            return each.variant, each.commit, each.top_level, each.platforms.keys()

        if identity(other) != identity(self):
            raise InputError(f"{folder} is from another build", "Remove it, or build again.")
        if not (self.receipt and self.receipt.dirty):
            other.require_clean()
        # A wheel that serves both Pythons was built twice. The first copy is published.
        wheels = {wheel.path.name: wheel for wheel in self.wheels}
        for wheel in other.wheels:
            if wheels.setdefault(wheel.path.name, wheel).requires != wheel.requires:
                raise InputError(
                    f"{wheel.path.name} serves several Pythons, but pins wheels of just one",
                    "Take those prebuilt, or give each Python a variant of its own.",
                )
        both = tuple(wheels.values())
        return replace(self, wheels=both, platforms=dict.fromkeys(self.platforms, both))

    @classmethod
    def _of_one_python(cls, folder: Path, engine: str | None) -> "WheelSet":
        paths, receipt_file = folders.find(folder)
        receipt = read(receipt_file) if receipt_file else None
        hashes = {each.filename: each.sha256 for each in receipt.wheels} if receipt else {}
        if stray := [path.name for path in paths if receipt and path.name not in hashes]:
            raise InputError(f"{stray[0]} is not in {receipt_file}", "Remove it, or build again.")
        wheels = tuple(Wheel.read(path, hashes.get(path.name)) for path in paths)
        top_level = _top_level(wheels, receipt, engine, folder)
        platforms = {receipt.platform: wheels} if receipt else _by_platform(wheels)
        for platform, own in platforms.items():
            _check_whole(own, top_level, platform)
        return cls(wheels, top_level, platforms, receipt, not (receipt or engine))

    @property
    def commit(self) -> str | None:
        return self.receipt.commit if self.receipt else None

    @property
    def variant(self) -> str | None:
        return self.receipt.variant if self.receipt else None

    @property
    def pinned(self) -> tuple[str, ...]:
        """The projects that the top-level ones pin to a local version, which PyPI never has."""
        pins = (each for w in self.wheels if w.project in self.top_level for each in w.requires)
        plain = (each for each in pins if not each.marker or machine_of(each))
        return tuple(sorted({each.name for each in plain if is_local(each)}))

    def check_is_of(self, variant: str | None, commit: str | None) -> None:
        if (receipt := self.receipt) is None:
            return
        if variant not in (None, receipt.variant):
            raise InputError(
                f'these wheels are of the variant "{receipt.variant}", not "{variant}"',
                "Correct --variant, or leave it out.",
            )
        if commit and receipt.commit and not is_among(commit, [receipt.commit]):
            raise InputError(
                f"these wheels were built from {receipt.commit}, not {commit}",
                "Correct --commit, or leave it out.",
            )

    def require_clean(self) -> None:
        if self.receipt and self.receipt.dirty:
            raise InputError(
                "these wheels were built from a tree with changes",
                "Commit or stash the changes, and build again.",
            )


def is_local(requirement: Requirement) -> bool:
    return any("+" in each.version for each in requirement.specifier)


def unsupported_systems(filenames: Iterable[str]) -> list[str]:
    """Sentences on where the wheels will not install because they need a newer glibc."""
    needed, found = dict[str, int](), []
    for name in sorted(filenames):
        platforms = {tag.platform for tag in parse_wheel_filename(name)[3]}
        if minors := re.findall(r"manylinux_2_(\d+)_", " ".join(platforms)):
            needed[name] = min(map(int, minors))
        elif all(each.startswith("linux") for each in platforms):
            found.append(
                f"{name} has no manylinux tag: it installs on any Linux, and may not load."
            )
    newest = max(needed, key=needed.__getitem__, default="")
    if too_old := [system for system, minor in _GLIBC.items() if minor < needed.get(newest, 0)]:
        found.append(
            f"{newest} needs glibc 2.{needed[newest]}, and will not install on "
            f"{', '.join(too_old)}. The manylinux toolchains build for glibc 2.28."
        )
    return found


def _top_level(
    wheels: Sequence[Wheel], receipt: Receipt | None, engine: str | None, folder: Path
) -> dict[str, str]:
    projects = {wheel.project for wheel in wheels}
    if engine:
        names = {str(canonicalize_name(engine))}
        if not names <= projects:
            raise InputError(
                f"there is no wheel of {engine} in {folder}", choices(engine, projects)
            )
    elif receipt:
        names = {each.name for each in receipt.wheels if each.step == "engine"}
    else:
        names = projects - {r.name for w in wheels for r in w.requires if r.name != w.project}
    if not names:
        raise InputError(
            f"the engine's wheel is not in {folder}",
            "Build it too, or name the project that users install with --engine.",
        )
    top_level: dict[str, str] = {}
    for wheel in wheels:
        version = wheel.version.public
        if wheel.project in names and top_level.setdefault(wheel.project, version) != version:
            raise InputError(f"{folder} holds two versions of {wheel.project}", "Remove one.")
    return dict(sorted(top_level.items()))


def _by_platform(wheels: Sequence[Wheel]) -> dict[str, tuple[Wheel, ...]]:
    own = {wheel: _platform_of(wheel) for wheel in wheels}
    names = sorted(set(own.values()) - {ANY}) or [ANY]
    return {name: tuple(w for w in wheels if own[w] in (name, ANY)) for name in names}


def _platform_of(wheel: Wheel) -> str:
    for tag in parse_wheel_filename(wheel.path.name)[3]:
        if tag.platform == ANY:
            return ANY
        for platform, machine in PLATFORMS.items():
            if tag.platform.startswith(("manylinux", "linux")) and tag.platform.endswith(machine):
                return platform
    raise InputError(f"{wheel.path.name} is not for {' or '.join(PLATFORMS)}", "Remove it.")


def _check_whole(wheels: Sequence[Wheel], top_level: dict[str, str], platform: str) -> None:
    if absent := top_level.keys() - {wheel.project for wheel in wheels}:
        raise InputError(f"there is no wheel of {min(absent)} for {platform}", "Build it too.")
    for top in (wheel for wheel in wheels if wheel.project in top_level):
        machine = PLATFORMS.get(platform, ANY)
        for requirement in (r for r in top.requires if not r.marker or machine_of(r) == machine):
            versions = [wheel.version for wheel in wheels if wheel.project == requirement.name]
            if (versions or is_local(requirement)) and not _is_met(requirement, versions):
                raise InputError(
                    f"{top.path.name} requires {requirement}, which is not beside it",
                    "Publish the whole output of one build.",
                )


def _is_met(requirement: Requirement, versions: Sequence[Version]) -> bool:
    return any(requirement.specifier.contains(each, prereleases=True) for each in versions)
