"""A run's work folder, and the removal of what a run that was killed has left.

A run holds a lock in its folder. When it is killed, a watcher runs this module to clean up. After
a power cut, or if Docker did not answer then, the next run does.
"""

import fcntl
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kiln import process
from kiln.files import writing_to
from kiln.host.folders import cache_dir, pruned
from kiln.oci.ownership import MARKER, WORK_FOLDER

_LOCK = ".lock"
# For the killed run's programs to end, as they write to its folder.
_SETTLING_SECONDS = 3


@contextmanager
def work_folder() -> Iterator[Path]:
    """Beside the default store, so that outputs are linked into it and not copied."""
    with writing_to(cache_dir()):
        _sweep(cache_dir() / "work")
        folder = pruned("work") / uuid.uuid4().hex[:16]
        cleaner = [sys.executable, "-P", "-m", __name__, str(folder.parent)]
        folder.mkdir(mode=0o700)
        with process.if_killed(cleaner), (folder / "unlocked").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / _LOCK)
            token = WORK_FOLDER.set(folder)
            try:
                yield folder
                (folder / MARKER).unlink(missing_ok=True)
            finally:
                WORK_FOLDER.reset(token)
                _remove(folder)


def _sweep(root: Path) -> None:
    for path in root.glob(f"*/{_LOCK}"):
        with suppress(OSError), path.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path.parent)


def _remove(folder: Path) -> None:
    """The lock goes last, so whatever cannot be removed now is found again."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (_LOCK, MARKER):
                path.unlink()
        if (folder / MARKER).exists() and _remove_from_docker(folder.name):
            (folder / MARKER).unlink()
        if [path.name for path in folder.iterdir()] == [_LOCK]:
            shutil.rmtree(folder)


def _remove_from_docker(run: str) -> bool:
    from kiln.host import engines
    from kiln.oci import daemon

    if client := engines.find_docker():
        daemon.remove_leftovers(client, run)
    return client is not None


if __name__ == "__main__":
    time.sleep(_SETTLING_SECONDS)
    _sweep(Path(sys.argv[1]))
