"""Resolves refs and checks out commits, with this machine's git and its credentials."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from anyio import to_thread

from kiln.errors import InputError, ServiceError
from kiln.sources import checkout
from kiln.sources.kinds import GitSource

UNREACHABLE = re.compile(
    r"Could not resolve|Failed to connect|Connection (refused|reset|timed out|closed)"
    r"|Network is unreachable|Empty reply|early EOF|unexpected disconnect|error: (429|5\d\d)"
)
# --keep writes a pack in place of loose objects, so that kiln can watch the transfer grow.
_FETCH = ("fetch", "--progress", "--keep", "--no-recurse-submodules", "--no-auto-gc")
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}")
# As for `git submodule`: an address that a repository names may not be a file or a command.
_NAMED_BY_A_REPOSITORY = {"GIT_PROTOCOL_FROM_USER": "0"}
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
        """Returns the commit that a branch or tag points to."""

    async def checkout(self, source: GitSource, target: Path) -> None:
        """Writes the files of a commit and its submodules, without .git."""


@dataclass(frozen=True)
class HostGit:
    # For untrusted URLs: uses no login, no ssh and no repository on this machine.
    anonymous: bool = False

    async def resolve(self, url: str, ref: str) -> str:
        listing = await self._remote(url, Path.cwd(), "ls-remote", "--", url, ref, f"{ref}^{{}}")
        commits: dict[str, str] = {
            name: sha for sha, name in re.findall(r"(?m)^([0-9a-f]{40,})\t(.*)", listing)
        }
        # git's own order of preference. ^{} is the commit behind an annotated tag.
        for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if commit := commits.get(f"{name}^{{}}") or commits.get(name):
                return commit
        if re.fullmatch("[0-9a-f]{7,39}", ref):
            return await self._complete_commit(url, ref)
        raise InputError(f'{url} has no branch or tag "{ref}"', "Correct the ref.")

    async def clone_history(self, url: str, target: Path, *options: str) -> None:
        """Writes a bare repository with all the branches and tags."""
        target.mkdir(parents=True, exist_ok=True)
        url = str(Path(url).resolve()) if Path(url).is_dir() else url
        clone = ("clone", "--progress", "--bare", "--template=", *options)
        await self._remote(url, target.resolve(), *clone, "--", url, ".")

    async def _complete_commit(self, url: str, start: str) -> str:
        """Completes a short commit id. No server does that, so this clones the history alone."""
        with tempfile.TemporaryDirectory() as folder:
            await self.clone_history(url, Path(folder), "--filter=tree:0")
            commits = (await _run_local(url, Path(folder), "rev-list", "--all")).split()
        found = [commit for commit in commits if commit.startswith(start)]
        if len(found) != 1:
            raise InputError(
                f'{len(found) or "no"} commits of {url} start with "{start}"',
                "Write the commit's id in full.",
            )
        return found[0]

    async def checkout(self, source: GitSource, target: Path) -> None:
        url = over_https(source.url) if self.anonymous else source.url
        target.mkdir(parents=True)
        await self._write(url, source.pin, target.resolve(), source.submodules, {})
        # git applies the user's umask, and a build sees the modes.
        for path in (target, *target.rglob("*")):
            if not path.is_symlink():
                path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)

    async def _write(
        self,
        url: str,
        commit: str,
        folder: Path,
        submodules: Sequence[str] | None,
        env: Mapping[str, str],
    ) -> None:
        """Checks out a commit. The user's settings affect the fetch, and not the written files."""
        await _run_local(url, folder, "init", "--quiet", "--template=")
        await _run_local(url, folder, "remote", "add", "--", "origin", url)
        try:
            await self._remote(url, folder, *_FETCH, "--depth=1", "origin", commit, env=env)
        except InputError:
            # Some servers hand out only what a ref points to.
            await self._remote(url, folder, *_FETCH, "--tags", "origin", env=env)
        await _run_local(url, folder, "checkout", "--quiet", "--detach", commit)
        if submodules != ():
            for inner in await _submodules(url, folder, submodules or ()):
                await self._write(*inner, None, _NAMED_BY_A_REPOSITORY)
        shutil.rmtree(folder / ".git")

    async def _remote(
        self, url: str, folder: Path, *arguments: str, env: Mapping[str, str] | None = None
    ) -> str:
        options, env = [*_NO_HOOKS], {**(env or {})}
        if self.anonymous:
            options += ["-c", "credential.helper="]
            env |= _ANONYMOUS
        result = await checkout.run_git_remote(folder, url, *options, *arguments, env=env)
        if result.ok:
            return result.output
        cause = f"git {arguments[0]} failed for {url}: {result.complaint}"
        if UNREACHABLE.search(result.errors):
            raise ServiceError(cause, "Check your network and proxy settings, then try again.")
        raise InputError(
            cause, "Check the URL and the ref, and that `git ls-remote URL` works without a prompt."
        )


def over_https(url: str) -> str:
    """Rewrites an ssh URL to the https one at which hosts such as GitHub serve it to anyone."""
    found = re.fullmatch(r"ssh://(?:[^/@]+@)?([^/:]+)(?::\d+)?/(.*)|[\w.-]+@([\w.-]+):/?(.*)", url)
    return f"https://{'/'.join(filter(None, found.groups()))}" if found else url


async def _submodules(url: str, folder: Path, wanted: Sequence[str]) -> list[tuple[str, str, Path]]:
    """Returns the URL, commit and folder of each submodule that `git submodule update` fetches."""
    listed = (await _run_local(url, folder, "ls-files", "-z", "--stage")).split("\0")
    commits = {e.partition("\t")[2]: e.split()[1] for e in listed if e.startswith("160000 ")}
    if not (commits or wanted):
        return []
    # This checks the entries, and completes relative addresses.
    await _run_local(url, folder, "submodule", "init", "--", *wanted)
    if not commits:
        return []
    declared = await _read_config(url, folder, ".gitmodules")
    own = await _read_config(url, folder, ".git/config")
    found = []
    for key in (key for key in own if re.fullmatch(r"submodule\..+\.url", key)):
        name = key.removesuffix(".url")
        path = declared[f"{name}.path"]
        # Where the disk ignores case, a link may have taken the place of the folder.
        is_folder = (folder / path).resolve() == folder / path
        if own.get(f"{name}.update") != "none" and is_folder:
            found.append((own[key], commits[path], folder / path))
    return found


async def _read_config(url: str, folder: Path, file: str) -> dict[str, str]:
    entries = (await _run_local(url, folder, "config", "-z", "--list", "--file", file)).split("\0")
    return dict(entry.partition("\n")[::2] for entry in entries)


async def _run_local(url: str, folder: Path, *arguments: str) -> str:
    result = await to_thread.run_sync(checkout.run_git_isolated, folder, *arguments)
    if not result.ok:
        advice = (
            "Correct `submodules`." if arguments[0] == "submodule" else "Check the URL and the ref."
        )
        raise InputError(f"git {arguments[0]} failed for {url}: {result.complaint}", advice)
    return result.output
