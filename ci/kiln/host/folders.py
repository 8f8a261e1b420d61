"""Where kiln keeps its own files on this machine."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kiln.files import write_text

_KEPT_DAYS = 14


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"


def host_dir() -> Path:
    if chosen := os.environ.get("KILN_HOST_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "kiln"


def new_log_folder(label: str) -> Path:
    """Logs outlive a build, and stay out of its output folder."""
    root = pruned("logs")
    return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", dir=root))


def refused_folder(label: str) -> Path:
    """For what the gates refused last of each step. It does not grow with each try."""
    return pruned("refused") / label


def environments_folder() -> Path:
    """For the other revisions of kiln that `kiln reproduce --kiln` has installed."""
    return pruned("environments")


def own_folder(*names: str, inside: Path = Path()) -> Path:
    """A folder of kiln's in a project. It is no source, and git ignores it."""
    write_text(inside / ".kiln" / ".gitignore", "*\n")
    return Path(inside, ".kiln", *names)


def pruned(name: str) -> Path:
    """A folder of the cache, less what has not changed for two weeks."""
    root = cache_dir() / name
    root.mkdir(parents=True, exist_ok=True)
    for old in root.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_DAYS * 86400:
                shutil.rmtree(old, ignore_errors=True)
    return root
