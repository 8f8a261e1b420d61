"""Finds the revision of kiln that made a receipt, and installs it, for `kiln reproduce --kiln`.

It comes only from the checkout or git address that the user names. The folder's present files are
taken if they have the receipt's hash, and otherwise the receipt's commit or the newest one that has
those files. If none has them, the receipt's commit runs without its uncommitted changes.
"""

import re
import sys
import venv
from collections.abc import Callable, Iterator
from pathlib import Path

from anyio import to_thread

from kiln import process, receipt
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import sha256_file, sha256_json
from kiln.host.state import environments_folder, new_log_folder
from kiln.receipt import FOLDERS, WATCHED, KilnRevision
from kiln.sources.git import HostGit
from kiln.sources.kinds import GitSource

# These leave out `refs/pull/*` and unreachable commits, which are untrusted.
_OWN_HISTORY = ("HEAD", "--branches", "--tags", "--remotes=origin")
REQUIREMENTS = "requirements/dev.txt"
_UNREACHABLE = re.compile(r"Retrying \(Retry\(total=0|Read timed out|too many \d+ error responses")


async def check_out(
    source: str, wanted: KilnRevision, work: Path, warn: Callable[[str], None]
) -> Path:
    """Returns a folder that holds the revision. `wanted` is untrusted, and only selects it."""
    if Path(source).is_dir():
        repository = Path(source).resolve()
        if receipt.hash_checkout(repository) == wanted.files:
            return repository
    elif re.match(r"[^/]*:", source):
        repository = work / "history"
        await HostGit().clone_history(source.removeprefix("git+"), repository)
    else:
        raise InputError(f"--kiln: there is no folder {source}", "Name a checkout or git address.")
    commit = await to_thread.run_sync(_find, repository, wanted, warn, abandon_on_cancel=True)
    await HostGit().checkout(GitSource("kiln", str(repository), commit), work / "kiln")
    return work / "kiln"


async def install(checkout: Path, work: Path, say: Callable[[str], None]) -> list[str]:
    """Installs a kiln and its pinned requirements once. Returns the command that runs it."""
    if not (checkout / REQUIREMENTS).is_file():
        raise InputError(f"--kiln: that kiln has no {REQUIREMENTS}", "Name a whole clone of kiln.")
    identity = [receipt.hash_checkout(checkout), sha256_file(checkout / REQUIREMENTS)]
    folder = environments_folder() / sha256_json([*identity, sys.version, sys.base_prefix])[:16]
    if not folder.exists():
        say(f"Installing that kiln and its pinned requirements into {folder}")
        venv.create(new := work / "venv", symlinks=True)
        log = new_log_folder("kiln") / "install.log"
        await _pip(new, checkout, log, "--require-hashes", "--requirement", REQUIREMENTS)
        await _pip(new, checkout, log, "--no-build-isolation", ".")
        try:
            new.rename(folder)
        except OSError:
            # Another kiln may have been faster.
            if not folder.exists():
                raise
    folder.touch()
    # Isolated, so that neither PYTHONPATH nor the current folder can stand in for it.
    return [str(folder / "bin" / "python"), "-I", "-m", "kiln"]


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
        if receipt.hash_files(blobs) == wanted.files:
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


async def _pip(environment: Path, checkout: Path, log: Path, *arguments: str) -> None:
    command = [sys.executable, "-I", "-m", "pip", "--python", str(environment), "install"]
    command += [
        "--no-deps",
        "--no-compile",
        "--no-input",
        "--disable-pip-version-check",
        *arguments,
    ]
    if await process.run_logged(command, env={"PYTHONPATH": ""}, cwd=checkout, log=log):
        said = log.read_text(errors="replace")
        cause = f"pip could not install that kiln: {process.Result(1, '', said).complaint}"
        if _UNREACHABLE.search(said):
            raise ServiceError(cause, f"Check your package index, then try again. The log is {log}")
        raise KilnError(cause, f"Its pins may need an older Python. The log is {log}")
