"""A step's cache mount, which builds on one builder share: its logs, and the lock on sccache."""

import fcntl
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from console import Console, StepError, show

FOLDER = Path("/cache")
_KEPT_SECONDS = 2 * 86400
LOCK_SECONDS = 12 * 3600


def new_log(key: str = "") -> Path:
    """A log of this run's own. build.log names the latest one, and logs/KEY that key's latest."""
    (FOLDER / "logs").mkdir(exist_ok=True)
    for old in (FOLDER / "logs").iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                old.unlink()
    log = FOLDER / "logs" / uuid.uuid4().hex
    log.touch()
    for name in ["build.log", f"logs/{key}"] if key else ["build.log"]:
        log.with_suffix(".link").hardlink_to(log)
        log.with_suffix(".link").replace(FOLDER / name)
    return log


@contextmanager
def locked(console: Console, step: str) -> Iterator[None]:
    """Two sccache servers cannot share a folder. The builder's own lock would wait in silence."""
    started, said = time.monotonic(), False
    with (FOLDER / "lock").open("w") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() - started > LOCK_SECONDS:
                raise StepError("another build of this step has held its sccache for 12 hours")
            if not said:
                console.say("note: another build of this step holds its sccache")
                show(f"kiln-progress {step}: waiting for another build of this step\n".encode())
                said = True
            time.sleep(0.5)
        if said:
            show(f"kiln-progress {step}: building\n".encode())
        yield
