"""One call of a compiler. A compile goes through the cache, and all else to the compiler itself.

Run as: launcher.py SCCACHE NAME PROGRAM ARGUMENT...
NAME is the compiler's argv[0]. With an empty SCCACHE, nothing is cached.
"""

import os
import re
import shutil
import signal
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

# What the wrappers of one step share.
WORK = Path("/build/compilers")
# Steps may share a network, so a port would not do.
SOCKET = "/build/sccache.sock"
# One line for each thing that happened to a compile: see `note`.
LEDGER = WORK / "ledger"
# How the path of each compile's temporary folder starts. No key holds such a path.
SCRATCH = f"{WORK}/scratch-"
# Set for a compiler, so that those it calls are not cached again, as nvcc calls gcc.
NESTED = "KILN_IN_SCCACHE"
# Set for the compiles that only try the toolchain. They are neither stored nor counted.
PREFLIGHT = "KILN_PREFLIGHT"
# The first lines of every wrapper script.
HEADER = "#!/bin/sh\n# kiln's compiler wrapper\n"
SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|hip|f|f90|F90|rs|S)")
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# Without this option, nvcc puts its process id in an object, by way of a temporary file's name.
BESIDE_OBJECT = ("--objdir-as-tempdir", "-objtemp")
COMPILES = re.compile(r"-c|--compile|-d[cw]|--device-[cw]|--?(cubin|fatbin|ptx)")
# With these, a call only queries the compiler, or writes no object.
_QUESTION = re.compile(
    r"-[EMSV]|-MM|-###|-fsyntax-only|-o/dev/.*|/dev/.*|--?(help|version|dryrun|dump|print-).*"
)
# With these, a compile prints or writes what the cache would lose.
_TALKS = re.compile(r"-|-[Hv]|-MJ.*|--?(verbose|keep|save-temps|time|fdevice-time-trace).*")
_NATIVE = re.compile(r"(?:-march|-mcpu|-?-[\w-]*arch(?:itecture)?|target-cpu)=native\b|-xHost\b")
_OPTIMISATION = re.compile(r"-O([0-9sgz]?|fast)|-G|--device-debug")
# Where build systems try a flag before they decide on it.
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId|conftest|meson-private|flag_?check|^/tmp/")
# A word of a response file, and a quote or an escape in it, as GCC and clang read them.
_WORD = re.compile(r"""(?s)(?:\\.|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\s'"\\])+""")
_QUOTED = re.compile(r"""(?s)\\.|'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)\"""")
_NVCC_OPTIONS_FILE = re.compile(r"(?:--options-file|-optf)(?:=(.*))?")
# Flags also reach a compiler through these variables, and through the files that these words name.
_FLAG_VARIABLES = (*NVCC_VARIABLES, "CCC_OVERRIDE_OPTIONS")
_FLAG_FILE = re.compile(r"(?:@|--config[= ]|--?specs[= ])([^\s,]+)")
_DEEPEST_RESPONSE_FILE = 20
# For `force_gpu_archs`: the variant's flags, and those of each compiler that they replace.
_FORCED = "KILN_GPU_FLAGS"
_NVCC_ARCH = re.compile(
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)(=.*)?"
)
_HIP_ARCH = re.compile(r"(--offload-arch|--cuda-gpu-arch)(=.*)")


def main(sccache: str, name: str, program: str, *arguments: str) -> NoReturn:
    if not (found := shutil.which(program)):
        print(f"{program}: not found", file=sys.stderr)
        sys.exit(127)
    # A project's script is not cached itself, but the wrappers that it calls are.
    leads_on = is_wrapper(found) or Path(found).name == "hipcc" or is_own_script(found)
    if leads_on or NESTED in os.environ:
        _become(found, name, arguments)
    os.environ[NESTED] = "1"
    # Every call waits for this script to start, so only a compile imports the others.
    sys.path.append(str(Path(__file__).parent))
    given = expanded(arguments)
    words = with_forced_archs(Path(found).name, given, os.environ.get(_FORCED, "").split())
    is_native = _note_native(words)
    _note_optimisation(Path(found).name, words)
    if Path(found).name == "rustc":
        _rustc("" if is_native else sccache, found, name, arguments, words)
    is_hip, is_nvcc = "clang" in Path(found).name and is_hip_compile(words), found.endswith("nvcc")
    is_compile = any(map(COMPILES.fullmatch, words)) and not any(map(_QUESTION.fullmatch, words))
    by_variable = " ".join(os.environ.get(each, "") for each in NVCC_VARIABLES if is_nvcc).split()
    talks = any(map(_TALKS.fullmatch, (*words, *by_variable)))
    # These flags are added with or without the cache, so that the object is the same.
    if is_hip:
        import hip

        words += tuple(hip.cuid(words, [*filter(SOURCE.fullmatch, words)]))
    elif is_nvcc and is_compile and not talks and {*words}.isdisjoint(BESIDE_OBJECT):
        words += BESIDE_OBJECT[:1]
    arguments = arguments if words == given else words
    if not (sccache and is_compile):
        _become(found, name, arguments)
    if is_hip or is_nvcc or "cuda" in words:
        note("gpu", "HIP" if is_hip else "CUDA")
    if is_native or talks:
        if not _is_probe(words):
            note("uncached", "the builder's own processor" if is_native else "other outputs")
        _become(found, name, arguments)

    import compile_cache

    compiler = compile_cache.Compiler(sccache, name, found)
    done = hip.run(compiler, words) if is_hip else compiler.run(arguments)
    sys.exit(compile_cache.finish(done))


def note(kind: str, text: str) -> None:
    """Add a line to the ledger.

    Its kinds: hits, misses, uncached, failures, killed, gpu, hip, native, object and library.
    """
    if PREFLIGHT not in os.environ:
        with LEDGER.open("a", errors="replace") as ledger:
            ledger.write(f"{kind} {text}\n")


@contextmanager
def scratch() -> Iterator[Path]:
    (folder := Path(f"{SCRATCH}{os.urandom(8).hex()}")).mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def expanded(arguments: Iterable[str], depth: int = 0) -> tuple[str, ...]:
    """The arguments with the words of each response file in its place."""
    found, words = list[str](), iter(arguments)
    for word in words:
        if option := _NVCC_OPTIONS_FILE.fullmatch(word):
            files = (option[1] or next(words, "")).split(",")
            found += expanded((f"@{file}" for file in files), depth)
        elif word.startswith("@") and depth < _DEEPEST_RESPONSE_FILE and os.path.isfile(word[1:]):
            text = os.fsdecode(Path(word[1:]).read_bytes())
            found += expanded((_QUOTED.sub(_unquoted, w) for w in _WORD.findall(text)), depth + 1)
        else:
            found.append(word)
    return tuple(found)


def _unquoted(found: re.Match[str]) -> str:
    return re.sub(r"(?s)\\(.)", r"\1", found[found.lastindex or 0])


def without(
    arguments: Iterable[str], with_values: Collection[str], pattern: str | re.Pattern[str]
) -> Iterator[str]:
    """Leaves out these options with their values, and the words that match."""
    words = iter(arguments)
    for word in words:
        if word in with_values:
            next(words, None)
        elif not re.fullmatch(pattern, word):
            yield word


def with_forced_archs(name: str, arguments: tuple[str, ...], forced: list[str]) -> tuple[str, ...]:
    """Replace the GPU targets of a command, if it has any, by `forced`."""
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


def _note_native(words: Sequence[str]) -> bool:
    flags = " ".join([*words, *(os.environ.get(name, "") for name in _FLAG_VARIABLES)])
    files = filter(os.path.isfile, _FLAG_FILE.findall(flags))
    if not (flag := _NATIVE.search(" ".join([flags, *expanded(f"@{file}" for file in files)]))):
        return False
    if {"-E", "-M", "-MM", "-###", "-fsyntax-only"}.isdisjoint(words) and not _is_probe(words):
        for source in filter(SOURCE.fullmatch, words):
            note("native", f"{Path(source).name} with {flag[0]}")
    return True


def _note_optimisation(compiler: str, words: Sequence[str]) -> None:
    """Note each object's optimisation level and each library's inputs, with tabs between fields."""
    after = dict(pairwise(words))
    if compiler == "rustc":
        is_optimised = any(re.fullmatch(r"-O|(-C)?opt-level=[^0]", word) for word in words)
        if "cdylib" in words and not is_optimised and (crate := after.get("--crate-name")):
            note("object", f"{crate}\tthe crate {crate}\t")
            note("library", f"{crate}\t{crate}")
        return
    sources = [w for w in words if SOURCE.fullmatch(w) and not w.endswith(".S")]
    if any(map(_QUESTION.fullmatch, words)) or (sources and _is_probe(words)):
        return
    output = after.get("-o") or next((w[2:] for w in words if re.fullmatch(r"-o.*\..*", w)), "")
    # nvcc optimises GPU code unless it is told not to.
    levels = ["-O3" if compiler == "nvcc" else "", *filter(_OPTIMISATION.fullmatch, words)]
    is_library = not {"-shared", "--shared"}.isdisjoint(words)
    is_compile = any(map(COMPILES.fullmatch, words))
    for source in sources if is_compile or is_library else ():
        made = (output or f"{Path(source).stem}.o") if is_compile else source
        note("object", f"{os.path.abspath(made)}\t{Path(source).name}\t{levels[-1]}")
    if is_library and output and not is_compile:
        folders = [word[2:] for word in words if word.startswith("-L")]
        archives = (f"{f}/lib{w[2:]}.a" for w in words if w.startswith("-l") for f in folders)
        named = [w for w in ",".join(words).split(",") if w.endswith((".o", ".obj", ".a"))]
        inputs = map(os.path.abspath, [*sources, *named, *filter(os.path.isfile, archives)])
        note("library", "\t".join([Path(output).name, *inputs]))


def _is_probe(words: Sequence[str]) -> bool:
    return all(_PROBE.search(str(Path(w).absolute())) for w in filter(SOURCE.fullmatch, words))


def _rustc(
    sccache: str, program: str, name: str, arguments: Sequence[str], words: Sequence[str]
) -> NoReturn:
    """sccache keys Rust itself, by what rustc reports. A macro's reads are not reported."""
    crate = Path(os.environ.get("CARGO_MANIFEST_DIR", "."))
    is_published = (crate / ".cargo-checksum.json").exists() or (crate / ".cargo-ok").exists()
    folders = (Path(w.removeprefix("dependency=")) for w in words if w.startswith("dependency="))
    has_macros = "--extern" in words and any(any(each.glob("*.so")) for each in folders)
    if sccache and has_macros and not is_published:
        note("uncached", "a procedural macro")
    elif sccache:
        # sccache hashes cargo's variables, and the first two depend on the machine.
        for variable in ("CARGO_BUILD_JOBS", "CARGO_HTTP_CAINFO", "SCCACHE_RECACHE"):
            os.environ.pop(variable, None)
        os.environ["SCCACHE_SERVER_UDS"] = SOCKET
        os.environ["KILN_EPOCH"] = os.environ.get("SOURCE_DATE_EPOCH", "")
        _become(sccache, sccache, (_with_epoch(program), *arguments))
    _become(program, name, arguments)


def _with_epoch(rustc: str) -> str:
    """A script that gives rustc back the $SOURCE_DATE_EPOCH which sccache takes away."""
    import shlex

    if not (script := WORK / f"rust{os.path.abspath(rustc)}").exists():
        script.parent.mkdir(parents=True, exist_ok=True)
        (partial := script.with_name(str(os.getpid()))).write_text(
            '#!/bin/sh\n[ -z "$KILN_EPOCH" ] || export SOURCE_DATE_EPOCH="$KILN_EPOCH"\n'
            f'exec {shlex.quote(os.path.abspath(rustc))} "$@"\n'
        )
        partial.chmod(0o755)
        partial.replace(script)
    return str(script)


def is_wrapper(program: str) -> bool:
    with Path(program).open("rb") as stream:
        return stream.read(len(HEADER)) == HEADER.encode()


def is_own_script(program: str) -> bool:
    """Whether it is a script that came with the project's source, or that its build wrote."""
    with Path(program).open("rb") as stream:
        is_script = stream.read(4) != b"\x7fELF"
    return is_script and Path(program).resolve().parts[1] in ("build", "tmp")


def is_hip_compile(words: Sequence[str]) -> bool:
    return "-c" in words and any(
        word in ("hip", "-xhip") or word.endswith(".hip") or word.startswith("--offload-arch=gfx")
        for word in words
    )


def _become(program: str, name: str, arguments: Sequence[str]) -> NoReturn:
    # Python ignores these, and the compiler would inherit that.
    for each in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(each, signal.SIG_DFL)
    try:
        os.execv(program, [name, *arguments])
    except OSError:
        # A shell also runs a script that lacks its #! line.
        os.execv("/bin/sh", ["sh", program, *arguments])


if __name__ == "__main__":
    # Keeps `import launcher` in the other scripts from compiling this file again.
    sys.modules["launcher"] = sys.modules[__name__]
    main(*sys.argv[1:])
