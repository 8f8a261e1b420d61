"""Compiles the Python files of /in/source/python.zip into /out/bytecode.zip, with the same bytes
on every run. It needs nothing but Python.
"""

import os
import py_compile
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# Files that a process compiled earlier can change the bytes, so the batch size is fixed.
BATCH = 200
MOST_PROCESSES = 16
WORK = Path("/bytecode")


def compile_files(names: list[str]) -> None:
    for name in names:
        # As under pip, a template or a file for another Python stays without bytecode.
        with suppress(py_compile.PyCompileError):
            mode = py_compile.PycInvalidationMode.CHECKED_HASH
            py_compile.compile(name, dfile=f"/{name}", doraise=True, invalidation_mode=mode)


def batches(names: list[str]) -> list[list[str]]:
    return [names[start : start + BATCH] for start in range(0, len(names), BATCH)]


def processes() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_PROCESSES)


def compile_apart(names: list[str], root: Path = WORK) -> None:
    command = [sys.executable, "-BS", "-Wignore", __file__, *names]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    subprocess.run(command, cwd=root, env=env | {"PYTHONHASHSEED": "0"}, check=True)


def main() -> None:
    with zipfile.ZipFile("/in/source/python.zip") as sources:
        sources.extractall(WORK)
        names = sorted(sources.namelist())
    with ThreadPoolExecutor(processes()) as pool:
        list(pool.map(compile_apart, batches(names)))
    Path("/out").mkdir(exist_ok=True)
    with zipfile.ZipFile("/out/bytecode.zip", "w") as archive:
        for path in sorted(filter(Path.is_file, WORK.rglob("*.pyc"))):
            archive.writestr(zipfile.ZipInfo(str(path.relative_to(WORK))), path.read_bytes())
    # The builder caches all that the container holds at its end.
    shutil.rmtree(WORK)


if __name__ == "__main__":
    compile_files(sys.argv[1:]) if sys.argv[1:] else main()
