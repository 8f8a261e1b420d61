"""Stands in for `git ls-files`, where a checkout has its index but git cannot be asked.

A Dagger module has neither git nor the history, and git refuses another user's checkout.
dulwich takes long to import, so each function imports what it needs.
"""

import codecs
import io
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

# A path and whether it is a folder -> whether one file of patterns ignores it, or None.
_Rule = Callable[[Path, bool], bool | None]


def git_dir(top: Path) -> Path:
    """The .git of a linked worktree or a submodule is a file that names the folder."""
    if not (top / ".git").is_file():
        return top / ".git"
    return top / os.fsdecode((top / ".git").read_bytes()).removeprefix("gitdir:").strip()


def index(top: Path) -> list[tuple[str, int, bool]] | None:
    """Each name, its mode and whether the checkout is sparse there. None if it cannot be read."""
    from dulwich.index import EXTENDED_FLAG_SKIP_WORKTREE, read_index, read_index_header

    if not (file := git_dir(top) / "index").is_file():
        # A new repository has no index yet.
        return [] if (top / ".git").is_dir() else None
    try:
        with file.open("rb") as stream:
            version = read_index_header(stream)[0]
            stream.seek(0)
            entries = list(read_index(stream))
            # The entries of a split index are in another file, in a form that only git reads.
            if stream.read(4) == b"link":
                return None
    except Exception:  # dulwich has no one class for a damaged index.
        return None
    # In version 4, dulwich misreads the name that follows a long one.
    if version == 4 and any(len(entry.name) > 127 for entry in entries):
        return None
    return [
        (
            os.fsdecode(e.name).rstrip("/"),
            e.mode,
            bool(e.extended_flags & EXTENDED_FLAG_SKIP_WORKTREE),
        )
        for e in entries
    ]


def not_ignored(top: Path, below: Path, submodules: Collection[str]) -> Iterator[str]:
    """The files that no rule ignores, and with a trailing slash each nested clone."""
    folder = git_dir(top)
    # Linked worktrees share this file with the main one.
    shared = folder.parent.parent if folder.parent.name == "worktrees" else folder

    def walk(folder: Path, rules: list[_Rule]) -> Iterator[str]:
        rules = [_rule(folder, folder / ".gitignore"), *rules]
        for path in folder.iterdir():
            if path.name == ".git" or not (
                path.is_relative_to(below) or below.is_relative_to(path)
            ):
                continue
            name, is_folder = (
                path.relative_to(top).as_posix(),
                path.is_dir() and not path.is_symlink(),
            )
            verdicts = (rule(path, is_folder) for rule in rules)
            if name in submodules or next((each for each in verdicts if each is not None), False):
                continue
            if is_folder:
                yield from [f"{name}/"] if (path / ".git").exists() else walk(path, rules)
            elif path.is_symlink() or path.is_file():
                yield name

    return walk(top, [_rule(top, shared / "info/exclude")])


def _rule(base: Path, file: Path) -> _Rule:
    """pathspec also matches all that lies below a folder, which git does not."""
    from dulwich.ignore import IgnoreFilter, read_ignore_patterns

    if file.is_symlink() or not file.is_file():
        return lambda *_: None
    content = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    patterns = IgnoreFilter(read_ignore_patterns(content)).patterns[::-1]

    def verdict(path: Path, is_folder: bool) -> bool | None:
        name = os.fsencode(path.relative_to(base))
        return next((each.is_exclude for each in patterns if each.matches(name, is_folder)), None)

    return verdict
