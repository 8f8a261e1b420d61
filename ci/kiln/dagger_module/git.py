"""Fetches git sources through the Dagger engine."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import dagger
from dagger import dag

from kiln.errors import InputError, ServiceError
from kiln.oci.reference import is_loopback
from kiln.settings import hide_login
from kiln.sources import waiting
from kiln.sources.git import UNREACHABLE, over_https
from kiln.sources.kinds import GitSource


@dataclass(frozen=True)
class EngineGit:
    """A module's container has no git, but the engine has."""

    # Whether an ssh address is tried over https.
    anonymous: bool = False

    async def resolve(self, url: str, ref: str) -> str:
        with _git_errors(url, waiting.SILENCE_SECONDS):
            repository = dag.git(url)
            return await _commit_of(repository.head() if ref == "HEAD" else repository.ref(ref))

    async def checkout(self, source: GitSource, target: Path) -> None:
        url = over_https(source.url) if self.anonymous else source.url
        # A module sees nothing of a transfer, so only the first answer has a short limit.
        with _git_errors(url, waiting.SILENCE_SECONDS):
            commit = dag.git(url).ref(source.pin)
            await _commit_of(commit)
        with _git_errors(url, waiting.TOTAL_SECONDS):
            await commit.tree(discard_git_dir=True).export(str(target))
        # The engine fetches every submodule. git leaves an empty folder for one that it skips.
        if source.submodules is not None and (listing := target / ".gitmodules").is_file():
            for path in re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", listing.read_text("utf-8")):
                folder = (target / path).resolve()
                kept = any(folder.is_relative_to(target / name) for name in source.submodules)
                if not kept and folder.is_dir() and target in folder.parents:
                    shutil.rmtree(folder)
                    folder.mkdir()


async def _commit_of(ref: dagger.GitRef) -> str:
    """Dagger 1.0 deprecates this call, and 0.21 has no other."""
    return await ref.commit()


@contextmanager
def _git_errors(url: str, seconds: float) -> Iterator[None]:
    if "://" in url and is_loopback(urlsplit(url).hostname or ""):
        raise InputError(
            f"{hide_login(url)} is on your loopback, which the Dagger engine cannot reach",
            "Name an address that it can reach, or make the checkout a `path` source.",
        )
    what = f"the git server of {url}"
    try:
        with waiting.waiting_for(what), anyio.fail_after(seconds):
            yield
    except TimeoutError:
        raise waiting.NoAnswerError(what, seconds) from None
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
