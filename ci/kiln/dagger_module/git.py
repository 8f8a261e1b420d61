"""Fetches git sources through the Dagger engine."""

import fnmatch
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import dagger
from dagger import dag

from kiln.dagger_module.trees import export_tree
from kiln.errors import InputError, ServiceError
from kiln.oci.reference import is_loopback
from kiln.sources import timeouts
from kiln.sources.git import UNREACHABLE, over_https
from kiln.sources.kinds import GitSource


@dataclass(frozen=True)
class EngineGit:
    """A module's container has no git, but the engine has."""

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
    """Dagger 1.0 deprecates this call, and 0.21 has no other."""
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
        if UNREACHABLE.search(str(error)):
            raise ServiceError(
                f"git failed for {url}: {error}",
                "Check that the Dagger engine can reach it.",
            ) from error
        raise InputError(
            f"git failed for {url}: {error}",
            "Check the URL and the ref. A module cannot see a repository on your disk, nor "
            "complete a commit's id.",
        ) from error
