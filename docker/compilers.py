"""Finds a step's compilers, wraps them in launcher.py, and tries them before the build starts.

gcc gets a wrapper on PATH. Projects call nvcc, HIP's clang and sccache by their paths, and find a
toolkit from those, so each of these is moved aside and its wrapper takes its place.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import call
import compile_cache
import launcher
from console import Console, StepError

WRAPPERS = Path("/build/bin")
_SCRIPT_NAMES = "call compile_cache digests hip hit_server launcher manifests shards"
PYTHON = (sys.executable, "-BIS")
# Python's own builds call gcc by its target, as in x86_64-linux-gnu-gcc.
_GCC = re.compile(r"(\w+-linux-\w+-)?(cc|c\+\+|gcc|g\+\+)(-\d+)?")
# This must not match clang's configuration files, such as clang++.cfg. amdclang++ calls clang++.
_CLANG = re.compile(r"clang\+\+(-\d+(\.\d+)?)?")
# These programs need no wrapper, as they call a compiler that has one.
_FRONT_ENDS = ("ccache", "sccache", "hipcc", "env")

# With fewer files, a default build runs each compiler in its first minute, and needs no preflight.
_FEWEST_FILES = 20
_LANGUAGES = {".c": "C", ".cc": "C++", ".cpp": "C++", ".cxx": "C++", ".rs": "Rust"}
_KERNEL = "__global__ void set(int *x) { *x = 1; }\nvoid start(int *x) { set<<<1, 1>>>(x); }\n"
_PREFLIGHT_FILES = {
    "C": ("preflight.c", '#include <stdio.h>\nint say(void) { return puts("kiln"); }\n'),
    "C++": ("preflight.cpp", "#include <new>\nint *one() { return new int(1); }\n"),
    "HIP": ("preflight.hip", f"#include <hip/hip_runtime.h>\n{_KERNEL}"),
    "CUDA": ("preflight.cu", _KERNEL),
    "Rust": ("preflight.rs", "pub fn one() -> i32 { 1 }\n"),
}


@contextmanager
def wrapped(sccache: Path, *, cache: bool) -> Iterator[Path]:
    """Wrap the compilers for the block. Yields the path that the real sccache is moved to."""
    env, real = os.environ, _aside(sccache)
    through = str(real) if cache else ""
    # `kiln shell --keep` may have left this folder behind.
    shutil.rmtree(launcher.WORK, ignore_errors=True)
    _write_script(compile_cache.STAND_IN, compile_cache.STAND_IN_SCRIPT)
    launcher.SCRIPTS.mkdir()
    for name in _SCRIPT_NAMES.split():
        shutil.copy(Path(__file__).with_name(f"{name}.py"), launcher.SCRIPTS)
    # A project's own copy of sccache gets a server of its own, and passes each compile on to here.
    env.update(SCCACHE_SERVER_UDS=str(launcher.WORK / "project.sock"), SCCACHE_RECACHE="1")
    with ExitStack() as stack:
        stack.enter_context(_serving_hits())
        nvcc = _find_nvcc()
        in_place = [*_hip_clangs(), *([Path(nvcc).resolve()] if nvcc else [])]
        stack.enter_context(_replaced(sccache, _sccache_wrapper(real, through, in_place)))
        for path in in_place:
            stack.enter_context(_replaced(path, _wrapper(through, '"$0"', _aside(path))))
        if nvcc:
            if not shutil.which("nvcc"):
                env["PATH"] += f"{os.pathsep}{Path(nvcc).parent}"
            env.setdefault("CUDACXX", nvcc)
        _wrap_host_compilers(through)
        # For a compiler that a CMake project names by its path.
        for language in ("C", "CXX", "CUDA", "HIP"):
            env.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", str(sccache))
        yield real


def add_script(name: str, text: str) -> str:
    """Write an executable to the wrappers' folder, and return its path."""
    return _write_script(WRAPPERS / name, text)


def preflight(console: Console, source: Path, spec: Mapping[str, Any]) -> None:
    """Compile and link one small file in each language of the source.

    A large project may reach its first GPU file, or its first link, only after hours.
    """
    gpu = {"rocm": "HIP", "cuda": "CUDA"}.get(os.environ.get("KILN_BACKEND", ""))
    languages = _LANGUAGES | ({".cu": gpu, ".hip": gpu} if gpu else {})
    names = (name for _, _, files in os.walk(source) for name in files)
    counts = Counter(filter(None, (languages.get(Path(name).suffix) for name in names)))
    if not spec["command"] and counts.total() < _FEWEST_FILES:
        return
    compilers = {name: list(_preflight_compiler(name)) for name in sorted(counts)}
    # A compiler of the project's own may not be made yet, or may work only on the project's files.
    for language, variable in (("C", "CC"), ("C++", "CXX")):
        if re.search(r"(^|\s)(/build/|[^\s/-][^\s/]*/)", spec["env"].get(variable, "")):
            compilers.pop(language, None)
    # A source can hold files in a language that its build never compiles.
    compilers = {name: words for name, words in compilers.items() if shutil.which(words[0])}
    # In the same folder each time, these compiles hit the cache too.
    (work := launcher.WORK / "preflight").mkdir(exist_ok=True)
    for language, compiler in compilers.items():
        for command in _preflight_commands(language, compiler, work):
            _run_preflight(console, language, command, work)
    shutil.rmtree(work)


@contextmanager
def _serving_hits() -> Iterator[None]:
    # Callers queue at the socket while the server starts.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(call.SOCKET)
        listener.listen(socket.SOMAXCONN)
        command = [*PYTHON, str(launcher.SCRIPTS / "hit_server.py"), str(listener.fileno())]
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()], start_new_session=True
        )
    with server:
        try:
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")


def _find_hip_program(name: str) -> str | None:
    rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
    return shutil.which(name) or shutil.which(name, path=f"{rocm}/bin")


def _wrap_host_compilers(sccache: str) -> None:
    env = os.environ
    folders = [Path(folder) for folder in os.get_exec_path()]
    names = {path.name for each in folders for path in each.glob("*") if _GCC.fullmatch(path.name)}

    def wrap(name: str, program: str) -> str | None:
        found = shutil.which(program)
        if not found or Path(found).name in _FRONT_ENDS or _aside(Path(found).resolve()).exists():
            return None
        return add_script(name, _wrapper(sccache, shlex.quote(found), Path(found)))

    for variable in ("CC", "CXX"):
        program, _, flags = env.get(variable, "").strip().partition(" ")
        if "/" not in program:
            names.add(program)
        elif wrapper := wrap(f"{variable}/{Path(program).name}", program):
            env[variable] = f"{wrapper} {flags}".rstrip()
    for name in names - {""}:
        wrap(name, name)
    env["PATH"] = os.pathsep.join([str(WRAPPERS), env["PATH"]])


def _hip_clangs() -> set[Path]:
    """The clang++ beneath hipcc, and the one that CMake's HIP language is given."""
    named = list[Path]()
    if found := shutil.which(os.environ.get("HIPCXX", "")):
        named += [Path(found), Path(found).resolve().with_name("clang++")]
    if hipconfig := _find_hip_program("hipconfig"):
        asked = subprocess.run([hipconfig, "--hipclangpath"], capture_output=True, text=True)
        if folder := asked.stdout.strip():
            named += Path(folder).glob("clang++*")
    return {_last_cxx_name(p) for p in named if _CLANG.fullmatch(p.name) and shutil.which(p)}


def _last_cxx_name(path: Path) -> Path:
    """Follow links as long as they are named clang++. Under the name clang, it would compile C."""
    while path.is_symlink() and _CLANG.fullmatch(path.readlink().name):
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name


def _launch(sccache: str) -> str:
    return shlex.join([*PYTHON, str(launcher.SCRIPTS / "call.py"), sccache])


def _wrapper(sccache: str, name: str, program: Path) -> str:
    real = shlex.quote(str(program))
    # clang finds its headers from its argv[0], which sh cannot set.
    nested = f'[ -z "${call.NESTED}" ] || exec {real} "$@"\n' if name == real else ""
    return f'{launcher.HEADER}{nested}exec {_launch(sccache)} {name} {real} "$@"\n'


def _sccache_wrapper(real: Path, sccache: str, wrappers: list[Path]) -> str:
    """A script that keeps a project from stopping the step's server or resetting its counts.

    It saves a start of Python where it is to launch one of these wrappers.
    """
    patterns = " | ".join([f"{WRAPPERS}/*", *(shlex.quote(str(path)) for path in wrappers)])
    return (
        f'{launcher.HEADER}case "$1" in\n'
        "--start-server | --stop-server | --zero-stats | -z) exit 0 ;;\n"
        f'"" | -*) SCCACHE_SERVER_UDS={launcher.SOCKET} exec {shlex.quote(str(real))} "$@" ;;\n'
        f'{patterns}) exec "$@" ;;\n'
        f'esac\nexec {_launch(sccache)} "$1" "$@"\n'
    )


def _aside(path: Path) -> Path:
    """Where a program is moved to, to make room for its wrapper.

    A compiler stays in its folder, from which it finds its files, and clang takes its language from
    the end of its name. sccache keeps its name, as it acts as a compiler under any other.
    """
    if path.name == "sccache":
        return path.parent / ".kiln" / path.name
    return path.with_name(f"kiln-{path.name}")


@contextmanager
def _replaced(path: Path, text: str) -> Iterator[None]:
    _aside(path).parent.mkdir(exist_ok=True)
    path.rename(_aside(path))
    try:
        _write_script(path, text)
        yield
    finally:
        _aside(path).replace(path)


def _write_script(path: Path, text: str) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def _run_preflight(console: Console, language: str, command: list[str], work: Path) -> None:
    env = {**os.environ, launcher.PREFLIGHT: "1"}
    done = subprocess.run(command, cwd=work, env=env, capture_output=True)
    if done.returncode:
        # Kiln shows the lines around the compiler's first error, so the reason follows that one.
        said = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        at = next((n for n, line in enumerate(said, 1) if "error" in line), len(said))
        said.insert(at, f"error: the toolchain cannot compile and link a small {language} file")
        console.say("\n".join([f"+ {shlex.join(command)}", *said]))
        raise StepError("mend the step's packages or env")


def _preflight_compiler(language: str) -> Iterator[str]:
    env = os.environ
    if language == "HIP":
        yield _find_hip_program("hipcc") or env.get("HIPCXX", "hipcc")
        yield from (f"--offload-arch={gpu}" for gpu in env["KILN_GPU_ARCHS"].split(";") if gpu)
    elif language == "CUDA":
        yield from (_find_nvcc() or "nvcc", "-allow-unsupported-compiler")
        # CMake takes the first of these for the host's code, and torch the second.
        host = shlex.split(env.get("CUDAHOSTCXX") or env.get("CC", ""))
        yield from (f"-ccbin={word}" for word in host if len(host) == 1)
        for number in filter(None, env.get("CUDAARCHS", "").replace("-real", "").split(";")):
            if number[0].isdigit() and "-" not in number:
                yield f"-gencode=arch=compute_{number},code=sm_{number}"
    elif language == "Rust":
        yield "rustc"
    else:
        variable, default = ("CC", "cc") if language == "C" else ("CXX", "c++")
        yield from shlex.split(env.get(variable, "")) or [default]


def _preflight_commands(language: str, compiler: list[str], work: Path) -> Iterator[list[str]]:
    name, text = _PREFLIGHT_FILES[language]
    (work / name).write_text(text)
    if language == "Rust":
        yield [*compiler, "--crate-type=cdylib", name]
        return
    independent = "-Xcompiler=-fPIC" if language == "CUDA" else "-fPIC"
    yield [*compiler, independent, "-c", name, "-o", "preflight.o"]
    yield [*compiler, "-shared", "preflight.o", "-o", "preflight.so"]
