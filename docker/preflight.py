"""Compiles and links one small file in each language of a step, before its build starts.

A large project may reach its first GPU file, or its first link, only after hours.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import launcher
import wrappers
from console import Console, StepError

# With fewer files, a default build meets each of its compilers within its first minute.
_FEWEST_FILES = 20
_LANGUAGES = {".c": "C", ".cc": "C++", ".cpp": "C++", ".cxx": "C++", ".rs": "Rust"}
_KERNEL = "__global__ void set(int *x) { *x = 1; }\nvoid start(int *x) { set<<<1, 1>>>(x); }\n"
_FILES = {
    "C": ("preflight.c", '#include <stdio.h>\nint say(void) { return puts("kiln"); }\n'),
    "C++": ("preflight.cpp", "#include <new>\nint *one() { return new int(1); }\n"),
    "HIP": ("preflight.hip", f"#include <hip/hip_runtime.h>\n{_KERNEL}"),
    "CUDA": ("preflight.cu", _KERNEL),
    "Rust": ("preflight.rs", "pub fn one() -> i32 { 1 }\n"),
}


def run(console: Console, source: Path, spec: Mapping[str, Any]) -> None:
    gpu = {"rocm": "HIP", "cuda": "CUDA"}.get(os.environ.get("KILN_BACKEND", ""))
    languages = _LANGUAGES | ({".cu": gpu, ".hip": gpu} if gpu else {})
    names = (name for _, _, files in os.walk(source) for name in files)
    counts = Counter(filter(None, (languages.get(Path(name).suffix) for name in names)))
    if not spec["command"] and counts.total() < _FEWEST_FILES:
        return
    compilers = {name: list(_compiler(name)) for name in sorted(counts)}
    # A compiler of the project's own may not be made yet, or may work only on the project's files.
    for language, variable in (("C", "CC"), ("C++", "CXX")):
        if re.search(r"(^|\s)(/build/|[^\s/-][^\s/]*/)", spec["env"].get(variable, "")):
            compilers.pop(language, None)
    # A source can hold files that its build leaves alone.
    compilers = {name: words for name, words in compilers.items() if shutil.which(words[0])}
    with tempfile.TemporaryDirectory(prefix="preflight") as work:
        for language, compiler in compilers.items():
            for command in _commands(language, compiler, work):
                _try(console, language, command, work)


def _try(console: Console, language: str, command: list[str], work: str) -> None:
    env = {**os.environ, launcher.PREFLIGHT: "1"}
    done = subprocess.run(command, cwd=work, env=env, capture_output=True)
    if done.returncode:
        # Kiln shows the lines around the compiler's first error, so the reason follows that one.
        said = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        at = next((n for n, line in enumerate(said, 1) if "error" in line), len(said))
        said.insert(at, f"error: the toolchain cannot compile and link a small {language} file")
        console.say("\n".join([f"+ {shlex.join(command)}", *said]))
        raise StepError("mend the step's packages or env")


def _compiler(language: str) -> Iterator[str]:
    env = os.environ
    if language == "HIP":
        yield wrappers.find_hip_program("hipcc") or env.get("HIPCXX", "hipcc")
        yield from (f"--offload-arch={gpu}" for gpu in env["KILN_GPU_ARCHS"].split(";") if gpu)
    elif language == "CUDA":
        yield from (wrappers.find_nvcc() or "nvcc", "-allow-unsupported-compiler")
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


def _commands(language: str, compiler: list[str], work: str) -> Iterator[list[str]]:
    name, text = _FILES[language]
    Path(work, name).write_text(text)
    if language == "Rust":
        yield [*compiler, "--crate-type=cdylib", name]
        return
    independent = "-Xcompiler=-fPIC" if language == "CUDA" else "-fPIC"
    yield [*compiler, independent, "-c", name, "-o", "preflight.o"]
    yield [*compiler, "-shared", "preflight.o", "-o", "preflight.so"]
