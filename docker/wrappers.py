"""Puts launcher.py in front of every compiler, however a project finds and calls it.

gcc gets a wrapper on PATH. Projects call nvcc, HIP's clang and sccache by their paths, and find a
toolkit by those, so each of these is moved aside and its wrapper takes its place.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import launcher
import objects

WRAPPERS = Path("/build/bin")
# Python's own builds call it by its target, as in x86_64-linux-gnu-gcc.
_GCC = re.compile(r"(\w+-linux-\w+-)?(cc|c\+\+|gcc|g\+\+)(-\d+)?")
# Beside it lie its configuration files, such as clang++.cfg. AMD's amdclang++ calls it.
_CLANG = re.compile(r"clang\+\+(-\d+(\.\d+)?)?")
# These call a compiler that has a wrapper.
_FRONT_ENDS = ("ccache", "sccache", "hipcc", "env")


def script(name: str, text: str) -> str:
    return _write(WRAPPERS / name, text)


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")


@contextmanager
def installed(sccache: Path, *, cache: bool) -> Iterator[Path]:
    """Wrap the compilers for the block. The value is where the real sccache then lies."""
    env, real = os.environ, _aside(sccache)
    through = str(real) if cache else ""
    # A shell that keeps its build folder finds the last one's.
    shutil.rmtree(launcher.WORK, ignore_errors=True)
    _write(objects.STAND_IN, objects.STAND_IN_SCRIPT)
    # A project's own copy of sccache gets a server of its own, and passes each compile on to here.
    env.update(SCCACHE_SERVER_UDS=str(launcher.WORK / "project.sock"), SCCACHE_RECACHE="1")
    with ExitStack() as stack:
        stack.enter_context(_replaced(sccache, _sccache_wrapper(real, through)))
        for clang in _hip_clangs():
            stack.enter_context(_replaced(clang, _wrapper(through, '"$0"', _aside(clang))))
        if nvcc := find_nvcc():
            path = Path(nvcc).resolve()
            stack.enter_context(_replaced(path, _wrapper(through, '"$0"', _aside(path))))
            if not shutil.which("nvcc"):
                env["PATH"] += f"{os.pathsep}{Path(nvcc).parent}"
            env.setdefault("CUDACXX", nvcc)
        _wrap_host_compilers(through)
        # For a compiler that a CMake project names by its path.
        for language in ("C", "CXX", "CUDA", "HIP"):
            env.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", str(sccache))
        yield real


def _wrap_host_compilers(sccache: str) -> None:
    env = os.environ
    folders = [Path(folder) for folder in os.get_exec_path()]
    names = {path.name for each in folders for path in each.glob("*") if _GCC.fullmatch(path.name)}

    def wrap(name: str, program: str) -> str | None:
        found = shutil.which(program)
        if not found or Path(found).name in _FRONT_ENDS or _aside(Path(found).resolve()).exists():
            return None
        return script(name, _wrapper(sccache, shlex.quote(found), Path(found)))

    for variable in ("CC", "CXX"):
        program, _, flags = env.get(variable, "").strip().partition(" ")
        if "/" not in program:
            names.add(program)
        elif wrapper := wrap(f"{variable}/{Path(program).name}", program):
            env[variable] = f"{wrapper} {flags}".rstrip()
    for name in names - {""}:
        wrap(name, name)
    env["PATH"] = os.pathsep.join([str(WRAPPERS), env["PATH"]])


def find_hip_program(name: str) -> str | None:
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    return shutil.which(name) or shutil.which(name, path=f"{rocm}/bin")


def _hip_clangs() -> set[Path]:
    """The clang++ beneath hipcc, and the one that CMake's HIP language is given."""
    named = list[Path]()
    if found := shutil.which(os.environ.get("HIPCXX", "")):
        named += [Path(found), Path(found).resolve().with_name("clang++")]
    if hipconfig := find_hip_program("hipconfig"):
        asked = subprocess.run([hipconfig, "--hipclangpath"], capture_output=True, text=True)
        if folder := asked.stdout.strip():
            named += Path(folder).glob("clang++*")
    return {_last_cxx_name(p) for p in named if _CLANG.fullmatch(p.name) and shutil.which(p)}


def _last_cxx_name(path: Path) -> Path:
    """Where its other names lead. One link further, clang is no longer a C++ compiler."""
    while path.is_symlink() and _CLANG.fullmatch(path.readlink().name):
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name


def _launch(sccache: str) -> str:
    return shlex.join([sys.executable, "-BIS", launcher.__file__, sccache])


def _wrapper(sccache: str, name: str, program: Path) -> str:
    real = shlex.quote(str(program))
    # clang finds its headers from its argv[0], which sh cannot set.
    nested = f'[ -z "${launcher.NESTED}" ] || exec {real} "$@"\n' if name == real else ""
    return f'{launcher.HEADER}{nested}exec {_launch(sccache)} {name} {real} "$@"\n'


def _sccache_wrapper(real: Path, sccache: str) -> str:
    """The server and its counts are the step's, so a project can neither stop nor reset them."""
    return (
        f'{launcher.HEADER}case "$1" in\n'
        "--start-server | --stop-server | --zero-stats | -z) exit 0 ;;\n"
        f'"" | -*) SCCACHE_SERVER_UDS={launcher.SOCKET} exec {shlex.quote(str(real))} "$@" ;;\n'
        f'esac\nexec {_launch(sccache)} "$1" "$@"\n'
    )


def _aside(path: Path) -> Path:
    """A compiler finds its files from its folder, and clang its language from its name's end.

    Under any other name than its own, sccache acts as a compiler.
    """
    if path.name == "sccache":
        return path.parent / ".kiln" / path.name
    return path.with_name(f"kiln-{path.name}")


@contextmanager
def _replaced(path: Path, text: str) -> Iterator[None]:
    _aside(path).parent.mkdir(exist_ok=True)
    path.rename(_aside(path))
    try:
        _write(path, text)
        yield
    finally:
        _aside(path).replace(path)


def _write(path: Path, text: str) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)
