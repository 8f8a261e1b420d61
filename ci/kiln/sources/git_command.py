"""Runs this machine's git on the repository in a folder, and ends one that makes no progress."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from kiln import process
from kiln.errors import ServiceError
from kiln.sources import waiting

# A hook or an alias sets these for its own repository. See `git rev-parse --local-env-vars`.
_OF_A_REPOSITORY = re.compile(
    "GIT_(DIR|COMMON_DIR|(IMPLICIT_)?WORK_TREE|INDEX_FILE|PREFIX|CONFIG|NAMESPACE|GRAFT_FILE"
    "|SHALLOW_FILE|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|QUARANTINE_PATH|.*_PATHSPECS)"
)
_ANY_SETTING = re.compile("GIT_(?!EXEC_PATH$).*|XDG_CONFIG_HOME")
_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "HOME": "/nonexistent"}
_PROGRESS = re.compile(r"(remote: )?([A-Z][a-z]+ [a-z]+: +\d|Total \d)|Cloning into")


def run(
    folder: Path,
    *arguments: str,
    settings: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> process.Result:
    """A command that stays on this machine, with the user's settings."""
    return _run([*_git(_OF_A_REPOSITORY, env or {}), *settings], folder, arguments)


def run_isolated(folder: Path, *arguments: str) -> process.Result:
    """The same with no setting, attribute, filter or hook of the user or of the system."""
    return _run(_git(_ANY_SETTING, _NO_SETTINGS), folder, arguments)


def _run(git: list[str], folder: Path, arguments: tuple[str, ...]) -> process.Result:
    what = f"git {arguments[0]} in {folder}"
    with waiting.waiting_for(what):
        result = process.run([*git, "-C", folder, *arguments], timeout=waiting.TOTAL_SECONDS)
    if result.code == 124:
        raise ServiceError(
            f"{what} did not end in {waiting.TOTAL_SECONDS:g} s", "Check that disk, then try again."
        )
    return result


async def run_remote(
    folder: Path, url: str, *arguments: str, env: Mapping[str, str] | None = None
) -> process.Result:
    """A command that talks to `url`, with the user's logins. Its output and errors come as one."""
    what = f"the git server of {url}"
    with tempfile.TemporaryDirectory() as work, waiting.waiting_for(what):
        log = Path(work, "log")
        traced = {"GIT_TERMINAL_PROMPT": "0", "GIT_TRACE_PACKET": f"{work}/packets", **(env or {})}
        command = [*_git(_OF_A_REPOSITORY, traced), "-C", str(folder), *arguments]
        code = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_when_still, tasks.cancel_scope, Path(work), folder)
            code = await process.run_logged(command, env={}, cwd=Path(work), log=log)
            tasks.cancel_scope.cancel()
        if code is None:
            raise waiting.NoAnswerError(what, waiting.SILENCE_SECONDS)
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    said = "\n".join(line for line in lines if not _PROGRESS.match(line))
    return process.Result(code, said, said)


async def _cancel_when_still(scope: anyio.CancelScope, logs: Path, folder: Path) -> None:
    """Each packet adds to the logs or to a pack."""
    packs = (folder / ".git/objects/pack", folder / "objects/pack")
    size, since = 0, anyio.current_time()
    while anyio.current_time() - since < waiting.SILENCE_SECONDS:
        await anyio.sleep(waiting.SILENCE_SECONDS / 40)
        with suppress(FileNotFoundError):
            now = sum(file.stat().st_size for each in (logs, *packs) for file in each.glob("*"))
            if now != size:
                size, since = now, anyio.current_time()
    scope.cancel()


def _git(dropped: re.Pattern[str], env: Mapping[str, str]) -> list[str]:
    unset = [word for name in os.environ if dropped.fullmatch(name) for word in ("-u", name)]
    return ["env", *unset, *(f"{name}={value}" for name, value in env.items()), "git"]


def answer(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing if it fails."""
    done = run(folder, *arguments)
    return done.output.strip() if done.ok else ""
