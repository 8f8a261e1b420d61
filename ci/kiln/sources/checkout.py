"""Lists the files of one git checkout. Its submodules are checkouts of their own.

The list comes from `git ls-files`, or from the index where git cannot be asked: a Dagger module has
no git, and git refuses another user's checkout. A folder outside any checkout is walked by its
.gitignore files. dulwich is slow to import, so each function imports what it needs of it.
"""

import codecs
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from pathspec import GitIgnoreSpec

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.sources import timeouts

# A git hook or alias sets these for its own repository. See `git rev-parse --local-env-vars`.
_REPOSITORY_VARIABLES = re.compile(
    "GIT_(DIR|COMMON_DIR|(IMPLICIT_)?WORK_TREE|INDEX_FILE|PREFIX|CONFIG|NAMESPACE|GRAFT_FILE"
    "|SHALLOW_FILE|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|QUARANTINE_PATH|.*_PATHSPECS)"
)
_SETTING_VARIABLES = re.compile("GIT_(?!EXEC_PATH$).*|XDG_CONFIG_HOME")
_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "HOME": "/nonexistent"}
_PROGRESS = re.compile(r"(remote: )?([A-Z][a-z]+ [a-z]+: +\d|Total \d)|Cloning into")

# These names are not source unless git tracks them.
_SKIPPED = {".git", ".kiln", "__pycache__"}
# A folder with one of these files is a cache or a virtual environment.
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
# This file lists what a build wrote to its output folder, one name on each line.
OUTPUT_MARKER = ".kiln-output"

# Each set of patterns, with the folder that it applies below, the outermost first.
IgnoreRules = tuple[tuple[str, GitIgnoreSpec], ...]

# Given a path and whether it is a folder, says whether it is ignored. None: no pattern matches.
_Rule = Callable[[Path, bool], bool | None]

_SUBMODULE_MODE = 0o160000
# A copy of a commit has no .git, so this file lists the commit's files.
_SAVED = ".kiln/tracked-files"


@dataclass
class Tracked:
    """The files of a checkout. Each path starts at its top."""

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


def tracked_files(top: Path, below: Path) -> Tracked | None:
    """Lists one file or folder of a checkout. Returns None if its index cannot be read."""
    prefix = below.relative_to(top).as_posix()
    if not os.path.lexists(top / ".git"):
        return _from_saved(top, prefix)
    asked = _from_git(top, prefix)
    return _from_index(top, prefix) if asked is None else asked


def save_tracked(top: Path) -> None:
    """Marks every file of a copy as tracked, so that no ignore rule hides one later."""
    saved = top / _SAVED
    # The commit is untrusted: do not write through a link that it has put there.
    if saved.parent.is_symlink() or saved.parent.is_file():
        saved.parent.unlink()
    shutil.rmtree(saved.parent, ignore_errors=True)
    paths = (path for path in top.rglob("*") if path.is_symlink() or path.is_file())
    names = sorted(os.fsencode(path.relative_to(top)) for path in paths)
    saved.parent.mkdir()
    saved.write_bytes(b"\0".join(names))


def has_commits(top: Path) -> bool:
    return run_git(top, "rev-parse", "--verify", "HEAD", env=_confined_to(top)).ok


def git_dir(top: Path) -> Path:
    """Returns git's folder. In a linked worktree or a submodule, .git is a file that names it."""
    if not (top / ".git").is_file():
        return top / ".git"
    return top / os.fsdecode((top / ".git").read_bytes()).removeprefix("gitdir:").strip()


def read_git_index(top: Path) -> list[tuple[str, int, bool]] | None:
    """Returns each entry's name, mode and sparse flag, or None if the index cannot be read."""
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


def run_git(
    folder: Path,
    *arguments: str,
    settings: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> process.Result:
    """Runs a local git command, with the user's settings."""
    return _run([*_git_command(_REPOSITORY_VARIABLES, env or {}), *settings], folder, arguments)


def run_git_isolated(folder: Path, *arguments: str) -> process.Result:
    """Runs git with no setting, attribute, filter or hook of the user or of the system."""
    return _run(_git_command(_SETTING_VARIABLES, _NO_SETTINGS), folder, arguments)


async def run_git_remote(
    folder: Path, url: str, *arguments: str, env: Mapping[str, str] | None = None
) -> process.Result:
    """Runs a git command that talks to `url`, with the user's logins, and ends it if it stalls.

    The result has stdout and stderr as one text.
    """
    what = f"the git server of {url}"
    with tempfile.TemporaryDirectory() as work, timeouts.waiting_for(what):
        log = Path(work, "log")
        traced = {"GIT_TERMINAL_PROMPT": "0", "GIT_TRACE_PACKET": f"{work}/packets", **(env or {})}
        command = [*_git_command(_REPOSITORY_VARIABLES, traced), "-C", str(folder), *arguments]
        code = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_when_stalled, tasks.cancel_scope, Path(work), folder)
            code = await process.run_logged(command, env={}, cwd=Path(work), log=log)
            tasks.cancel_scope.cancel()
        if code is None:
            raise timeouts.NoAnswerError(what, timeouts.SILENCE_SECONDS)
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    said = "\n".join(line for line in lines if not _PROGRESS.match(line))
    return process.Result(code, said, said)


def git_answer(folder: Path, *arguments: str) -> str:
    """Returns what a git command prints, or "" if it fails."""
    done = run_git(folder, *arguments)
    return done.output.strip() if done.ok else ""


def written_by_kiln(folder: Path) -> set[str]:
    """Returns the files that a build wrote to this output folder."""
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
    """Returns the paths of kiln's output in this folder, with its marker file."""
    outputs = written_by_kiln(folder)
    return {str(folder / name) for name in (OUTPUT_MARKER, *outputs)} if outputs else set()


def is_generated(path: Path) -> bool:
    # Path.exists would raise for an unreadable folder, which the caller reports itself.
    marked = (os.path.exists(path / marker) for marker in _MARKERS)  # noqa: PTH110
    return path.name in _SKIPPED or (not path.is_symlink() and any(marked))


def ignore_rules_above(folder: Path, top: Path) -> IgnoreRules:
    """Returns the rules of the .gitignore files from `top` down to the folder's parent."""
    parents = (parent for parent in reversed(folder.parents) if parent.is_relative_to(top))
    return tuple(rule for parent in parents for rule in _gitignore_of(parent))


def is_ignored(path: str, rules: IgnoreRules) -> bool:
    for base, spec in reversed(rules):
        verdict = spec.check_file(path.removeprefix(base)).include
        if verdict is not None:
            return verdict
    return False


def walk_unignored(
    folder: Path, rules: IgnoreRules, own: IgnoreRules, skip: Collection[str]
) -> Iterator[str]:
    """Yields the files and links that `rules`, each .gitignore and then `own` do not ignore."""
    rules += _gitignore_of(folder)
    if outputs := outputs_in(folder):
        skip = {*skip, *outputs}
    with os.scandir(folder) as listing:
        entries = [e for e in listing if e.name not in _SKIPPED and e.path not in skip]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            child = Path(entry.path)
            if not (is_ignored(f"{child}/", rules + own) or is_generated(child)):
                yield from walk_unignored(child, rules, own, skip)
        elif (entry.is_symlink() or entry.is_file()) and not is_ignored(entry.path, rules + own):
            yield entry.path


def _run(git: list[str], folder: Path, arguments: tuple[str, ...]) -> process.Result:
    what = f"git {arguments[0]} in {folder}"
    with timeouts.waiting_for(what):
        result = process.run([*git, "-C", folder, *arguments], timeout=timeouts.TOTAL_SECONDS)
    if result.code == 124:
        raise ServiceError(
            f"{what} did not end in {timeouts.TOTAL_SECONDS:g} s",
            "Check that disk, then try again.",
        )
    return result


async def _cancel_when_stalled(scope: anyio.CancelScope, logs: Path, folder: Path) -> None:
    """Cancels once the logs and packs stop growing. Each packet adds to one of them."""
    packs = (folder / ".git/objects/pack", folder / "objects/pack")
    size, since = 0, anyio.current_time()
    while anyio.current_time() - since < timeouts.SILENCE_SECONDS:
        await anyio.sleep(timeouts.SILENCE_SECONDS / 40)
        with suppress(FileNotFoundError):
            now = sum(file.stat().st_size for each in (logs, *packs) for file in each.glob("*"))
            if now != size:
                size, since = now, anyio.current_time()
    scope.cancel()


def _git_command(dropped: re.Pattern[str], env: Mapping[str, str]) -> list[str]:
    unset = [word for name in os.environ if dropped.fullmatch(name) for word in ("-u", name)]
    return ["env", *unset, *(f"{name}={value}" for name, value in env.items()), "git"]


def _gitignore_of(folder: Path) -> IgnoreRules:
    if not (file := folder / ".gitignore").is_file():
        return ()
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return ((os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines)),)  # noqa: PTH118


def _untracked_files(top: Path, below: Path, submodules: Collection[str]) -> Iterator[str]:
    """Yields the files that no rule ignores, and each nested clone with a trailing slash."""
    folder = git_dir(top)
    # Linked worktrees share this file with the main one.
    shared = folder.parent.parent if folder.parent.name == "worktrees" else folder

    def walk(folder: Path, rules: list[_Rule]) -> Iterator[str]:
        rules = [_read_rule(folder, folder / ".gitignore"), *rules]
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

    return walk(top, [_read_rule(top, shared / "info/exclude")])


def _read_rule(base: Path, file: Path) -> _Rule:
    """Reads a file of ignore patterns with dulwich.

    pathspec would also match all that lies below a folder, which git does not.
    """
    from dulwich.ignore import IgnoreFilter, read_ignore_patterns

    if file.is_symlink() or not file.is_file():
        return lambda *_: None
    content = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))
    patterns = IgnoreFilter(read_ignore_patterns(content)).patterns[::-1]

    def verdict(path: Path, is_folder: bool) -> bool | None:
        name = os.fsencode(path.relative_to(base))
        return next((each.is_exclude for each in patterns if each.matches(name, is_folder)), None)

    return verdict


def _confined_to(top: Path) -> dict[str, str]:
    """Returns the variables that keep git from finding a checkout around this one."""
    return {"GIT_CEILING_DIRECTORIES": str(top.parent), "GIT_LITERAL_PATHSPECS": "1"}


def _from_git(top: Path, prefix: str) -> Tracked | None:
    options = ("-t", "--stage", "--others", "--exclude-standard", "--", prefix)
    # Quoted names are ASCII, whatever bytes they stand for.
    settings = ("-c", "core.quotePath=true", "-c", "core.fsmonitor=false")
    result = run_git(top, "ls-files", *options, settings=settings, env=_confined_to(top))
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
    if (entries := read_git_index(top)) is None:
        return None
    found = Tracked()
    for name, mode, is_sparse in entries:
        if _is_below(name, prefix):
            found.add(name, mode, sparse=is_sparse)
    found.others += _untracked_files(top, top / prefix, found.submodules)
    return found


def _from_saved(top: Path, prefix: str) -> Tracked:
    found, folder = Tracked(), top / prefix
    for name in map(os.fsdecode, (top / _SAVED).read_bytes().split(b"\0")):
        if _is_below(name, prefix):
            found.add(name)
    if folder.is_dir():
        paths = walk_unignored(folder, ignore_rules_above(folder, top), (), ())
        found.others += (os.path.relpath(path, top) for path in paths)
    return found


def _is_below(name: str, prefix: str) -> bool:
    return prefix in (".", name) or name.startswith(f"{prefix}/")
