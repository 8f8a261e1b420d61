"""Wheel tags: measuring those of a built wheel, and matching a wheel to a Python and platform."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import BuildTag, InvalidWheelFilename, parse_wheel_filename

from kiln.binaries.library import Library

# The loader is part of glibc, though the table does not list it.
_LOADERS = ("ld-linux*", "ld64.so.*")
# A library's stem and version. auditwheel adds a hash to the name of a library that it copies in.
_LIBRARY_NAME = re.compile(r"(.+?)(?:-[0-9a-f]{8})?\.so((?:\.[0-9]+)*)")


_FOR_ONE_PYTHON = re.compile(r"(.+)\.cpython-(3[0-9]+t?)-[\w-]+\.so")
_ABI3 = ".abi3.so"
_FIRST_STABLE = 2


PLATFORMS = {"linux/amd64": "x86_64", "linux/arm64": "aarch64"}
# The newest glibc 2 that uv has a platform for.
NEWEST_GLIBC = 40
# An image of unknown age may be newer than that.
_ANY_GLIBC = 45
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_MINORS = range(8, 21)


@dataclass(frozen=True)
class Policy:
    """One manylinux tag of auditwheel's table: the libraries and symbol versions that it allows."""

    glibc: tuple[int, ...]
    libraries: frozenset[str]
    # A family, such as GLIBCXX -> its versions that every such system has.
    versions: dict[str, list[str]]

    def exceeding(self, libraries: Sequence[Library]) -> Iterator[tuple[Library, str, str]]:
        """Each library that needs too much, with the version and a symbol that has it."""
        for library, version, symbol in system_needs(libraries):
            family, _, number = version.partition("_")
            if family in self.versions and number not in self.versions[family]:
                yield library, version, symbol


@dataclass(frozen=True)
class Target:
    """One Python on one platform, which decides the wheels that pip would take there."""

    minor: int
    # The CPU, as uname names it.
    machine: str
    # The minor version of its glibc 2, if that is known.
    glibc: int | None = None

    @classmethod
    def of(cls, python: str, machine: str, glibc: str | None = None) -> "Target":
        """`python` is a version such as 3.12, and `glibc` one such as 2.35."""
        minor = int(glibc.partition(".")[2]) if glibc else None
        return cls(int(python.partition(".")[2]), machine, minor)

    @classmethod
    def parse(cls, tag: str) -> "Target":
        """Reads what `tag` gives."""
        found = re.fullmatch(r"cp3(\d+)-(?:manylinux_2_(\d+)|linux)_(\w+)", tag)
        assert found
        return cls(int(found[1]), found[3], int(found[2]) if found[2] else None)

    @property
    def tag(self) -> str:
        """Names it in a lock, such as cp313-manylinux_2_41_x86_64."""
        system = f"manylinux_2_{self.glibc}" if self.glibc else "linux"
        return f"cp3{self.minor}-{system}_{self.machine}"

    @classmethod
    def all_on(cls, machine: str, first: int) -> list["Target"]:
        """Every Python 3, starting from the one nearest to 3.`first`."""
        return [cls(minor, machine) for minor in sorted(_MINORS, key=lambda n: abs(n - first))]

    @property
    def python(self) -> str:
        return f"3.{self.minor}"

    @property
    def full_python(self) -> str:
        """A toolchain has a late release of its Python."""
        return f"{self.python}.99"

    @property
    def platforms(self) -> list[str]:
        return self._platforms(range(self.glibc or NEWEST_GLIBC, 4, -1))

    def rank(self, filename: str) -> tuple[int, BuildTag]:
        """Sorts the wheels that it takes as pip does, the best last: by tag, then by build tag.

        If its glibc is unknown, the wheel for the oldest glibc is the best.
        """
        _, _, build, own = parse_wheel_filename(filename)
        return -min(self._tags[tag] for tag in own if tag in self._tags), build

    def takes(self, filename: str, requires_python: str | None) -> bool:
        """Whether pip would install this file. A source release needs only a matching Python."""
        try:
            if not SpecifierSet(requires_python or "").contains(self.full_python):
                return False
            return not filename.endswith(".whl") or bool(
                self._tags.keys() & parse_wheel_filename(filename)[3]
            )
        except (InvalidSpecifier, InvalidWheelFilename):
            return False

    def needs(self, requirement: Requirement) -> bool:
        """Whether a requirement's marker holds for this target, without extras."""
        here = {"python_version": self.python, "python_full_version": self.full_python}
        here |= {"platform_machine": self.machine, "platform_system": "Linux"}
        here |= {"sys_platform": "linux", "os_name": "posix", "extra": ""}
        return requirement.marker is None or requirement.marker.evaluate(here)

    @cached_property
    def _tags(self) -> dict[tags.Tag, int]:
        python, abi = (3, self.minor), f"cp3{self.minor}"
        platforms = self.platforms if self.glibc else self._platforms(range(5, _ANY_GLIBC + 1))
        native = tags.cpython_tags(python, [abi], platforms)
        ordered = (*native, *tags.compatible_tags(python, abi, platforms))
        return {tag: place for place, tag in enumerate(ordered)}

    def _platforms(self, glibcs: range) -> list[str]:
        kinds = (kind for n in glibcs for kind in (f"manylinux_2_{n}", _OLD_MANYLINUX.get(n)))
        return [f"{kind}_{self.machine}" for kind in (*kinds, "linux") if kind]

    def __str__(self) -> str:
        return f"Python {self.python} on {self.machine}"


def package_folder(name: str) -> Path:
    """Where one of kiln's dependencies is installed. It is not imported, which would take long."""
    spec = find_spec(name)
    assert spec is not None
    assert spec.origin
    return Path(spec.origin).parent


def table() -> Path:
    """The path of auditwheel's policy table."""
    return package_folder("auditwheel") / "policy" / "manylinux-policy.json"


def policies(machine: str) -> list[Policy]:
    """The manylinux policies for a machine, the oldest first."""
    found = [
        Policy(
            tuple(map(int, entry["name"].split("_")[1:])),
            frozenset(entry["lib_whitelist"]),
            entry["symbol_versions"][machine],
        )
        for entry in json.loads(table().read_bytes())
        if machine in entry["symbol_versions"]
    ]
    return sorted(found, key=lambda policy: policy.glibc)


def system_needs(libraries: Sequence[Library]) -> Iterator[tuple[Library, str, str]]:
    """The symbol versions that are needed from outside the wheel."""
    own = names_of(libraries)
    for library in libraries:
        for name, versions in library.versions.items():
            if name not in own:
                yield from ((library, version, symbol) for version, symbol in versions.items())


def names_of(libraries: Sequence[Library]) -> set[str]:
    return {name for library in libraries for name in library.names}


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether patterns select a name. The last one that matches decides, and ! negates it.

    A library is also matched by its name without a version: libz.so.1.3 by libz.so or libz.
    """
    forms = {name}
    if found := _LIBRARY_NAME.fullmatch(name):
        stem, versions = found[1], found[2].split(".")
        forms |= {stem, *(f"{stem}.so{'.'.join(versions[: n + 1])}" for n in range(len(versions)))}
    fitting = [p for p in patterns if any(fnmatchcase(f, p.removeprefix("!")) for f in forms)]
    return bool(fitting) and not fitting[-1].startswith("!")


def measure_platform_tag(
    libraries: Sequence[Library], machine: str, external: Sequence[str], provided: Collection[str]
) -> tuple[str, str | None]:
    """The platform tag, and if it is no manylinux tag, why.

    `provided` names the libraries that come with the GPU's software or with a required package.
    """
    own = [each for each in libraries if each.machine == machine]
    provided = names_of(own) | set(provided)
    outside = {
        name: library.path
        for library in own
        for name in library.needed
        if name not in provided and not matches(name, _LOADERS)
    }
    problem = None
    for policy in policies(machine):
        if unknown := sorted(outside.keys() - policy.libraries):
            advice = (
                "Take it out of external_libraries, and the wheel gets a copy"
                if matches(unknown[0], external)
                else "Kiln did not copy it: see docs/portable-wheels.md"
            )
            path = outside[unknown[0]]
            problem = f"{path} needs {unknown[0]}, which not every Linux has. {advice}"
        elif excess := next(policy.exceeding(own), None):
            problem = f"{excess[0].path} needs {excess[1]}, which is newer than auditwheel knows"
        else:
            return f"manylinux_{'_'.join(map(str, policy.glibc))}_{machine}", None
    return f"linux_{machine}", problem


def measure_python_tags(
    libraries: Sequence[Library], pythons: str, abis: str, built_with: str
) -> tuple[str, str, str | None]:
    """The Python and ABI tags, and why the project's claim to abi3 fails, if it does.

    The project's own tags are narrowed, and never widened.
    """
    own = built_with.replace(".", "")
    if abis not in ("none", "abi3"):
        return pythons, abis, None
    # A module may come once for each Python. Each entry has the versions and a reason.
    modules: dict[str, tuple[set[str], str]] = {}
    stable: dict[str, int] = {}
    for each in libraries:
        if found := _FOR_ONE_PYTHON.fullmatch(each.path):
            reason = f"{each.path} is for one Python"
            modules.setdefault(found[1], (set(), reason))[0].add(found[2])
        elif each.python_symbols or each.path.endswith(_ABI3):
            module = each.path.removesuffix(_ABI3).removesuffix(".so")
            since, problem = _stable_since(each, is_claimed=abis == "abi3")
            if problem:
                modules.setdefault(module, (set(), problem))[0].add(own)
            else:
                stable[module] = since
    oldest = max(stable.values(), default=0)
    if bound := [entry for module, entry in modules.items() if module not in stable]:
        versions = sorted(set.intersection(*(each for each, _ in bound)) or {own})
        versions = [v for v in versions if int(v[1:].rstrip("t")) >= oldest] or [own]
        pythons = ".".join(dict.fromkeys(f"cp{each.rstrip('t')}" for each in versions))
        reason = f"it cannot be abi3, as {bound[0][1]}" if abis == "abi3" else ""
        return pythons, ".".join(f"cp{each}" for each in versions), reason or None
    if not stable:
        return pythons, abis, None
    claimed = min(map(int, re.findall(r"(?:cp|py)3([0-9]+)", pythons)), default=0)
    if abis == "none" and pythons.startswith("cp"):
        return pythons, abis, None
    later = abis == "abi3" and oldest > claimed
    problem = f"it uses functions that are stable only since 3.{oldest}" if later else None
    return f"cp3{max(oldest, claimed)}", "abi3", problem


def _stable_since(library: Library, *, is_claimed: bool) -> tuple[int, str | None]:
    """The oldest Python 3 minor whose stable ABI serves the library, or why none does."""
    # abi3info is slow to import.
    from abi3info import DATAS, FUNCTIONS

    if not (is_claimed or library.path.endswith(_ABI3)):
        return 0, f"{library.path} is not built for the stable ABI"
    for name in library.needed:
        if re.match(r"libpython3\.[0-9]|libtorch_python\.", name):
            return 0, f"{library.path} needs {name}"
    added = {each.symbol.name: each.added.minor for each in (*FUNCTIONS.values(), *DATAS.values())}
    if outside := [name for name in library.python_symbols if name not in added]:
        return 0, f"{library.path} uses {outside[0]}, which is not in the stable ABI"
    return max((added[name] for name in library.python_symbols), default=_FIRST_STABLE), None
