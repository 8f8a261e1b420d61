"""Where kiln keeps its own files on this machine."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    root = _pruned("logs")
    return Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", dir=root))


def refused_folder(label: str) -> Path:
    """For what the gates refused last of each step. It does not grow with each try."""
    return _pruned("refused") / label


def own_folder(*names: str, inside: Path = Path()) -> Path:
    """A folder of kiln's in a project. It is no source, and git ignores it."""
    write_text(inside / ".kiln" / ".gitignore", "*\n")
    return Path(inside, ".kiln", *names)


@contextmanager
def work_folder() -> Iterator[Path]:
    """Beside the default store, so that outputs are linked into it and not copied."""
    with tempfile.TemporaryDirectory(dir=_pruned("work"), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _pruned(name: str) -> Path:
    """A folder of the cache, less old logs and the work of builds that were killed long ago."""
    root = cache_dir() / name
    root.mkdir(parents=True, exist_ok=True)
    for old in root.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_DAYS * 86400:
                shutil.rmtree(old, ignore_errors=True)
    return root
