"""Walks a folder that is in no checkout by its .gitignore files, and knows kiln's own output."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError

# No source unless git tracks it. The second set marks a folder as a cache or a virtual environment.
_SKIPPED = {".git", ".kiln", "__pycache__"}
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
# Lists the files that a build wrote to its output folder, one on each line.
OUTPUT_MARKER = ".kiln-output"

# Each set of patterns, with the folder that it applies below, the outermost first.
Rules = tuple[tuple[str, GitIgnoreSpec], ...]


def written_by_kiln(folder: Path) -> set[str]:
    marker = folder / OUTPUT_MARKER
    if not marker.is_file():
        return set()
    names = set(marker.read_text(encoding="utf-8", errors="replace").splitlines())
    if any("\0" in name or "\ufffd" in name for name in names):
        raise InputError(
            f"{marker} is damaged, so kiln cannot tell which files there are its own",
            "Delete it, with receipt.json and the wheels that kiln wrote beside it.",
        )
    return names


def outputs_in(folder: Path) -> set[str]:
    outputs = written_by_kiln(folder)
    return {str(folder / name) for name in (OUTPUT_MARKER, *outputs)} if outputs else set()


def is_generated(path: Path) -> bool:
    # Unlike Path's, this `exists` leaves a folder that cannot be read to the caller.
    marked = (os.path.exists(path / marker) for marker in _MARKERS)  # noqa: PTH110
    return path.name in _SKIPPED or (not path.is_symlink() and any(marked))


def _rules_of(folder: Path) -> Rules:
    if not (file := folder / ".gitignore").is_file():
        return ()
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return ((os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines)),)  # noqa: PTH118


def rules_above(folder: Path, top: Path) -> Rules:
    """Those of the .gitignore files from `top` down to the folder's parent."""
    parents = (parent for parent in reversed(folder.parents) if parent.is_relative_to(top))
    return tuple(rule for parent in parents for rule in _rules_of(parent))


def is_ignored(path: str, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.removeprefix(base)).include
        if verdict is not None:
            return verdict
    return False


def walk(folder: Path, rules: Rules, own: Rules, skip: Collection[str]) -> Iterator[str]:
    """The files and links that `rules`, each .gitignore on the way and then `own` let through."""
    rules += _rules_of(folder)
    if outputs := outputs_in(folder):
        skip = {*skip, *outputs}
    with os.scandir(folder) as listing:
        entries = [e for e in listing if e.name not in _SKIPPED and e.path not in skip]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            child = Path(entry.path)
            if not (is_ignored(f"{child}/", rules + own) or is_generated(child)):
                yield from walk(child, rules, own, skip)
        elif (entry.is_symlink() or entry.is_file()) and not is_ignored(entry.path, rules + own):
            yield entry.path
