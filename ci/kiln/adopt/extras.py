"""Finds the packages that a project declares for its tests."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_USUAL = ("test", "tests", "testing")


def for_tests(project: str, extras: object, groups: object) -> list[Requirement]:
    """From its extras and its dependency groups. Tests are optional, so a bad entry is left out."""
    lists = {
        (kind, canonicalize_name(str(name))): entries
        for kind, table in (("extra", extras), ("group", groups))
        if isinstance(table, Mapping)
        for name, entries in table.items()
        if isinstance(entries, list | tuple)
    }

    def take(kind: str, name: str) -> Iterator[Requirement]:
        """Each list is read once, which also ends a cycle."""
        entry: Any
        for entry in lists.pop((kind, canonicalize_name(name)), ()):
            if isinstance(entry, Mapping):
                yield from take("group", str(entry.get("include-group")))
                continue
            with suppress(InvalidRequirement):
                found = Requirement(str(entry))
                found.name = canonicalize_name(found.name)
                if found.name != canonicalize_name(project):
                    yield found
                else:
                    yield from (r for extra in sorted(found.extras) for r in take("extra", extra))

    return [each for kind in ("extra", "group") for name in _USUAL for each in take(kind, name)]
