"""Makes sense of an uploaded checkout: its files and git's index, and none of its history."""

import os
from collections.abc import Iterator
from pathlib import Path

from dagger import dag
from pathspec import GitIgnoreSpec

from kiln.dagger_module.commands import OWN_FILE
from kiln.dagger_module.uploads import LARGE
from kiln.errors import InputError
from kiln.sources import checkout, tree

_GIT_DIR_ADVICE = 'Put --git-dir "$(git rev-parse --git-common-dir)" before the function\'s name.'


def link_up(source: Path, git_dir: Path | None) -> list[str]:
    """Point each .git file at its uploaded index, and return a warning for what is still missing.

    Such a file names a path on the caller's machine. `git_dir` is a folder on that path.
    """
    if git_dir and not (source / ".git").exists():
        raise InputError(
            "--git-dir needs a source that is the top of a checkout",
            "Pass the top as --source, and the stack file's path from there as --stack.",
        )
    warnings = []
    for top in _tops(source):
        if (top / ".git").is_file() and not (checkout.git_dir(top) / "index").is_file():
            if found := _index_folder(top, git_dir or source / ".git", is_main=top == source):
                (top / ".git").write_bytes(b"gitdir: " + os.fsencode(found))
            elif top == source and git_dir:
                raise InputError(
                    "--git-dir does not hold the index of this worktree", _GIT_DIR_ADVICE
                )
            elif top == source:
                warnings.append(
                    f"the source is a worktree whose index lies outside it. {_GIT_DIR_ADVICE}"
                )
        if names := _not_uploaded(source, top):
            warnings.append(
                f"git tracks files that a call does not upload: {tree.gaps_named(names)}"
            )
    return warnings


def _tops(source: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(source):
        if ".git" in (*folders, *files):
            yield Path(folder)
        folders[:] = [name for name in folders if name != ".git"]


def _index_folder(top: Path, uploaded: Path, *, is_main: bool) -> Path | None:
    """The longest end of the path in the .git file that exists in what was uploaded."""
    parts = checkout.git_dir(top).parts
    starts = [at for at, part in enumerate(parts) if part in ("worktrees", "modules")]
    folders = [uploaded.joinpath(*parts[start:]) for start in starts]
    # The main worktree's index, which lies there too, is not that of a linked one.
    if is_main and not (uploaded / "worktrees").exists():
        folders.append(uploaded)
    return next((folder for folder in folders if (folder / "index").is_file()), None)


def _not_uploaded(source: Path, top: Path) -> list[str]:
    paths = (top / name for name, _, _ in checkout.read_git_index(top) or ())
    missing = [path.relative_to(source).as_posix() for path in paths if not os.path.lexists(path)]
    return list(map(str, GitIgnoreSpec.from_lines(LARGE).match_files(missing)))


async def refuse_kiln_itself(source: Path) -> None:
    """Without --source, `dagger -m KILN call` hands a function the module's own folder."""
    if (source / OWN_FILE).is_file():
        caller = dag.current_workspace().directory("/", include=[OWN_FILE])
        if not await caller.exists(OWN_FILE):
            raise InputError(
                "the source is kiln's own folder, which takes six hours, and not your project",
                "Add --source . after the function's name, or run `dagger toolchain install` on "
                "kiln. To build kiln's own stack, add --stack release.",
            )
