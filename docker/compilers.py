"""Sends every compiler through sccache, and sets how many run at once."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from console import Console, StepError

_WRAPPERS = Path("/build/bin")
_COMPILERS = ("cc", "c++", "gcc", "g++", "hipcc", "nvcc")
# A compiler that runs under sccache calls others, as nvcc calls gcc. Those go straight through.
_LAUNCHER = """#!/bin/sh
[ -z "$KILN_IN_SCCACHE" ] || exec "$@"
KILN_IN_SCCACHE=1 exec sccache "$@"
"""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def set_jobs(memory_per_job: int | None) -> int:
    jobs = int(os.environ.get("KILN_JOBS") or len(os.sched_getaffinity(0)))
    if memory_per_job:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for limit in _CGROUP_LIMITS:
            with suppress(OSError, ValueError):
                memory = min(memory, int(Path(limit).read_text()))
        jobs = max(1, min(jobs, memory // memory_per_job))
    os.environ["KILN_JOBS"] = str(jobs)
    os.environ.setdefault("MAX_JOBS", str(jobs))
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(jobs))
    return jobs


@contextmanager
def cached(console: Console, folder: Path) -> Iterator[dict[str, dict[str, int]]]:
    """Run sccache for the block. Afterwards, the value holds each language's hits and misses."""
    counts: dict[str, dict[str, int]] = {}
    if not shutil.which("sccache"):
        console.say("warning: the toolchain has no sccache, so nothing is cached")
        yield counts
        return
    os.environ.update(
        SCCACHE_DIR=str(folder),
        # Steps may share a network, so a port would not do.
        SCCACHE_SERVER_UDS="/build/sccache.sock",
        # One GPU source file can outlast the idle timer.
        SCCACHE_IDLE_TIMEOUT="0",
    )
    started = subprocess.run(["sccache", "--start-server"], stdout=subprocess.DEVNULL)
    if started.returncode:
        raise StepError("sccache did not start")
    _wrap_compilers()
    try:
        yield counts
        stats = json.loads(subprocess.check_output(["sccache", "-s", "--stats-format=json"]))
        for outcome in ("hits", "misses"):
            for language, count in stats["stats"][f"cache_{outcome}"]["counts"].items():
                counts.setdefault(language, {"hits": 0, "misses": 0})[outcome] = count
    finally:
        subprocess.run(["sccache", "--stop-server"], capture_output=True)


def _wrap_compilers() -> None:
    """Catch a compiler whether it is found on PATH, through CC and CXX, or by CMake or torch."""
    env = os.environ
    launcher = _script("kiln-sccache", _LAUNCHER)
    search = os.pathsep.join([env["PATH"], f"{env.get('CUDA_HOME', '/usr/local/cuda')}/bin"])

    def wrap(name: str, command: str) -> str | None:
        program, *arguments = shlex.split(command)
        if not (real := shutil.which(program, path=search)) or Path(real).name == "sccache":
            return None
        return _script(name, f'#!/bin/sh\nexec {shlex.join([launcher, real, *arguments])} "$@"\n')

    wrappers = {name: wrap(name, name) for name in _COMPILERS}
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if wrapper := wrap(default, env.get(variable) or default):
            env[variable] = wrapper
    if wrappers["nvcc"]:
        # CMake locates the toolkit from the compiler's own path, so it gets the real one.
        env.setdefault("CUDACXX", str(shutil.which("nvcc", path=search)))
        env.setdefault("PYTORCH_NVCC", wrappers["nvcc"])
    env["CMAKE_CUDA_COMPILER_LAUNCHER"] = env["CMAKE_HIP_COMPILER_LAUNCHER"] = launcher
    env["PATH"] = os.pathsep.join([str(_WRAPPERS), env["PATH"]])


def _script(name: str, text: str) -> str:
    _WRAPPERS.mkdir(parents=True, exist_ok=True)
    (_WRAPPERS / name).write_text(text)
    (_WRAPPERS / name).chmod(0o755)
    return str(_WRAPPERS / name)
