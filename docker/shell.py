"""`kiln shell`, inside its container: sets a step up as step.py does, and runs a command there."""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import compilers
import jobs
import project
import sources
import step
import syncing
import wrappers
from console import Console, StepError

_HELP = "The sources are in {}. `kiln-build` runs the step's build, which writes to $KILN_OUT."


def build(spec: dict[str, Any], console: Console) -> None:
    """`kiln-build`. With a checkout it also installs the wheel, for a test to import."""
    is_mounted = syncing.CHECKOUT.is_dir()
    if is_mounted:
        syncing.take_edits(spec, step.BUILD, float(os.environ["KILN_STARTED"]))
        for earlier in step.MADE.glob("*.whl"):
            earlier.unlink()
    step.attempt(spec, console, Path(os.environ["KILN_SOURCE"]))
    if is_mounted:
        project.install_needs(console, list(step.MADE.glob("*.whl")))


def take_over(sccache: Path) -> Path:
    """Lock the kept build folder until this process ends. Returns the sccache folder in it."""
    try:
        fcntl.flock(os.open(step.BUILD, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StepError("another shell has this build folder: end it, or omit --keep") from None
    shutil.rmtree(step.MADE, ignore_errors=True)
    kept = step.BUILD / "sccache"
    if sccache.is_dir() and not kept.exists():
        shutil.copytree(sccache, kept)
    return kept


def main(command: list[str]) -> int:
    spec, grant, console = step.begin()
    try:
        if command == ["--build"]:
            build(spec, console)
            return 0
        os.environ["KILN_STARTED"] = str(time.time())
        source, sccache = step.BUILD / "src", step.CACHE / "sccache"
        if volume := os.environ.get("KILN_KEPT"):
            sccache = take_over(sccache)
            console.say(f"{step.BUILD} is kept. To start afresh: docker volume rm {volume}")
        try:
            source = step.set_up(spec, console, syncing.lay_out if volume else sources.lay_out)
        except StepError as error:
            # Looking into that is what the shell is for.
            console.say(f"kiln: {error}")
        source = source if source.is_dir() else Path("/")
        os.environ["KILN_SOURCE"] = str(source)
        jobs.announce(jobs.first_count(grant, spec["memory_per_job"]))
        wrappers.script("kiln-build", f"#!/bin/sh\nexec python -B {__file__} --build\n")
        os.environ["PATH"] += f":{wrappers.WRAPPERS}"
        if not command:
            console.say(_HELP.format(source))
        with compilers.cached(console, sccache, grant.get("sccache", {})):
            child = subprocess.Popen(command or ["bash"], cwd=source)
            while child.returncode is None:
                with suppress(KeyboardInterrupt):
                    child.wait()
            return child.returncode if child.returncode >= 0 else 128 - child.returncode
    except (StepError, OSError) as error:
        console.say(f"kiln: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
