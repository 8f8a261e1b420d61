"""Runs a command in a finished image, and reports if it opened no file of one wheel.

Run as: watch.py WHEEL COMMAND...
If the check of the other packages never opens the engine, a new engine need not repeat it.
"""

import ctypes
import os
import select
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_IN_OPEN = 0x20


def paths_of(wheel: str) -> set[Path]:
    """The wheel's package folders and other files. Its entry points are in kiln's cache key."""
    distribution = metadata.distribution(wheel.partition("-")[0])
    site, paths = Path(str(distribution.locate_file(""))), set[Path]()
    for file in distribution.files or ():
        top, *rest = file.parts
        if rest and top != ".." and not top.endswith(".dist-info"):
            paths.update(site / folder for folder in list(file.parents)[:-1])
        elif rest != ["entry_points.txt"]:
            paths.add(site / file)
    return {path for path in paths if path.exists()}


def main(wheel: str, *command: str) -> int:
    libc, paths = ctypes.CDLL(None), paths_of(wheel)
    events = libc.inotify_init1(os.O_CLOEXEC)
    watches = [libc.inotify_add_watch(events, bytes(path), _IN_OPEN) for path in paths]
    code = subprocess.run(command).returncode
    if min(watches, default=-1) >= 0 and not select.select([events], [], [], 0)[0]:
        # Some file systems send no inotify events, so prove that this one does.
        os.close(os.open(min(paths), os.O_RDONLY))
        if select.select([events], [], [], 1)[0]:
            print("\nkiln-unopened")
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
