"""Measures a wheel's manylinux tag, by auditwheel's table of what each tag may need."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from kiln.binaries.library import Library

# The loader is part of glibc, though the table does not list it.
_LOADERS = ("ld-linux*", "ld64.so.*")


@dataclass(frozen=True)
class Policy:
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


def table() -> Path:
    """auditwheel itself resolves libraries on the machine it runs on, so only its table is read."""
    spec = find_spec("auditwheel")
    assert spec is not None
    assert spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations)), "policy", "manylinux-policy.json")


def policies(machine: str) -> list[Policy]:
    """The oldest first."""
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
    """The last pattern that fits decides, and one that starts with ! says no."""
    fitting = [each for each in patterns if fnmatchcase(name, each.removeprefix("!"))]
    return bool(fitting) and not fitting[-1].startswith("!")


def measure(
    libraries: Sequence[Library], machine: str, external: Sequence[str], pinned: Collection[str]
) -> tuple[str, str | None]:
    """The platform tag, and if it is no manylinux tag, why. `pinned` is what other wheels hold."""
    own = [each for each in libraries if each.machine == machine]
    provided = names_of(own) | set(pinned)
    outside = {
        name: library.path
        for library in own
        for name in library.needed
        if name not in provided and not matches(name, [*_LOADERS, *external])
    }
    problem = None
    for policy in policies(machine):
        if unknown := sorted(outside.keys() - policy.libraries):
            problem = (
                f"{outside[unknown[0]]} needs {unknown[0]}, which not every Linux has. "
                "If its users do, add it to external_libraries"
            )
        elif excess := next(policy.exceeding(own), None):
            problem = f"{excess[0].path} needs {excess[1]}, which is newer than auditwheel knows"
        else:
            return f"manylinux_{'_'.join(map(str, policy.glibc))}_{machine}", None
    return f"linux_{machine}", problem
