"""Resolves refs and checks out commits, with this machine's git and its credentials."""

import re
import shutil
from pathlib import Path
from typing import Protocol

from anyio import to_thread

from kiln import process
from kiln.errors import InputError, ServiceError

_UNREACHABLE = re.compile(
    r"Could not resolve|Failed to connect|Connection (refused|reset|timed out)|error: (429|5\d\d)"
)
# The user's settings must not change the bytes that are checked out.
_GIT = ("git", "-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "core.symlinks=true")


class Git(Protocol):
    async def resolve(self, url: str, ref: str) -> str:
        """The commit that a branch or tag points to."""

    async def checkout(self, url: str, commit: str, target: Path) -> None:
        """Write the files of a commit and its submodules, without git's own."""


class HostGit:
    async def resolve(self, url: str, ref: str) -> str:
        listing = await _git(url, None, "ls-remote", "--", url, ref, f"{ref}^{{}}")
        commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
        # git's own order of preference. ^{} is the commit behind an annotated tag.
        for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if commit := commits.get(f"{name}^{{}}") or commits.get(name):
                return commit
        raise InputError(
            f'{url} has no branch or tag "{ref}"', "Correct the ref. Write a commit id in full."
        )

    async def checkout(self, url: str, commit: str, target: Path) -> None:
        target.mkdir(parents=True)
        await _git(url, target, "init", "--quiet")
        await _git(url, target, "remote", "add", "--", "origin", url)
        try:
            await _git(url, target, "fetch", "--quiet", "--depth=1", "origin", commit)
        except InputError:
            # Some servers hand out only what a ref points to.
            await _git(url, target, "fetch", "--quiet", "--tags", "origin")
        await _git(url, target, "checkout", "--quiet", "--detach", commit)
        await _git(url, target, "submodule", "update", "--quiet", "--init", "--recursive")
        for path in list(target.rglob(".git")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


async def _git(url: str, cwd: Path | None, *arguments: str) -> str:
    result = await to_thread.run_sync(
        lambda: process.run([*_GIT, *arguments], cwd=cwd, env={"GIT_TERMINAL_PROMPT": "0"}),
        abandon_on_cancel=True,
    )
    if result.ok:
        return result.output
    cause = f"git {arguments[0]} failed for {url}: {result.complaint}"
    if _UNREACHABLE.search(result.errors):
        raise ServiceError(cause, "Check your network and proxy settings, then try again.")
    raise InputError(cause, "Check the URL and the ref, and that `git ls-remote URL` works.")
