"""Runs in a finished image, and imports packages, each in a process of its own.

One process would let a package pass only because an earlier one had loaded its libraries.
"""

import argparse
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

# The seconds that an import which may fail is given, so that it cannot use up the check's time.
_OPTIONAL_LIMIT = 120
_IMPORT = "import importlib, sys; importlib.import_module(sys.argv.pop())"
# A container gets these libraries from the machine that has the GPU.
_NO_DRIVER = re.compile(r"\blib(cuda|nvidia-ml)\.so\.1: cannot open shared object file")
# In a traceback, this follows the exception that led to the next one.
_CHAINED = re.compile(
    r"\n\n(?:The above exception was the direct cause|During handling of the above)"
)


def packages(name: str) -> list[str]:
    paths = [file.parts for file in metadata.files(name) or [] if file.suffix in (".py", ".so")]
    found = sorted(filter(str.isidentifier, {parts[0].partition(".")[0] for parts in paths}))
    # Beside the package of its own name, a wheel may ship tests or examples that do not import.
    return [package for package in found if package.lower() == name.lower()] or found


def packages_of(wheels: list[str]) -> list[str]:
    return [name for wheel in wheels for name in packages(Path(wheel).name.partition("-")[0])]


def failure_of(module: str, limit: int | None = None) -> str | None:
    """What a failed import printed. Its last line is the cause."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _IMPORT, module],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {limit} s"
    if done.returncode == 0:
        print(f"{done.stdout}{done.stderr}imported {module}", flush=True)
        return None
    output = (done.stdout + done.stderr).strip()
    if done.returncode < 0:
        return f"{output}\nit was ended by a signal: {signal.strsignal(-done.returncode)}".strip()
    if chained := _CHAINED.search(output):
        # The first exception's text follows the last line of its frames.
        cause = re.split(r"(?m)^  File .*\n(?:    .*\n)*", output[: chained.start()])[-1]
        return f"{output}, caused by {' '.join(cause.split())[:300]}"
    return output or f"it ended with exit code {done.returncode}"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("wheels", nargs="*", help="wheels whose packages must import")
    parser.add_argument("--module", action="append", default=[], help="one that must import")
    parser.add_argument("--optional", action="append", default=[], help="a wheel that need not")
    arguments = parser.parse_args()
    for module in dict.fromkeys([*arguments.module, *packages_of(arguments.wheels)]):
        if not (failure := failure_of(module)):
            continue
        if module in arguments.module or not _NO_DRIVER.search(failure.splitlines()[-1]):
            print(f"{failure}\nkiln-failed {module}")
            return 1
        print(f"{failure}\nkiln-warning {module} does not import without NVIDIA's driver")
    for module in packages_of(arguments.optional):
        if failure := failure_of(module, _OPTIONAL_LIMIT):
            print(f"{failure}\nkiln-warning {module} does not import: {failure.splitlines()[-1]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
