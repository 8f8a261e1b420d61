"""Lists, hashes and copies the files of a source folder."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError
from kiln.files import sha256_file
from kiln.wheels.verbatim import placeholder

# Never source. The second set marks a folder as a cache or a virtual environment.
_SKIPPED = {".git", ".kiln", "__pycache__"}
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
# Lists the files that a build wrote to its output folder, one on each line.
OUTPUT_MARKER = ".kiln-output"

# Each set of patterns, with the folder that it applies below, the outermost first.
_Rules = tuple[tuple[str, GitIgnoreSpec], ...]


@dataclass(frozen=True)
class Tree:
    folder: Path
    # Relative path -> "file:SHA256", "program:SHA256", "link:TARGET", or for a placeholder
    # "stand-in:". These words are hashed into keys.
    files: dict[str, str]

    def matching(self, patterns: Sequence[str]) -> "Tree":
        """Only the plain files that these patterns match."""
        names = GitIgnoreSpec.from_lines(patterns).match_files(self.files) if patterns else ()
        files = {name: self.files[name] for name in map(str, names)}
        return Tree(self.folder, {n: e for n, e in files.items() if e.startswith("file:")})

    def with_placeholders(self, names: Collection[str]) -> "Tree":
        """The same tree, with placeholders for these files, so that only their names count."""
        return Tree(self.folder, self.files | dict.fromkeys(names, "stand-in:"))

    @property
    def placeholders(self) -> list[str]:
        return [name for name, entry in self.files.items() if entry == "stand-in:"]

    def copy_to(self, target: Path) -> None:
        """Copy exactly what was hashed, with modes that do not depend on the checkout's."""
        target.mkdir(parents=True)
        for name, entry in self.files.items():
            kind, _, value = entry.partition(":")
            path = target / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if kind == "link":
                path.symlink_to(value)
                continue
            if kind == "stand-in":
                path.write_bytes(placeholder(name))
            elif _copy(self.folder / name, path) != value:
                raise InputError(
                    f"{self.folder / name} changed after the build was planned",
                    "Run the build again.",
                )
            path.chmod(0o755 if kind == "program" else 0o644)


def scan(folder: Path, project: Path, exclude: Sequence[str], skip: Collection[Path]) -> Tree:
    """Hash what the .gitignore files from `project` down and then `exclude` let through."""
    rules: _Rules = ()
    for parent in reversed(folder.parents):
        if parent.is_relative_to(project):
            rules += _ignore_file(parent)
    # A folder that the stack names is source even where the project ignores it.
    if _ignored(f"{folder}/", rules):
        rules = ()
    own: _Rules = ((f"{folder}/", GitIgnoreSpec.from_lines(exclude)),) if exclude else ()
    try:
        entries = _walk(folder, rules, own, {str(path) for path in skip})
        start = len(str(folder)) + 1
        return Tree(folder, dict(sorted((e.path[start:], _describe(e)) for e in entries)))
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}",
            "Fix its permissions, or leave it out with the source's `exclude`.",
        ) from error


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


def _ignore_file(folder: Path) -> _Rules:
    path = folder / ".gitignore"
    if not path.is_file():
        return ()
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return ((os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines)),)  # noqa: PTH118


def _ignored(path: str, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.removeprefix(base)).include
        if verdict is not None:
            return verdict
    return False


def _walk(folder: Path, rules: _Rules, own: _Rules, skip: set[str]) -> Iterator[os.DirEntry[str]]:
    rules += _ignore_file(folder)
    if outputs := written_by_kiln(folder):
        skip = skip | {str(folder / name) for name in (OUTPUT_MARKER, *outputs)}
    with os.scandir(folder) as listing:
        entries = [e for e in listing if e.name not in _SKIPPED and e.path not in skip]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            child = Path(entry.path)
            marked = any((child / marker).exists() for marker in _MARKERS)
            if not marked and not _ignored(f"{entry.path}/", rules + own):
                yield from _walk(child, rules, own, skip)
        elif (entry.is_symlink() or entry.is_file()) and not _ignored(entry.path, rules + own):
            yield entry


def _describe(entry: os.DirEntry[str]) -> str:
    path = Path(entry.path)
    if entry.is_symlink():
        return f"link:{path.readlink()}"
    return f"{'program' if entry.stat().st_mode & 0o100 else 'file'}:{sha256_file(path)}"


def _copy(source: Path, target: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with source.open("rb") as reader, target.open("wb") as writer:
            while chunk := reader.read(1 << 20):
                digest.update(chunk)
                writer.write(chunk)
    except FileNotFoundError:
        return None
    return digest.hexdigest()
