"""Finds files that two wheels both hold, with other contents. The one installed last wins."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kiln.binaries.contents import open_wheel
from kiln.wheels.outline import installed_path


def in_wheels(wheels: Sequence[Path]) -> dict[str, list[str]]:
    """Maps each such path to the wheels' projects."""
    held: dict[str, dict[str, int]] = {}
    for wheel in wheels:
        with open_wheel(wheel) as archive:
            for member in (each for each in archive.infolist() if not each.is_dir()):
                path = installed_path(member.filename)
                held.setdefault(path, {})[wheel.name.partition("-")[0]] = member.CRC
    return {path: list(owners) for path, owners in held.items() if len({*owners.values()}) > 1}


def warnings(shared: Mapping[str, Sequence[str]], allowed: Sequence[str]) -> Iterator[str]:
    """One for each set of wheels."""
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
