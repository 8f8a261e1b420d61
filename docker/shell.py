"""`kiln shell`, inside its container: sets a step up as step.py does, and runs a command there."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import compilers
import jobs
import step
from console import StepError

_HELP = "The sources are in {}. `kiln-build` runs the step's build, which writes to $KILN_OUT."


def main(command: list[str]) -> int:
    spec, grant, console = step.begin()
    try:
        if command == ["--build"]:
            step.attempt(spec, console, Path(os.environ["KILN_SOURCE"]))
            return 0
        source = step.BUILD / "src"
        try:
            source = step.set_up(spec, console)
        except StepError as error:
            # Looking into that is what the shell is for.
            console.say(f"kiln: {error}")
        source = source if source.is_dir() else Path("/")
        os.environ["KILN_SOURCE"] = str(source)
        jobs.announce(jobs.first_count(grant, spec["memory_per_job"]))
        compilers.script("kiln-build", f"#!/bin/sh\nexec python -B {__file__} --build\n")
        os.environ["PATH"] += f":{compilers.WRAPPERS}"
        if not command:
            console.say(_HELP.format(source))
        with compilers.cached(console, step.CACHE / "sccache", grant.get("sccache", {})):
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
