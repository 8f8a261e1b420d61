"""Resolves refs and checks out commits, with this machine's git and its credentials."""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from anyio import to_thread

from kiln import process
from kiln.errors import InputError, ServiceError
from kiln.sources.kinds import GitSource

_UNREACHABLE = re.compile(
    r"Could not resolve|Failed to connect|Connection (refused|reset|timed out)|error: (429|5\d\d)"
)
# The user's settings must not change the bytes that are checked out.
_GIT = ("git", "-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", "core.symlinks=true")
_ANONYMOUS = {
    "GIT_ALLOW_PROTOCOL": "https:http:git",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS": "",
    "GIT_CONFIG_COUNT": "0",
    "GIT_CONFIG_GLOBAL": os.devnull,
    # For .netrc.
    "HOME": "/nonexistent",
}


class Git(Protocol):
    async def resolve(self, url: str, ref: str) -> str:
        """The commit that a branch or tag points to."""

    async def checkout(self, source: GitSource, target: Path) -> None:
        """Write the files of a commit and its submodules, without git's own."""


@dataclass(frozen=True)
class HostGit:
    # For addresses that someone else chose: no login, no ssh and no repository on this machine.
    anonymous: bool = False

    async def resolve(self, url: str, ref: str) -> str:
        listing = await self._git(url, None, "ls-remote", "--", url, ref, f"{ref}^{{}}")
        commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
        # git's own order of preference. ^{} is the commit behind an annotated tag.
        for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if commit := commits.get(f"{name}^{{}}") or commits.get(name):
                return commit
        if re.fullmatch("[0-9a-f]{7,39}", ref):
            return await self._in_full(url, ref)
        raise InputError(f'{url} has no branch or tag "{ref}"', "Correct the ref.")

    async def clone_history(self, url: str, target: Path) -> None:
        """Write a bare repository with all the branches and tags."""
        await self._git(url, None, "clone", "--quiet", "--bare", "--", url, str(target))

    async def _in_full(self, url: str, start: str) -> str:
        """No server completes a commit's id, so this takes the history, without the files."""
        with tempfile.TemporaryDirectory() as folder:
            await self._git(
                url, None, "clone", "--quiet", "--bare", "--filter=tree:0", "--", url, folder
            )
            commits = (await self._git(url, Path(folder), "rev-list", "--all")).split()
        found = [commit for commit in commits if commit.startswith(start)]
        if len(found) != 1:
            raise InputError(
                f'{len(found) or "no"} commits of {url} start with "{start}"',
                "Write the commit's id in full.",
            )
        return found[0]

    async def checkout(self, source: GitSource, target: Path) -> None:
        url, commit = over_https(source.url) if self.anonymous else source.url, source.pin
        target.mkdir(parents=True)
        await self._git(url, target, "init", "--quiet")
        await self._git(url, target, "remote", "add", "--", "origin", url)
        try:
            await self._git(url, target, "fetch", "--quiet", "--depth=1", "origin", commit)
        except InputError:
            # Some servers hand out only what a ref points to.
            await self._git(url, target, "fetch", "--quiet", "--tags", "origin")
        await self._git(url, target, "checkout", "--quiet", "--detach", commit)
        if source.submodules != ():
            update = ("submodule", "update", "--quiet", "--init", "--recursive")
            await self._git(url, target, *update, "--", *(source.submodules or ()))
        for path in list(target.rglob(".git")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        # git applies the user's umask, and a build sees the modes.
        for path in (target, *target.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)

    async def _git(self, url: str, cwd: Path | None, *arguments: str) -> str:
        command, env = [*_GIT], {"GIT_TERMINAL_PROMPT": "0"}
        if self.anonymous:
            command += ["-c", "credential.helper="]
            env |= _ANONYMOUS
        result = await to_thread.run_sync(
            lambda: process.run([*command, *arguments], cwd=cwd, env=env), abandon_on_cancel=True
        )
        if result.ok:
            return result.output
        cause = f"git {arguments[0]} failed for {url}: {result.complaint}"
        if _UNREACHABLE.search(result.errors):
            raise ServiceError(cause, "Check your network and proxy settings, then try again.")
        raise InputError(cause, "Check the URL and the ref, and that `git ls-remote URL` works.")


def over_https(url: str) -> str:
    """Where hosts such as GitHub serve anyone the repository of an ssh address."""
    found = re.fullmatch(r"ssh://(?:[^/@]+@)?([^/:]+)(?::\d+)?/(.*)|[\w.-]+@([\w.-]+):/?(.*)", url)
    return f"https://{'/'.join(filter(None, found.groups()))}" if found else url
