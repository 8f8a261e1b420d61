"""Sends every compiler through sccache, and says where that did not work."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from console import Console, StepError

WRAPPERS = Path("/build/bin")
_COMPILERS = ("cc", "c++", "gcc", "g++", "hipcc", "nvcc")
# A compiler that runs under sccache calls others, as nvcc calls gcc. Those go straight through.
_LAUNCHER = """#!/bin/sh
[ -z "$KILN_IN_SCCACHE" ] || exec "$@"
KILN_IN_SCCACHE=1 exec sccache "$@"
"""
# The section that holds a language's GPU code, and how sccache's names for it start.
_GPU_SECTIONS = {b".hip_fatbin\0": "HIP", b".nv_fatbin\0": "CUDA"}


@contextmanager
def cached(
    console: Console, folder: Path, remote: Mapping[str, str], *, off: bool = False
) -> Iterator[dict[str, dict[str, int]]]:
    """Run sccache for the block. Afterwards, the value holds each language's hits and misses.

    With sccache `off`, the build still finds its compilers under the same names.
    """
    counts: dict[str, dict[str, int]] = {}
    if not shutil.which("sccache"):
        console.warn("the toolchain has no sccache, so nothing is cached")
        yield counts
        return
    if off:
        _wrap_compilers('#!/bin/sh\nexec "$@"\n')
        yield counts
        return
    if remote and re.search(r"S3:\s+false", subprocess.getoutput("sccache --help")):
        # It would ignore the settings, and fill a local cache without a word.
        raise StepError("this sccache is built without S3: add sccache to python_packages")
    # Steps may share a network, so a port would not do.
    os.environ["SCCACHE_SERVER_UDS"] = "/build/sccache.sock"
    server = {
        # One GPU source file can outlast the idle timer.
        "SCCACHE_IDLE_TIMEOUT": "0",
        # The direct mode skips the preprocessor, and so misses a new header that hides another.
        "SCCACHE_DIRECT": "false",
        **(remote or {"SCCACHE_DIR": str(folder)}),
    }
    # Only the server is given the credentials. It outlives this call, so it must hold no pipe.
    with tempfile.TemporaryFile("w+") as output:
        command, env = ["sccache", "--start-server"], {**os.environ, **server}
        if subprocess.run(command, env=env, stdout=output, stderr=output).returncode:
            output.seek(0)
            console.say(output.read())
            raise StepError("sccache could not open its cache")
    _wrap_compilers(_LAUNCHER)
    try:
        yield counts
        stats = json.loads(subprocess.check_output(["sccache", "-s", "--stats-format=json"]))[
            "stats"
        ]
        for outcome in ("hits", "misses"):
            for language, count in stats[f"cache_{outcome}"]["counts"].items():
                counts.setdefault(language, {"hits": 0, "misses": 0})[outcome] = count
        read_only = "SCCACHE_S3_NO_CREDENTIALS" in remote
        if stats["cache_write_errors"] and not stats["cache_writes"] and not read_only:
            console.warn(
                f"sccache's cache is unwritable: all {stats['cache_write_errors']} writes failed"
            )
    finally:
        subprocess.run(["sccache", "--stop-server"], capture_output=True)


def warn_of_bypass(console: Console, counts: Mapping[str, object], objects: Iterable[Path]) -> None:
    """Warn where these object files hold GPU code of a language that sccache never saw."""
    unseen = {
        s: lang for s, lang in _GPU_SECTIONS.items() if not any(n.startswith(lang) for n in counts)
    }
    for path in objects if shutil.which("sccache") else ():
        content = path.read_bytes()
        for section in [section for section in unseen if section in content]:
            language = unseen.pop(section)
            console.warn(f"{language} bypasses sccache: it saw no request for {path.name}")


def _wrap_compilers(launch: str) -> None:
    """Catch a compiler whether it is found on PATH, through CC and CXX, or by CMake or torch."""
    env = os.environ
    launcher = script("kiln-sccache", launch)
    search = os.pathsep.join([env["PATH"], f"{env.get('CUDA_HOME', '/usr/local/cuda')}/bin"])

    def wrap(name: str, command: str) -> str | None:
        program, *arguments = shlex.split(command)
        if not (real := shutil.which(program, path=search)) or Path(real).name == "sccache":
            return None
        return script(name, f'#!/bin/sh\nexec {shlex.join([launcher, real, *arguments])} "$@"\n')

    wrappers = {name: wrap(name, name) for name in _COMPILERS}
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if wrapper := wrap(default, env.get(variable) or default):
            env[variable] = wrapper
    if wrappers["nvcc"]:
        # Some releases of torch would ask nvcc for dependencies in a way that sccache cannot cache.
        env.setdefault("TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES", "1")
        # CMake locates the toolkit from the compiler's own path, so it gets the real one.
        env.setdefault("CUDACXX", str(shutil.which("nvcc", path=search)))
        env.setdefault("PYTORCH_NVCC", wrappers["nvcc"])
    env["CMAKE_CUDA_COMPILER_LAUNCHER"] = env["CMAKE_HIP_COMPILER_LAUNCHER"] = launcher
    # For a recent hipcc that is called by its path, as torch calls it.
    env["HIP_CLANG_LAUNCHER"] = launcher
    env["PATH"] = os.pathsep.join([str(WRAPPERS), env["PATH"]])


def script(name: str, text: str) -> str:
    WRAPPERS.mkdir(parents=True, exist_ok=True)
    (WRAPPERS / name).write_text(text)
    (WRAPPERS / name).chmod(0o755)
    return str(WRAPPERS / name)
