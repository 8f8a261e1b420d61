"""What git knows of the files in one checkout. Its submodules are checkouts of their own."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from kiln.sources import git_command, ignoring, without_git

_SUBMODULE_MODE = 0o160000
# In a copy of a commit that has no .git: the names of the commit's files.
_SAVED = ".kiln/tracked-files"


@dataclass
class Tracked:
    """Each path starts at the top of the checkout."""

    files: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)
    # The files and submodules that a sparse checkout need not have on the disk.
    sparse: set[str] = field(default_factory=set)
    # What is untracked and not ignored, where a trailing slash marks another checkout.
    others: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.files or self.submodules)

    def add(self, name: str, mode: int = 0, *, sparse: bool = False) -> None:
        # An index that came with a download may name any path.
        if not {"", ".", "..", ".git"}.isdisjoint(name.split("/")):
            return
        (self.submodules if mode == _SUBMODULE_MODE else self.files).append(name)
        if sparse:
            self.sparse.add(name)


def is_top(folder: Path) -> bool:
    return os.path.lexists(folder / ".git") or (folder / _SAVED).is_file()


def top_of(path: Path) -> Path | None:
    return next(filter(is_top, (path, *path.parents)), None)


def read(top: Path, below: Path) -> Tracked | None:
    """Of one file or folder. None if the checkout has no index that can be read."""
    prefix = below.relative_to(top).as_posix()
    if not os.path.lexists(top / ".git"):
        return _from_saved(top, prefix)
    asked = _from_git(top, prefix)
    return _from_index(top, prefix) if asked is None else asked


def save(top: Path) -> None:
    """Mark every file of a copy as tracked, so that no ignore rule takes one away later."""
    saved = top / _SAVED
    # The commit is someone else's, so nothing is written through what it has put there.
    if saved.parent.is_symlink() or saved.parent.is_file():
        saved.parent.unlink()
    shutil.rmtree(saved.parent, ignore_errors=True)
    paths = (path for path in top.rglob("*") if path.is_symlink() or path.is_file())
    names = sorted(os.fsencode(path.relative_to(top)) for path in paths)
    saved.parent.mkdir()
    saved.write_bytes(b"\0".join(names))


def has_commits(top: Path) -> bool:
    return git_command.run(top, "rev-parse", "--verify", "HEAD", env=_only(top)).ok


def _only(top: Path) -> dict[str, str]:
    """Keeps git from going on to a checkout that lies around this one."""
    return {"GIT_CEILING_DIRECTORIES": str(top.parent), "GIT_LITERAL_PATHSPECS": "1"}


def _from_git(top: Path, prefix: str) -> Tracked | None:
    options = ("-t", "--stage", "--others", "--exclude-standard", "--", prefix)
    # Quoted names are ASCII, whatever bytes they stand for.
    settings = ("-c", "core.quotePath=true", "-c", "core.fsmonitor=false")
    result = git_command.run(top, "ls-files", *options, settings=settings, env=_only(top))
    if not result.ok:
        return None
    found = Tracked()
    for line in result.output.splitlines():
        if line.startswith("? "):
            found.others.append(_unquoted(line[2:]))
        else:
            facts, _, name = line.partition("\t")
            found.add(_unquoted(name), int(facts.split()[1], 8), sparse=line[0] == "S")
    return found


def _unquoted(name: str) -> str:
    if not name.startswith('"'):
        return name
    return os.fsdecode(name[1:-1].encode().decode("unicode_escape").encode("latin-1"))


def _from_index(top: Path, prefix: str) -> Tracked | None:
    if (entries := without_git.index(top)) is None:
        return None
    found = Tracked()
    for name, mode, is_sparse in entries:
        if _is_below(name, prefix):
            found.add(name, mode, sparse=is_sparse)
    found.others += without_git.not_ignored(top, top / prefix, found.submodules)
    return found


def _from_saved(top: Path, prefix: str) -> Tracked:
    found, folder = Tracked(), top / prefix
    for name in map(os.fsdecode, (top / _SAVED).read_bytes().split(b"\0")):
        if _is_below(name, prefix):
            found.add(name)
    if folder.is_dir():
        paths = ignoring.walk(folder, ignoring.rules_above(folder, top), (), ())
        found.others += (os.path.relpath(path, top) for path in paths)
    return found


def _is_below(name: str, prefix: str) -> bool:
    return prefix in (".", name) or name.startswith(f"{prefix}/")
