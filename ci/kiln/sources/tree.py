"""Lists, hashes and copies the files of a source folder, and finds its gaps.

In a checkout, git says which files the folder has. Elsewhere the .gitignore files do.
"""

import glob
import hashlib
import os
import posixpath
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError
from kiln.files import EPOCH, sha256_file
from kiln.masking import hide_login
from kiln.sources import checkout
from kiln.wheels.rewrite import placeholder

_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
_LARGEST_POINTER = 1024
# Dagger 1.0 writes this file during calls, and hides it from a module. So it is never source.
DAGGER_LOCK = "dagger.lock"
_MOST_NAMED = 5

# `date_by_content` picks a time within about 32 years of the epoch, so every such time is past.
_DATED_NANOSECONDS = 10**18


class Gap(Enum):
    """Something that a source seems to hold and does not, such as an empty submodule's files."""

    EMPTY_SUBMODULE = "an empty submodule"
    LFS_POINTER = "a Git LFS pointer in place of a file"
    SPARSE = "a file that the sparse checkout leaves out"
    LINK = "a link to something outside it"
    NO_INDEX = "a git index that cannot be read, so .gitignore also hides tracked files"


@dataclass(frozen=True)
class Tree:
    """The hashed files of a folder."""

    folder: Path
    # Relative path -> "file:SHA256", "program:SHA256", "link:TARGET", or for a placeholder
    # "stand-in:". These words are hashed into keys.
    files: dict[str, str]
    # The files that git tracks, and the folder's gaps. Neither is in a key.
    tracked: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    gaps: dict[str, Gap] = field(default_factory=dict, compare=False)

    def matching(self, patterns: Sequence[str]) -> "Tree":
        """Returns a tree of only the plain files that these patterns match."""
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
        """Copy exactly what was hashed, with modes that do not depend on the checkout's.

        `target` may be a copy of an earlier tree. Then only the files that differ are written.
        """
        folders = {parent for name in self.files for parent in _parents(name)}
        kept = set(self._remove_others(target, "", folders)) if target.exists() else ()
        for folder in ("", *sorted(folders)):
            (target / folder).mkdir(parents=True, exist_ok=True)
            (target / folder).chmod(0o755)
        for name in (name for name in self.files if name not in kept):
            path, (kind, _, value) = target / name, self.files[name].partition(":")
            if kind == "link":
                path.symlink_to(value)
                continue
            if kind == "stand-in":
                path.write_bytes(placeholder(name))
            elif _copy(self.folder / name, path) != value:
                raise self._changed(name)
            path.chmod(_mode_of(kind))
            date_by_content(path, value or sha256_file(path))

    def _remove_others(self, copy: Path, below: str, folders: Collection[str]) -> Iterator[str]:
        """Yields the files of an earlier copy that this tree has too, and removes all else."""
        with os.scandir(copy / below) as listing:
            entries = list(listing)
        for entry in entries:
            name, status = below + entry.name, entry.stat(follow_symlinks=False)
            if not stat.S_ISDIR(status.st_mode):
                if (status.st_mode, status.st_size, status.st_mtime_ns) == self._as_copied(name):
                    yield name
                else:
                    Path(entry).unlink()
            elif name in folders:
                yield from self._remove_others(copy, f"{name}/", folders)
            else:
                shutil.rmtree(entry)

    def _as_copied(self, name: str) -> tuple[int, int, int] | None:
        """The mode, size and time of a file's copy. Kiln sets the time last, and from the hash."""
        kind, _, digest = self.files.get(name, "").partition(":")
        if kind == "stand-in":
            size, digest = len(content := placeholder(name)), hashlib.sha256(content).hexdigest()
        elif kind in ("file", "program"):
            try:
                size = os.lstat(f"{self.folder}/{name}").st_size
            except OSError:
                return None
        else:
            return None
        return stat.S_IFREG | _mode_of(kind), size, _time_of(digest)

    def contents(self) -> dict[str, bytes]:
        """Read exactly what was hashed. The tree must have only plain files."""
        found = {}
        for name, entry in self.files.items():
            try:
                found[name] = (self.folder / name).read_bytes()
            except FileNotFoundError:
                raise self._changed(name) from None
            if hashlib.sha256(found[name]).hexdigest() != entry.partition(":")[2]:
                raise self._changed(name)
        return found

    def _changed(self, name: str) -> InputError:
        cause = f"{self.folder / name} changed after the build was planned"
        return InputError(cause, "Run the build again.")


class Listing:
    """The tracked and untracked files of a folder, and its gaps. Names start at the folder."""

    def __init__(
        self, folder: Path, project: Path, exclude: Sequence[str], skip: Collection[Path]
    ) -> None:
        self.tracked: set[str] = set()
        self.untracked: set[str] = set()
        self.gaps: dict[str, Gap] = {}
        self._folder, self._base = folder, os.path.join(folder, "")  # noqa: PTH118
        self._exclude, self._skip = exclude, {str(path) for path in skip}
        self._spec = GitIgnoreSpec.from_lines(exclude)
        self._own: checkout.IgnoreRules = ((self._base, self._spec),) if exclude else ()
        self._is_open, self._is_clean = cache(self._is_open_folder), cache(self._is_clean_folder)
        self._outputs: set[str] = set()

        top = checkout.top_of(folder)
        # A folder that the stack names is source even where git ignores all of it.
        if not (top and self._add_checkout(top, folder)):
            self.untracked.update(self._by_rules(project))
        elif any(pattern.startswith("!") for pattern in exclude):
            self.untracked.update(self._let_back_in(project))

    def _add_checkout(self, top: Path, folder: Path) -> bool:
        """Adds the folder's files by git. Returns whether git lists any."""
        if (found := checkout.tracked_files(top, folder)) is None:
            self.gaps[os.path.relpath(top / ".git", self._folder)] = Gap.NO_INDEX
            return False
        for name in found.files:
            path = f"{top}/{name}"
            if not self._admits(path):
                continue
            if _is_file_or_link(path):
                self.tracked.add(self._name(path))
            elif name in found.sparse:
                self.gaps[self._name(path)] = Gap.SPARSE
        for name in found.submodules:
            if self._admits(f"{top}/{name}/"):
                self._add_inner(top / name)
        for other in (f"{top}/{name}" for name in found.others):
            if not (self._admits(other) and self._is_new_source(other.removesuffix("/"))):
                continue
            if other.endswith("/"):
                self._add_inner(Path(other))
            elif self._name(other) not in self.tracked:
                self.untracked.add(self._name(other))
        return bool(found or found.others)

    def _add_inner(self, folder: Path) -> None:
        """Adds a submodule or a nested clone. The ignore rules around it do not apply inside."""
        if folder.is_symlink() or folder.is_file():
            self.untracked.add(self._name(str(folder)))
        elif not folder.exists() or not {*os.listdir(folder)} - {".git"}:  # noqa: PTH208
            self.gaps[self._name(str(folder)) or "."] = Gap.EMPTY_SUBMODULE
        elif not (checkout.is_top(folder) and self._add_checkout(folder, folder)):
            paths = checkout.walk_unignored(folder, (), self._own, self._skip)
            self.untracked.update(map(self._name, paths))

    def _by_rules(self, project: Path) -> Iterator[str]:
        rules = checkout.ignore_rules_above(self._folder, project)
        if checkout.is_ignored(self._base, rules):
            rules = ()
        return map(self._name, checkout.walk_unignored(self._folder, rules, self._own, self._skip))

    def _let_back_in(self, project: Path) -> Iterator[str]:
        """Ignored files that a `!PATTERN` names.

        In `["/*", "!/csrc"]` it only takes back the pattern before it, so what git ignores inside
        csrc stays out.
        """
        leaving_out = GitIgnoreSpec.from_lines(p for p in self._exclude if not p.startswith("!"))
        listed = self.tracked | self.untracked
        folders = {parent for name in listed for parent in _parents(name)}
        for name in self._by_rules(project):
            if name in listed or (match := self._spec.check_file(name)).include is not False:
                continue
            if not any(
                leaving_out.match_file(f"{parent}/")
                and self._spec.check_file(f"{parent}/").index == match.index
                for parent in folders.intersection(_parents(name))
            ):
                yield name

    def _name(self, path: str) -> str:
        return f"{path}/".removeprefix(self._base)[:-1]

    def _admits(self, path: str) -> bool:
        """Whether `exclude` and `skip` keep a path. A folder's path ends in a slash."""
        if path == self._base:
            return True
        if path in self._skip or checkout.is_ignored(path, self._own):
            return False
        return self._is_open(posixpath.dirname(path.removesuffix("/")))

    def _is_open_folder(self, folder: str) -> bool:
        # git lists a deleted file even if a link has taken the place of its folder.
        return folder == str(self._folder) or (
            not Path(folder).is_symlink() and self._admits(f"{folder}/")
        )

    def _is_new_source(self, path: str) -> bool:
        """Whether an untracked file or folder is neither a cache nor kiln's output."""
        is_in_source = self._is_clean(posixpath.dirname(path))
        return is_in_source and path not in self._outputs and not checkout.is_generated(Path(path))

    def _is_clean_folder(self, folder: str) -> bool:
        self._outputs |= checkout.outputs_in(Path(folder))
        return folder == str(self._folder) or self._is_new_source(folder)


def scan(folder: Path, project: Path, exclude: Sequence[str], skip: Collection[Path]) -> Tree:
    """Hashes the folder's files, except `exclude`, `skip` and Dagger's lock.

    Outside a checkout, the .gitignore files from `project` down decide which files it has.
    """
    try:
        listing = Listing(folder, project, [DAGGER_LOCK, *exclude], skip)
        names = sorted(listing.tracked | listing.untracked)
        files, doubtful = {}, []
        for name in names:
            files[name], may_be_gap = _entry_of(f"{folder}/{name}")
            doubtful += [name] * may_be_gap
        gaps = listing.gaps | dict(_gaps_of_files(folder, names, doubtful))
        return Tree(folder, files, frozenset(listing.tracked), gaps)
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}",
            "Fix its permissions, or leave it out with the source's `exclude`.",
        ) from error


def scan_path(path: Path, project: Path, skip: Collection[Path]) -> Tree:
    """Hashes a folder or one file. A file gives the tree of its folder, with that file alone."""
    if path.is_dir():
        return scan(path, project, (), skip)
    return scan(path.parent, project, ["/*", f"!/{glob.escape(path.name)}"], skip)


def date_by_content(path: Path, digest: str) -> None:
    """Give a file that a builder will be sent a time that only this content has.

    BuildKit and Dagger keep what they were sent, and take a file of the same size and time for
    unchanged. With this time they are right, and an unchanged file is not sent again.
    """
    os.utime(path, ns=(_time_of(digest), _time_of(digest)), follow_symlinks=False)


def _time_of(digest: str) -> int:
    return EPOCH * 10**9 + int(digest[:16], 16) % _DATED_NANOSECONDS


def _mode_of(kind: str) -> int:
    return 0o755 if kind == "program" else 0o644


def gaps_of_commit(folder: Path) -> dict[str, Gap]:
    """Returns the gaps of a fetched commit, in which only a submodule can be an empty folder."""
    names, found = [], {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or path.is_file():
            names.append(name)
        elif not any(path.iterdir()):
            found[name] = Gap.EMPTY_SUBMODULE
    return found | dict(_gaps_of_files(folder, names, names))


def unexpected_gaps(
    gaps: Mapping[str, Gap], submodules: Sequence[str] | None, unchecked: Sequence[str]
) -> dict[Gap, list[str]]:
    """Groups by kind the gaps that the stack's `submodules` and `unchecked` do not excuse."""
    spec, found = GitIgnoreSpec.from_lines(unchecked), dict[Gap, list[str]]()
    for name, gap in sorted(gaps.items()):
        if gap is Gap.EMPTY_SUBMODULE:
            is_wanted = submodules is None or any(map(Path(name).is_relative_to, submodules))
            if not (is_wanted or name == ".") or spec.match_file(f"{name}/"):
                continue
        if not spec.match_file(name):
            found.setdefault(gap, []).append(name)
    return found


def describe_gaps(source: str, gap: Gap, names: Iterable[str]) -> str:
    return f"{hide_login(source)} has {gap.value}: {gaps_named(names)}"


def gaps_named(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def bringing_back(ignored: Iterable[str], listed: Iterable[str]) -> list[str]:
    """Returns the `exclude` patterns that bring back these ignored files.

    As in git, a file comes back only with the folder that hides it.
    """
    folders = {parent for name in listed for parent in _parents(name)}
    tops = ([name, *(f"{up}/" for up in _parents(name) if up not in folders)] for name in ignored)
    return sorted({f"!/{each[-1]}" for each in tops})


def _gaps_of_files(
    folder: Path, names: Collection[str], doubtful: Iterable[str]
) -> Iterator[tuple[str, Gap]]:
    """Yields the LFS pointers, and the links that leave the source, among the `doubtful` files.

    `names` are all that a build gets.
    """
    held: set[str] = set()
    for name in doubtful:
        path = folder / name
        if not path.is_symlink():
            if _is_pointer(path):
                yield name, Gap.LFS_POINTER
            continue
        held = held or {".", *names, *(str(up) for each in names for up in Path(each).parents)}
        written = posixpath.normpath(Path(name).parent / path.readlink())
        real = os.path.relpath(os.path.realpath(path), folder.resolve())
        # A link that leads nowhere here may lead to what the build makes.
        is_left_out = os.path.exists(path) and real not in held  # noqa: PTH110
        if is_left_out or written.partition("/")[0] in ("", "..") or real.partition("/")[0] == "..":
            yield name, Gap.LINK


def _is_pointer(file: Path) -> bool:
    if not len(_POINTER) < file.stat().st_size < _LARGEST_POINTER:
        return False
    content = file.read_bytes().replace(b"\r\n", b"\n")
    return content.startswith(_POINTER) and b"\noid sha256:" in content


def _parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _is_file_or_link(path: str) -> bool:
    """Like `isfile` or `islink`, but raises for an unreadable path, which is not a deleted one."""
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)


def _entry_of(path: str) -> tuple[str, bool]:
    """A file's entry, and whether it may be a gap. pathlib would take longer than the hash does."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return f"link:{Path(path).readlink()}", True
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        digest = hashlib.sha256(start := stream.read(1 << 16))
        while piece := stream.read(1 << 16):
            digest.update(piece)
    kind = "program" if mode & 0o100 else "file"
    return f"{kind}:{digest.hexdigest()}", start.startswith(_POINTER.strip())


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
