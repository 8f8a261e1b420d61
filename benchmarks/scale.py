"""Start-up time, planning time on large trees, and the memory that storing a large wheel takes."""

import json
import os
import random
import shlex
import shutil
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.rig import KILN, Rig, run
from kiln import process

ROOT = Path(__file__).resolve().parent.parent
_STACK = {
    "name": "large",
    "variants": {"cpu": {"toolchain": "debian-cpu"}},
    "engine": {"source": {"path": "engine", "verbatim": ["*.py"]}},
}


def scale(rig: Rig) -> Iterator[tuple[str, str]]:
    yield "`kiln --help`", f"{_median_seconds([*KILN, '--help'], rig.work):.2f} s"
    for count in (6_000, 60_000):
        project = _tree(rig.work / "projects" / str(count), count)
        seconds = _median_seconds([*KILN, "plan", "cpu"], project)
        yield f"`kiln plan`, {count:,} files of 8 KB", f"{seconds:.2f} s"
    output = _large_output(rig.work / "projects" / "output")
    for kind, store in (("a folder", str(output.with_name("store"))), ("S3", rig.s3_url("large"))):
        peak = int(run([sys.executable, "-m", "benchmarks.store_once", output, store], ROOT))
        yield f"Peak memory while storing a 4 GB wheel in {kind}", f"{peak / 1e6:.0f} MB"


def module_loading(empty: str) -> Iterator[tuple[str, str]]:
    """What `dagger call` spends before a function starts, less a call that loads no module."""
    cold, warm = [], []
    for _ in range(3):
        run(shlex.split(empty))
        bare = _median_seconds(["dagger", "core", "version"], ROOT.parent)
        cold.append(_seconds(["dagger", "functions"], ROOT) - bare)
        warm.append(_seconds(["dagger", "functions"], ROOT) - bare)
    yield "Loading the Dagger module on an emptied engine", f"{median(cold):.1f} s"
    yield "Loading it again", f"{median(warm):.1f} s"


def _seconds(command: process.Command, folder: Path) -> float:
    started = time.monotonic()
    run(command, folder)
    return time.monotonic() - started


def _median_seconds(command: process.Command, folder: Path) -> float:
    os.sync()
    return median(_seconds(command, folder) for _ in range(5))


def _tree(folder: Path, count: int) -> Path:
    noise = random.Random(0)
    for index in range(count):
        path = folder / "engine" / str(index // 600) / str(index // 20) / f"file_{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise.randbytes(8000))
    (folder / "engine/pyproject.toml").touch()
    (folder / "kiln.yaml").write_text(json.dumps(_STACK))
    shutil.copy(ROOT / ".gitignore", folder)
    return folder


def _large_output(folder: Path) -> Path:
    (folder / "wheels").mkdir(parents=True)
    block = random.Random(0).randbytes(40_000_000)
    with zipfile.ZipFile(folder / "wheels/large-1.0-py3-none-any.whl", "w") as wheel:
        for index in range(100):
            wheel.writestr(f"large/part_{index}.bin", block)
    return folder
