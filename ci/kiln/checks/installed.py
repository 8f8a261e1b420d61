"""The checks of what is installed: consistent packages, shared files, and libraries that load."""

import posixpath
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from kiln.binaries.library import open_wheel
from kiln.errors import KilnError
from kiln.plan.steps import VENV
from kiln.wheels import pins, tags
from kiln.wheels.linking import Problem
from kiln.wheels.metadata import WheelSummary, installed_path

_MOST_SHOWN = 10
_PROGRAM_FOLDERS = ("bin", "sbin", "libexec")
_OTHER_LIBRARY_FOLDER = re.compile(r"lib64|lib/\w+-linux-gnu")
LOADING_OVERRIDE = (
    "If it need not load, add its path, or the library that it lacks, to optional_libraries."
)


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


def unexcused(problems: Iterable[Problem], optional: Sequence[str]) -> list[Problem]:
    """The problems whose library, or missing library, no pattern of `optional` matches."""

    def is_excused(problem: Problem) -> bool:
        names = (problem.path, problem.path.rpartition("/")[2], problem.missing)
        return any(tags.matches(name, [pattern]) for pattern in optional for name in names if name)

    return [each for each in problems if not is_excused(each)]


def refuse_unloadable(step: str, problems: Sequence[Problem]) -> None:
    if not problems:
        return
    lines = [f'"{step}": {each}' for each in problems[:_MOST_SHOWN]]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"and {len(problems) - _MOST_SHOWN} more")
    advice = " ".join(dict.fromkeys(map(_loading_advice, problems)))
    raise KilnError("\n".join(lines), f"{advice} {LOADING_OVERRIDE}".strip())


def prefix_contents(tar: Path, prefix: str) -> dict[str, list[str]]:
    """What an image must know of an install prefix, from its tar file.

    `PATH` and `LD_LIBRARY_PATH` are the folders to add to those variables. `programs` are the
    executable files in its folders for programs.
    """
    with tarfile.open(tar) as archive:
        members = [each for each in archive if not each.isdir()]
    files = {posixpath.relpath(f"/{each.name}", prefix): each for each in members}
    filled = {posixpath.dirname(name) for name in files}
    holding = {posixpath.dirname(name) for name in files if re.search(r"\.so(\.|$)", name)}
    program_folders = ["bin", *(each for each in _PROGRAM_FOLDERS[1:] if each in filled)]
    library_folders = ["lib", *sorted(filter(_OTHER_LIBRARY_FOLDER.fullmatch, holding))]
    return {
        "PATH": [f"{prefix}/{each}" for each in program_folders],
        "LD_LIBRARY_PATH": [f"{prefix}/{each}" for each in library_folders],
        "programs": [
            f"/{each.name}"
            for name, each in files.items()
            if name.partition("/")[0] in _PROGRAM_FOLDERS and each.isfile() and each.mode & 0o100
        ],
    }


def commands_of(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """What an image with this configuration runs, by the words that a message uses for each."""
    entrypoint, cmd = (settings.get(key) or [] for key in ("Entrypoint", "Cmd"))
    kind, *health = (settings.get("Healthcheck") or {}).get("Test") or ["NONE"]
    shell = (settings.get("Shell") or ["/bin/sh", "-c"]) if kind == "CMD-SHELL" else []
    return {
        "its entry point" if entrypoint else "its command": [*entrypoint, *cmd],
        "its health check": [] if kind == "NONE" else [*shell, *health],
    }


def files_in_conflict(wheels: Sequence[Path]) -> dict[str, list[str]]:
    """Each path that several wheels hold with different contents, and those wheels' projects."""
    held: dict[str, dict[str, int]] = {}
    for wheel in wheels:
        with open_wheel(wheel) as archive:
            for member in (each for each in archive.infolist() if not each.is_dir()):
                path = installed_path(member.filename)
                held.setdefault(path, {})[wheel.name.partition("-")[0]] = member.CRC
    return {path: list(owners) for path, owners in held.items() if len({*owners.values()}) > 1}


def conflict_warnings(shared: Mapping[str, Sequence[str]], allowed: Sequence[str]) -> Iterator[str]:
    """One warning for each set of wheels that share files. The wheel installed last wins."""
    paths: dict[str, list[str]] = {}
    for path, owners in sorted(shared.items()):
        if not any(fnmatchcase(path, pattern) for pattern in allowed):
            paths.setdefault(" and ".join(sorted(owners)), []).append(path)
    for owners, (first, *rest) in paths.items():
        more = f" and {len(rest)} more files" if rest else ""
        yield (
            f"{owners} each hold {first}{more}, with other contents, so the order of installation "
            "decides which is used. If that is harmless, add it to checks.shared_files"
        )


def check_installed(
    installed: Installed,
    wheels: Sequence[WheelSummary],
    conflicts: Mapping[str, Collection[str]],
    within: str = "",
) -> None:
    """Refuse an image that lacks a built wheel's version, or has an unmet requirement.

    A requirement counts only if one of its two packages is installed under the folder `within`.
    """
    copies: dict[str, list[Package]] = {}
    for package in installed.packages:
        copies.setdefault(canonicalize_name(package.name), []).append(package)
    for built in wheels:
        found = copies.get(built.name, [])
        # A copy later on sys.path is hidden, but one in the same folder mixes with the built one.
        seen = [each.version for each in found if each.place == found[0].place]
        if list(map(_version, seen)) != [Version(built.version)]:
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


def _loading_advice(problem: Problem) -> str:
    if "RUNPATH" in problem.cause or "path of the build" in problem.cause:
        return "Link it with a RUNPATH that starts at $ORIGIN."
    if "not linked with libstdc++" in problem.cause:
        return "Link it with the C++ compiler, or add -lstdc++."
    if "undefined symbol" in problem.cause:
        return "Link what defines the symbol, and compile both with the same headers and C++ ABI."
    if "executable stack" in problem.cause:
        return "Link it with -z noexecstack."
    if problem.missing and problem.path.startswith("/"):
        return (
            "Add the package that has the library to runtime.packages. If the prefix has it in "
            "another folder than lib, link with a RUNPATH."
        )
    if problem.missing:
        return "Add the package that has the library to runtime.packages or python_packages."
    return "Fix the build of that library."


def _unmet(
    packages: Mapping[str, Package],
    environment: dict[str, str],
    conflicts: Mapping[str, Collection[str]],
    within: str,
) -> Iterator[str]:
    """Follows each package's requirements, and those of every extra that a requirement names."""
    queue = [(name, "") for name in sorted(packages)]
    # The loop also visits what it appends.
    for name, extra in queue:
        package = packages[name]
        for requirement in filter(None, map(pins.parse, package.requires)):
            wanted, marker = canonicalize_name(requirement.name), requirement.marker
            applies = {
                e: not marker or marker.evaluate(environment | {"extra": e}) for e in ("", extra)
            }
            if wanted in conflicts.get(name, ()) or not applies[extra] or (extra and applies[""]):
                continue
            found = packages.get(wanted)
            places = [each.place for each in (package, found) if each]
            if not (extra or any(place.startswith(within) for place in places)):
                continue
            version = _version(found.version) if found else None
            if not found or (version and not requirement.specifier.contains(version, True)):
                has = f"{wanted} is {found.version}" if found else "that is missing"
                subject = f"{name}[{extra}]" if extra else name
                yield f"{subject} {package.version} requires {requirement}, but {has}"
            # A system's package manager has its own idea of extras, so only pip's packages ask.
            elif extra or package.place.startswith(VENV):
                asked = ((wanted, canonicalize_name(each)) for each in sorted(requirement.extras))
                queue += [each for each in asked if each not in queue]


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None
