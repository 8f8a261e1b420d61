"""Which files a source folder has: in a checkout what git says, and else what is not ignored."""

import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.sources import ignoring, tracked
from kiln.sources.gaps import Gap


class Listing:
    """All names start at the folder."""

    def __init__(
        self, folder: Path, project: Path, exclude: Sequence[str], skip: Collection[Path]
    ) -> None:
        self.tracked: set[str] = set()
        self.untracked: set[str] = set()
        self.gaps: dict[str, Gap] = {}
        self._folder, self._base = folder, os.path.join(folder, "")  # noqa: PTH118
        self._exclude, self._skip = exclude, {str(path) for path in skip}
        self._spec = GitIgnoreSpec.from_lines(exclude)
        self._own: ignoring.Rules = ((self._base, self._spec),) if exclude else ()
        self._is_open, self._is_clean = cache(self._is_open_folder), cache(self._is_clean_folder)
        self._outputs: set[str] = set()

        top = tracked.top_of(folder)
        # A folder that the stack names is source even where git ignores all of it.
        if not (top and self._add_checkout(top, folder)):
            self.untracked.update(self._by_rules(project))
        elif any(pattern.startswith("!") for pattern in exclude):
            self.untracked.update(self._let_back_in(project))

    def _add_checkout(self, top: Path, folder: Path) -> bool:
        """Returns whether git has anything to say of the folder."""
        if (found := tracked.read(top, folder)) is None:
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
        """A submodule or a nested clone, which the ignore rules around it do not reach."""
        if folder.is_symlink() or folder.is_file():
            self.untracked.add(self._name(str(folder)))
        elif not folder.exists() or not {*os.listdir(folder)} - {".git"}:  # noqa: PTH208
            self.gaps[self._name(str(folder)) or "."] = Gap.EMPTY_SUBMODULE
        elif not (tracked.is_top(folder) and self._add_checkout(folder, folder)):
            paths = ignoring.walk(folder, (), self._own, self._skip)
            self.untracked.update(map(self._name, paths))

    def _by_rules(self, project: Path) -> Iterator[str]:
        rules = ignoring.rules_above(self._folder, project)
        if ignoring.is_ignored(self._base, rules):
            rules = ()
        return map(self._name, ignoring.walk(self._folder, rules, self._own, self._skip))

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
        """Whether `exclude` and `skip` leave a file in, or with a slash a folder."""
        if path == self._base:
            return True
        if path in self._skip or ignoring.is_ignored(path, self._own):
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
        return is_in_source and path not in self._outputs and not ignoring.is_generated(Path(path))

    def _is_clean_folder(self, folder: str) -> bool:
        self._outputs |= ignoring.outputs_in(Path(folder))
        return folder == str(self._folder) or self._is_new_source(folder)


def bringing_back(ignored: Iterable[str], listed: Iterable[str]) -> list[str]:
    """Patterns for `exclude`. As in git, a file comes back only with the folder that hides it."""
    folders = {parent for name in listed for parent in _parents(name)}
    tops = ([name, *(f"{up}/" for up in _parents(name) if up not in folders)] for name in ignored)
    return sorted({f"!/{each[-1]}" for each in tops})


def _parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def _is_file_or_link(path: str) -> bool:
    """Raises for one that cannot be read, which `isfile` would take for deleted."""
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)
