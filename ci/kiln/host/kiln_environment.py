"""Installs a revision of kiln into an environment of its own, with its pinned requirements."""

import re
import sys
import venv
from collections.abc import Callable
from pathlib import Path

from kiln import own_revision, process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import sha256_file, sha256_json
from kiln.host.folders import environments_folder, new_log_folder

REQUIREMENTS = "requirements/dev.txt"
_UNREACHABLE = re.compile(r"Retrying \(Retry\(total=0|Read timed out|too many \d+ error responses")


async def install(checkout: Path, work: Path, say: Callable[[str], None]) -> list[str]:
    """Returns the command that runs it. The environment appears whole, and is kept."""
    if not (checkout / REQUIREMENTS).is_file():
        raise InputError(f"--kiln: that kiln has no {REQUIREMENTS}", "Name a whole clone of kiln.")
    identity = [own_revision.hash_checkout(checkout), sha256_file(checkout / REQUIREMENTS)]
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
