"""One call of a compiler. A compile goes through sccache, and all else straight to the compiler.

Run as: launcher.py SCCACHE NAME PROGRAM ARGUMENT...
NAME is the compiler's argv[0]. With an empty SCCACHE, nothing is cached.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

# Steps may share a network, so a port would not do.
SOCKET = "/build/sccache.sock"
# One line for each compile that failed through sccache and worked without it.
FAILURES = Path("/build/sccache.failures")
# One line for each file that was compiled for this machine's processor.
NATIVE = Path("/build/native.compiles")
# One line for each HIP compile: whether it was split by GPU target, or compiled whole.
HIP = Path("/build/hip.compiles")
# Set for a compiler, so that those it calls are not cached again, as nvcc calls gcc.
NESTED = "KILN_IN_SCCACHE"
# How a script that leads here starts.
HEADER = "#!/bin/sh\n# kiln's compiler wrapper\n"

_COMPILES = re.compile(r"-c|--compile|-dc|--device-c|--?(cubin|fatbin|ptx)|@.+")
# With these, a call prints something, or reads or writes a file that sccache does not know.
_UNCACHEABLE = re.compile(
    r"-|/dev/.*|-[EHMSVv]|-MM|-MJ.*|-###|-aux-info|-Wa,-a.*|-fsyntax-only|-fstack-usage"
    r"|--?(help|version|verbose|dryrun|dump|print-|keep|save-temps).*"
    r"|-f(dump-|opt-info|time-|callgraph-info|save-optimization-record).*"
)
_NATIVE = re.compile(r"(?:-march|-mcpu|-?-[\w-]*arch(?:itecture)?|target-cpu)=native\b|-xHost\b")
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|f|f90|F90|rs|S)")
# Where build systems try a flag before they decide on it.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|conftest|meson-private|flag_?check|^/tmp/")
# For `force_gpu_archs`: the variant's flags, and those of each compiler that they replace.
_FORCED = "KILN_GPU_FLAGS"
_NVCC_ARCH = re.compile(
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)(=.*)?"
)
_HIP_ARCH = re.compile(r"(--offload-arch|--cuda-gpu-arch)(=.*)")
_KILLED = re.compile(rb"Killed\b|signal 9\b")


def main(sccache: str, name: str, program: str, *arguments: str) -> NoReturn:
    if not (found := shutil.which(program)):
        print(f"{program}: not found", file=sys.stderr)
        sys.exit(127)
    if _leads_here(found):
        _become(found, name, arguments)
    # A project may have an sccache of its own, and put that in front of a wrapper.
    cache = sccache and NESTED not in os.environ and _parent() != "sccache"
    os.environ.update({NESTED: "1", "SCCACHE_SERVER_UDS": SOCKET})
    arguments = with_forced_archs(Path(found).name, arguments, os.environ.get(_FORCED, "").split())
    # What the flag means depends on the machine, which is in no key of sccache.
    cache = not _note_native(arguments) and cache
    if cache and Path(found).name == "rustc":
        # sccache hashes cargo's variables, and these two depend on the machine.
        for variable in ("CARGO_BUILD_JOBS", "CARGO_HTTP_CAINFO"):
            os.environ.pop(variable, None)
        _become(sccache, sccache, (found, *arguments))
    is_compile, is_hip = _is_compile(arguments), "clang" in Path(found).name and _is_hip(arguments)
    if is_hip and "-c" in arguments:
        # With or without sccache, so that the object is the same.
        arguments += tuple(_hip().cuid(arguments, [*filter(_SOURCE.fullmatch, arguments)]))
    if not (cache and is_compile):
        _become(found, name, arguments)

    split = _hip().Split.of(found, name, arguments) if is_hip else None
    done = split.run([sccache, found]) if split else None
    # A part may fail for a flag that only the whole takes.
    if done is None or (done.returncode and not _KILLED.search(done.stderr)):
        split = None
        done = subprocess.run([sccache, found, *arguments], capture_output=True, close_fds=False)
    if is_hip and not done.returncode:
        with HIP.open("a") as noted:
            noted.write("split\n" if split else "whole\n")
    # The step retries a kill itself, with fewer jobs.
    if done.returncode == 0 or _KILLED.search(done.stderr):
        sys.stdout.buffer.write(done.stdout)
        sys.stderr.buffer.write(done.stderr)
        sys.exit(done.returncode)
    # Whether the source or sccache is at fault, the compiler's own answer counts.
    code = subprocess.run([name, *arguments], executable=found, close_fds=False).returncode
    if code == 0:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        with FAILURES.open("a") as failures:
            failures.write(f"{Path(name).name}: {said[:200]}\n")
    sys.exit(code if code >= 0 else 128 - code)


def with_forced_archs(name: str, arguments: tuple[str, ...], forced: list[str]) -> tuple[str, ...]:
    """Where a command names GPUs, `forced` takes their place."""
    is_cuda = bool(forced) and forced[0].startswith("-gencode")
    # These write the code of one GPU, which the project then picks for itself.
    is_for_one = any(word.lstrip("-") in ("ptx", "cubin") for word in arguments if word[:1] == "-")
    if not forced or is_for_one or ("nvcc" if is_cuda else "clang") not in name:
        return arguments
    kept, words = list[str](), iter(arguments)
    for word in words:
        if flag := (_NVCC_ARCH if is_cuda else _HIP_ARCH).fullmatch(word):
            kept, forced = kept + forced, []
            if not flag[2]:
                next(words, None)
        else:
            kept.append(word)
    return tuple(kept)


def _note_native(arguments: tuple[str, ...]) -> bool:
    if not (flag := _NATIVE.search(" ".join(arguments))):
        return False
    if {"-E", "-M", "-MM", "-###", "-fsyntax-only"}.isdisjoint(arguments):
        for source in map(Path, filter(_SOURCE.fullmatch, arguments)):
            if not _PROBE.search(str(source.absolute())):
                with NATIVE.open("a", errors="replace") as noted:
                    noted.write(f"{source.name} with {flag[0]}\n")
    return True


def _leads_here(program: str) -> bool:
    """Whether it is a wrapper, or hipcc, whose clang is one."""
    if Path(program).name == "hipcc":
        return True
    with Path(program).open("rb") as stream:
        return stream.read(len(HEADER)) == HEADER.encode()


def _parent() -> str:
    try:
        return Path(f"/proc/{os.getppid()}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


def _is_compile(arguments: tuple[str, ...]) -> bool:
    return any(map(_COMPILES.fullmatch, arguments)) and not any(
        map(_UNCACHEABLE.fullmatch, arguments)
    )


def _is_hip(arguments: tuple[str, ...]) -> bool:
    return any(
        word in ("hip", "-xhip") or word.endswith(".hip") or word.startswith("--offload-arch=gfx")
        for word in arguments
    )


def _hip() -> ModuleType:
    """Only for HIP, as every compile waits for this script to start."""
    sys.path.append(str(Path(__file__).parent))
    import hip

    return hip


def _become(program: str, name: str, arguments: tuple[str, ...]) -> NoReturn:
    # Python ignores these, and the compiler would inherit that.
    for each in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(each, signal.SIG_DFL)
    try:
        os.execv(program, [name, *arguments])
    except OSError:
        # A shell also runs a script that lacks its #! line.
        os.execv("/bin/sh", ["sh", program, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
