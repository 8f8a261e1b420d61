"""Finds a revision of kiln in the user's own source of it: a checkout, or a git address."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from anyio import to_thread

from kiln import own_revision, process
from kiln.errors import InputError
from kiln.own_revision import FOLDERS, WATCHED, KilnRevision
from kiln.sources.git import HostGit
from kiln.sources.kinds import GitSource

# Not every ref, and not every commit that a server has: anyone's pull request is among those.
_OWN_HISTORY = ("HEAD", "--branches", "--tags", "--remotes=origin")


async def check_out(
    source: str, wanted: KilnRevision, work: Path, warn: Callable[[str], None]
) -> Path:
    """Returns a folder that holds the revision. `wanted` comes from a receipt, and only selects."""
    if Path(source).is_dir():
        repository = Path(source).resolve()
        if own_revision.hash_checkout(repository) == wanted.files:
            return repository
    elif re.match(r"[^/]*:", source):
        repository = work / "history"
        await HostGit().clone_history(source.removeprefix("git+"), repository)
    else:
        raise InputError(f"--kiln: there is no folder {source}", "Name a checkout or git address.")
    commit = await to_thread.run_sync(_find, repository, wanted, warn, abandon_on_cancel=True)
    await HostGit().checkout(GitSource("kiln", str(repository), commit), work / "kiln")
    return work / "kiln"


def _find(repository: Path, wanted: KilnRevision, warn: Callable[[str], None]) -> str:
    history = _git(repository, "rev-list", "--ignore-missing", *_OWN_HISTORY, "--").split()
    named = wanted.commit if wanted.commit in history else None

    def candidates() -> Iterator[str]:
        yield from filter(None, [named])
        # The newest first. Any other commit has the same files as one of these.
        changing = ("rev-list", "--ignore-missing", "--full-history", *_OWN_HISTORY, "--", *WATCHED)
        yield from _git(repository, *changing).split()

    for commit in candidates():
        listing = _git(repository, "ls-tree", "-rz", "--full-tree", commit, "--", *FOLDERS)
        entries = (line.split("\t", 1) for line in listing.split("\0") if line)
        blobs = {path: facts.split()[2] for facts, path in entries}
        if own_revision.hash_files(blobs) == wanted.files:
            return commit
    if named:
        warn(
            f"the receipt's kiln had changes that no commit has, so {named[:12]} runs without them"
        )
        return named
    raise InputError(
        f"--kiln: no branch or tag there has the receipt's kiln, {wanted}",
        "Fetch kiln's whole history, or name the checkout that made the build.",
    )


def _git(repository: Path, *arguments: str) -> str:
    # Without a ceiling, git would take the repository that the folder happens to lie in.
    env = {"GIT_CEILING_DIRECTORIES": str(repository.parent)}
    result = process.run(["git", *arguments], cwd=repository, env=env, timeout=120)
    if not result.ok:
        raise InputError(
            f"--kiln: git cannot read {repository}: {result.complaint}",
            "Name the top folder of a clone of kiln.",
        )
    return result.output
