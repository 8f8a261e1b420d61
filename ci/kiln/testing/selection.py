"""Which test areas a change calls for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from kiln.errors import InputError, choices
from kiln.stack.automation import Area, Tests


@dataclass(frozen=True)
class Changes:
    """Paths from the repository's top, or the reason why every area runs."""

    paths: Sequence[str] = ()
    base: str = ""
    everything: str = ""
    # The stack's own files.
    own: Collection[str] = ()


@dataclass(frozen=True)
class Choice:
    area: str
    runs: bool
    why: str


def choose(tests: Tests, changes: Changes) -> list[Choice]:
    widest = _first(tests.run_all, changes.paths)
    widest = widest or next((path for path in changes.paths if path in changes.own), None)
    everything = changes.everything or (widest and f"{widest} changed, which runs every area")

    def choice(name: str, area: Area) -> Choice:
        if everything:
            return Choice(name, True, everything)
        if not area.paths:
            return Choice(name, True, "it names no paths")
        if path := _first(area.paths, changes.paths):
            return Choice(name, True, f"{path} changed")
        return Choice(name, False, f"none of its paths changed since {changes.base}")

    return [choice(name, area) for name, area in tests.areas.items()]


def named(areas: Mapping[str, Area], names: Sequence[str]) -> list[Choice]:
    for name in names:
        if name not in areas:
            raise InputError(f'--area: the stack has no area "{name}"', choices(name, areas))
    return [Choice(name, True, "it was asked for") for name in dict.fromkeys(names)]


def _first(patterns: Sequence[str], paths: Sequence[str]) -> str | None:
    return next(filter(GitIgnoreSpec.from_lines(patterns).match_file, paths), None)
