"""Hashes and copies the files of a source folder."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError
from kiln.files import EPOCH, sha256_file
from kiln.sources.gaps import Gap, of_files
from kiln.sources.ignoring import OUTPUT_MARKER as OUTPUT_MARKER
from kiln.sources.ignoring import written_by_kiln as written_by_kiln
from kiln.sources.listing import Listing
from kiln.wheels.verbatim import placeholder

# The span of the times that stand for a content: about 32 years from the epoch, so all are past.
_DATED_NANOSECONDS = 10**18


@dataclass(frozen=True)
class Tree:
    folder: Path
    # Relative path -> "file:SHA256", "program:SHA256", "link:TARGET", or for a placeholder
    # "stand-in:". These words are hashed into keys.
    files: dict[str, str]
    # The files that git tracks, and what the folder only seems to hold. Neither is in a key.
    tracked: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    gaps: dict[str, Gap] = field(default_factory=dict, compare=False)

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
            date_by_content(path, value or sha256_file(path))
        for folder in {parent for name in self.files for parent in Path(name).parents}:
            (target / folder).chmod(0o755)


def date_by_content(path: Path, digest: str) -> None:
    """Give a file that a builder will be sent a time that only this content has.

    BuildKit and Dagger keep what they were sent, and take a file of the same size and time for
    unchanged. With this time they are right, and an unchanged file is not sent again.
    """
    time = EPOCH * 10**9 + int(digest[:16], 16) % _DATED_NANOSECONDS
    os.utime(path, ns=(time, time), follow_symlinks=False)


def scan(folder: Path, project: Path, exclude: Sequence[str], skip: Collection[Path]) -> Tree:
    """Hash the folder's files, but for `exclude` and `skip`.

    Outside a checkout, the .gitignore files from `project` down say which those are.
    """
    try:
        listing = Listing(folder, project, exclude, skip)
        names = sorted(listing.tracked | listing.untracked)
        files = {name: _describe(folder / name) for name in names}
        gaps = listing.gaps | dict(of_files(folder, names))
        return Tree(folder, files, frozenset(listing.tracked), gaps)
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}",
            "Fix its permissions, or leave it out with the source's `exclude`.",
        ) from error


def _describe(path: Path) -> str:
    if path.is_symlink():
        return f"link:{path.readlink()}"
    return f"{'program' if path.stat().st_mode & 0o100 else 'file'}:{sha256_file(path)}"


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
