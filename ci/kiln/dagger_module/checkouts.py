"""Gets sources into a function: the caller's uploaded checkout, and git's through the engine.

An upload has the files and git's index, and none of the history.
"""

import fnmatch
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import dagger
from dagger import dag
from pathspec import GitIgnoreSpec

from kiln import process
from kiln.dagger_module.hints import GIT_DIR
from kiln.dagger_module.inputs import LARGE
from kiln.dagger_module.volume_service import base_container
from kiln.errors import InputError, KilnError, ServiceError
from kiln.oci.reference import Reference, is_loopback
from kiln.oci.session import DeniedError
from kiln.sources import checkout, timeouts, tree
from kiln.sources.fetcher import Fetcher
from kiln.sources.git import UNREACHABLE, over_https
from kiln.sources.kinds import GitSource, LockQuery
from kiln.tasks import in_thread

_GIT_DIR_ADVICE = f"Put {GIT_DIR} before the function's name."


@dataclass(frozen=True)
class EngineGit:
    """Fetches git sources through the engine, as a module's container has no git."""

    # Whether an ssh address is tried over https.
    anonymous: bool = False

    async def resolve(self, url: str, ref: str) -> str:
        with _git_errors(url, timeouts.SILENCE_SECONDS):
            repository = dag.git(url)
            return await _commit_of(repository.head() if ref == "HEAD" else repository.ref(ref))

    async def checkout(self, source: GitSource, target: Path) -> None:
        url = over_https(source.url) if self.anonymous else source.url
        # A module sees nothing of a transfer, so only the first answer has a short limit.
        with _git_errors(url, timeouts.SILENCE_SECONDS):
            commit = dag.git(url).ref(source.pin)
            await _commit_of(commit)
        with _git_errors(url, timeouts.TOTAL_SECONDS):
            await export_tree(commit.tree(discard_git_dir=True), target)
        as_git_writes_it(target, source.submodules)


class EngineFetcher(Fetcher):
    """Asks the engine for an image's digest where the module cannot, as the engine has mirrors."""

    async def resolve(self, query: LockQuery) -> object:
        try:
            return await super().resolve(query)
        except (ServiceError, DeniedError):
            # The engine comes second, because Dagger may answer from a lock of its own.
            if query.section == "images" and not Reference.parse(query.key).on_loopback:
                with suppress(dagger.QueryError):
                    return (await dag.container().from_(query.key).image_ref()).rpartition("@")[2]
            raise


async def export_tree(directory: dagger.Directory, target: Path) -> Path:
    """Sends it as one tar file, because Dagger's export of many files can deadlock.

    See https://github.com/dagger/dagger/issues/6355.
    """
    container = base_container().with_mounted_directory("/tree", directory)
    archive = container.with_exec(["tar", "-cf", "/tree.tar", "-C", "/tree", "."]).file("/tree.tar")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        file = await archive.export(str(Path(folder, "tree.tar")))
        done = await in_thread(process.run, ["tar", "-xof", file, "-C", str(target)])
    if not done.ok:
        raise KilnError(
            f"the module cannot unpack its files: {done.complaint}",
            "Check the free space of the Dagger engine.",
        )
    return target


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


def as_git_writes_it(target: Path, submodules: Sequence[str] | None) -> None:
    """Makes the engine's checkout of a commit equal to the one that `HostGit` writes."""
    if submodules is not None:
        _empty_others(target.resolve(), submodules)
    # The engine drops only the .git at the top.
    for path in sorted(target.rglob(".git"), reverse=True):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    for path in (target, *target.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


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


def _empty_others(top: Path, wanted: Sequence[str]) -> None:
    """The engine fetches every submodule. git leaves an empty folder for one that it skips."""
    for folder in sorted(path.parent for path in top.glob("*/**/.git")):
        # As for git, a name stands for all below it, and may be a pattern.
        path = folder.relative_to(top)
        names = [str(each) for each in (path, *path.parents)]
        is_wanted = any(fnmatch.filter(names, os.path.normpath(name)) for name in wanted)
        if not is_wanted and folder.is_dir():
            shutil.rmtree(folder)
            folder.mkdir()


async def _commit_of(ref: dagger.GitRef) -> str:
    """Dagger 1.0 keeps this call for a module of 0.21, which has no other."""
    return await ref.commit()


@contextmanager
def _git_errors(url: str, seconds: float) -> Iterator[None]:
    if "://" in url and is_loopback(urlsplit(url).hostname or ""):
        raise InputError(
            f"{url} is on your loopback, which the Dagger engine cannot reach",
            "Name an address that it can reach, or make the checkout a `path` source.",
        )
    what = f"the git server of {url}"
    try:
        with timeouts.waiting_for(what), anyio.fail_after(seconds):
            yield
    except TimeoutError:
        raise timeouts.NoAnswerError(what, seconds) from None
    except dagger.QueryError as error:
        # The engine drops git's message, and gives this status for a host that does not answer.
        if UNREACHABLE.search(str(error)) or "exit status 128" in str(error):
            host = urlsplit(over_https(url)).hostname or url
            raise ServiceError(
                f"the Dagger engine could not get {url} from {host}: {error}",
                f"Check that the engine can reach {host}, and that the repository is there.",
            ) from error
        raise InputError(
            f"git failed for {url}: {error}",
            "Check the URL and the ref. A module cannot see a repository on your disk, nor "
            "complete a commit's id.",
        ) from error
