"""Finds what a source seems to hold and does not, such as the files of an empty submodule."""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.masking import hide_login

_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
_LARGEST_POINTER = 1024
_MOST_NAMED = 5


class Gap(Enum):
    EMPTY_SUBMODULE = "an empty submodule"
    LFS_POINTER = "a Git LFS pointer in place of a file"
    SPARSE = "a file that the sparse checkout leaves out"
    LINK = "a link to something outside it"
    NO_INDEX = "a git index that cannot be read, so .gitignore also hides tracked files"


def of_files(folder: Path, names: Collection[str]) -> Iterator[tuple[str, Gap]]:
    """`names` are all the files and links that a build gets of the folder."""
    held: set[str] = set()
    for name in names:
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


def of_commit(folder: Path) -> dict[str, Gap]:
    """Of a fetched commit, in which only a submodule can be an empty folder."""
    names, found = [], {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or path.is_file():
            names.append(name)
        elif not any(path.iterdir()):
            found[name] = Gap.EMPTY_SUBMODULE
    return found | dict(of_files(folder, names))


def unexpected(
    gaps: Mapping[str, Gap], submodules: Sequence[str] | None, unchecked: Sequence[str]
) -> dict[Gap, list[str]]:
    """The names of each kind, but for those that the stack's two keys account for."""
    spec, found = GitIgnoreSpec.from_lines(unchecked), dict[Gap, list[str]]()
    for name, gap in sorted(gaps.items()):
        if gap is Gap.EMPTY_SUBMODULE:
            is_wanted = submodules is None or any(map(Path(name).is_relative_to, submodules))
            if not (is_wanted or name == ".") or spec.match_file(f"{name}/"):
                continue
        if not spec.match_file(name):
            found.setdefault(gap, []).append(name)
    return found


def describe(source: str, gap: Gap, names: Iterable[str]) -> str:
    return f"{hide_login(source)} has {gap.value}: {named(names)}"


def named(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _is_pointer(file: Path) -> bool:
    if not len(_POINTER) < file.stat().st_size < _LARGEST_POINTER:
        return False
    content = file.read_bytes().replace(b"\r\n", b"\n")
    return content.startswith(_POINTER) and b"\noid sha256:" in content
