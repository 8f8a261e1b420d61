"""One call of a compiler. A compile goes through the cache, and all else to the compiler itself."""

import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from call import NESTED

# Every call waits for these imports, and `typing` is a slow one.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from compile_cache import Done

# What the wrappers of one step share.
WORK = Path("/build/compilers")
# What a wrapper runs is copied here, where it can have bytecode.
SCRIPTS = WORK / "scripts"
# Steps may share a network, so a port would not do.
SOCKET = "/build/sccache.sock"
# A second sccache server keeps the manifests, so that the first one counts only objects.
MANIFEST_SOCKET = "/build/manifests.sock"
# It exists in a step that compiles one shard: see shards.py.
SHARD = WORK / "shard"
# One line for each thing that happened to a compile: see `note`.
LEDGER = WORK / "ledger"
# How the path of each compile's temporary folder starts. No key holds such a path.
SCRATCH = f"{WORK}/scratch-"
# Set for the compiles that only try the toolchain. They are not counted.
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
# Those of them with a random name, which could never hit the cache.
_NEVER_AGAIN = re.compile(r"/CMakeScratch/|/meson-private/tmp")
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


# The lines for the ledger, which are written when the call ends.
_notes: list[str] = []


class _ExecError(Exception):
    """The call goes to another program. The arguments are its path, argv[0] and arguments."""


class Call:
    """A call of a real compiler, with the flags that kiln adds."""

    def __init__(self, sccache: str, name: str, program: str, *arguments: str) -> None:
        """`name` is the compiler's argv[0]. With an empty `sccache`, nothing is cached."""
        if not (found := shutil.which(program)):
            raise FileNotFoundError(program)
        # A project's script is not cached itself, but the wrappers that it calls are.
        leads_on = is_wrapper(found) or Path(found).name == "hipcc" or is_own_script(found)
        if leads_on or NESTED in os.environ:
            raise _ExecError(found, name, arguments)
        os.environ[NESTED] = "1"
        self.sccache, self.name, self.program = sccache, name, found
        compiler, given = Path(found).name, expanded(arguments)
        words = with_forced_archs(compiler, given, os.environ.get(_FORCED, "").split())
        is_native = _note_native(words)
        _note_optimisation(compiler, words)
        if compiler == "rustc":
            # sccache would store a crate that holds a shard's placeholders, in a static library.
            has_placeholders = SHARD.exists() and any(word[:2] == "-l" for word in words)
            _rustc("" if is_native or has_placeholders else sccache, found, name, arguments, words)
        self.is_hip = "clang" in compiler and is_hip_compile(words)
        is_nvcc = found.endswith("nvcc")
        self.is_question = any(map(_QUESTION.fullmatch, words))
        self.is_compile = any(map(COMPILES.fullmatch, words)) and not self.is_question
        if _NEVER_AGAIN.search(" ".join([f"{os.getcwd()}/", *words])):
            self.sccache = sccache = ""
        self.sources = [*filter(SOURCE.fullmatch, words)]
        by_variable = " ".join(os.environ.get(v, "") for v in NVCC_VARIABLES if is_nvcc).split()
        talks = any(map(_TALKS.fullmatch, (*words, *by_variable)))
        # These flags are added with or without the cache, so that the object is the same.
        if self.is_hip:
            import hip

            words += tuple(hip.cuid(words, self.sources))
        elif is_nvcc and self.is_compile and not talks and {*words}.isdisjoint(BESIDE_OBJECT):
            words += BESIDE_OBJECT[:1]
        # The words have each response file's content in its place.
        self.words, self.arguments = words, arguments if words == given else words
        # Why the cache cannot take this compile, if the words alone tell.
        self.uncacheable = "the builder's own processor" if is_native else "other outputs" * talks
        if sccache and self.is_compile and (self.is_hip or is_nvcc or "cuda" in words):
            note("gpu", "HIP" if self.is_hip else "CUDA")

    def through_cache(self, *, hits_only: bool = False) -> "Done":
        # Only a compile pays for these imports.
        from compile_cache import Compiler

        compiler = Compiler(self.sccache, self.name, self.program, hits_only=hits_only)
        if self.is_hip:
            import hip

            done = hip.run(compiler, self.words)
        else:
            done = compiler.run(self.arguments)
        self._note_compile(done.returncode, *compiler.summary())
        return done

    def run(self) -> int:
        """Do what the call asks for, and return the exit code."""
        if not (self.sccache and self.is_compile) or (self.uncacheable and is_probe(self.words)):
            raise _ExecError(self.program, self.name, self.arguments)
        from compile_cache import Compiler, finish

        if not self.uncacheable:
            return finish(self.through_cache())
        started = time.monotonic()
        done = Compiler(self.sccache, self.name, self.program).bare(self.arguments)
        note("uncached", self.uncacheable)
        self._note_compile(
            done.returncode, time.monotonic() - started, "uncached", self.uncacheable
        )
        return finish(done)

    def _note_compile(self, code: int, seconds: float, outcome: str, cause: str) -> None:
        if self.sources and not is_probe(self.words):
            name = source_name(self.sources[-1])
            note("failed" if code else "compile", f"{name}\t{seconds:.3f}\t{outcome}\t{cause}")


def main(*arguments: str) -> "NoReturn":
    """Do a call with the arguments of `Call`, and end as its compiler would."""
    try:
        call = Call(*arguments)
    except FileNotFoundError as error:
        print(f"{error}: not found", file=sys.stderr)
        sys.exit(127)
    except _ExecError as error:
        _become(*error.args)
    try:
        if SHARD.exists() and PREFLIGHT not in os.environ:
            import shards

            sys.exit(shards.run(call))
        sys.exit(call.run())
    except _ExecError as error:
        _become(*error.args)
    finally:
        _write_notes()


def restore(*arguments: str) -> "Done | None":
    """Do a call only if the cache has all its outputs, and if manifests tell their keys."""
    from compile_cache import NotCachedError

    _notes.clear()
    with suppress(_ExecError, NotCachedError):
        call = Call(*arguments)
        # A shard leaves most files out, whatever the cache has.
        is_cached = call.sccache and call.is_compile and not (call.uncacheable or SHARD.exists())
        if is_cached and not (done := call.through_cache(hits_only=True)).returncode:
            _write_notes()
            return done
    return None


def note(kind: str, text: str) -> None:
    """Add a line to the ledger.

    Its kinds: hits, misses, uncached, failures, killed, gpu, hip, native, object, library, compile,
    preprocessed, failed and skipped.
    """
    if PREFLIGHT not in os.environ:
        _notes.append(f"{kind} {text}\n")


def noted(kind: str) -> list[str]:
    try:
        lines = LEDGER.read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return []
    return [line[len(kind) + 1 :] for line in lines if line.startswith(f"{kind} ")]


def _write_notes() -> None:
    if _notes:
        with LEDGER.open("ab", buffering=0) as ledger:
            ledger.write("".join(_notes).encode(errors="replace"))
        _notes.clear()


def source_name(path: str) -> str:
    """A file's path as users know it: from the top of the step's source, if it lies there."""
    return os.path.abspath(path).removeprefix("/build/src/")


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


def values(words: Sequence[str], option: str) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == option:
            yield following
        elif word.startswith(f"{option}="):
            yield word.removeprefix(f"{option}=")


def output_of(words: Sequence[str]) -> str:
    """The file that -o names, or nothing."""
    joined = (word[2:] for word in words if re.fullmatch(r"-o.*\..*", word))
    return next(values(words, "-o"), "") or next(joined, "")


def with_forced_archs(name: str, arguments: tuple[str, ...], forced: list[str]) -> tuple[str, ...]:
    """Replace the GPU targets of a command by `forced`, which nvcc also gets if it has none."""
    is_cuda = bool(forced) and forced[0].startswith("-gencode")
    # These write the code of one GPU, which the project then picks for itself.
    is_for_one = any(re.fullmatch(r"--?(ptx|cubin|optix-ir)", word) for word in arguments)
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
    # Without a target, nvcc compiles and links for its oldest GPU. It refuses several with -E.
    has_code = any(re.fullmatch(r".*\.(cu|o)|(-x=)?cu|-dlink|--device-link", w) for w in arguments)
    by_variable = " ".join(os.environ.get(name, "") for name in NVCC_VARIABLES).split()
    is_question = any(map(_QUESTION.fullmatch, arguments))
    lacks = has_code and not (is_question or any(map(_NVCC_ARCH.fullmatch, by_variable)))
    return (*kept, *forced) if is_cuda and lacks else tuple(kept)


def _note_native(words: Sequence[str]) -> bool:
    flags = " ".join([*words, *(os.environ.get(name, "") for name in _FLAG_VARIABLES)])
    files = filter(os.path.isfile, _FLAG_FILE.findall(flags))
    if not (flag := _NATIVE.search(" ".join([flags, *expanded(f"@{file}" for file in files)]))):
        return False
    if {"-E", "-M", "-MM", "-###", "-fsyntax-only"}.isdisjoint(words) and not is_probe(words):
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
    if any(map(_QUESTION.fullmatch, words)) or (sources and is_probe(words)):
        return
    output = output_of(words)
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


def is_probe(words: Sequence[str]) -> bool:
    return all(_PROBE.search(str(Path(w).absolute())) for w in filter(SOURCE.fullmatch, words))


def _rustc(
    sccache: str, program: str, name: str, arguments: Sequence[str], words: Sequence[str]
) -> "NoReturn":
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
        raise _ExecError(sccache, sccache, (_with_epoch(program), *arguments))
    raise _ExecError(program, name, arguments)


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


def _become(program: str, name: str, arguments: Sequence[str]) -> "NoReturn":
    _write_notes()
    # Python ignores these, and the compiler would inherit that.
    for each in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(each, signal.SIG_DFL)
    try:
        os.execv(program, [name, *arguments])
    except OSError:
        # A shell also runs a script that lacks its #! line.
        os.execv("/bin/sh", ["sh", program, *arguments])
