"""Gets a compile's outputs from sccache, or runs the compiler and stores them there.

sccache only stores. It is given a stand-in compiler, whose preprocessor prints kiln's key and whose
object is a file with all the outputs. So the real compiler runs as the project called it, with its
own arguments, environment and limits, and sccache needs to know neither its flags nor its release.

The key is a hash of all that the compiler would read. sccache's own key leaves out line numbers,
the programs behind a driver, and the files that only those read. Kiln's starts from the jobs that
the driver says it would run (`-###`, or nvcc's `--dryrun`), so configuration files, spec files and
the environment have had their effect. It hashes each job's words, program and named files, the
preprocessor's output, and every file that this output names.
"""

import codecs
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import launcher

STAND_IN = launcher.WORK / "stand-in"
# Without $PUT a miss fails, and sccache stores nothing. With it, the object is there already.
STAND_IN_SCRIPT = """#!/bin/sh
case " $* " in *" -E "*) printf 'compiler_id=gcc\\n%s\\n' "$KEY"; exit ;; esac
[ -n "$PUT" ] || exit 3
"""
_MISS = 3

Done = subprocess.CompletedProcess[bytes]

# Raise it whenever the same key could stand for other bytes.
_VERSION = "1"
# The hashes of large files, which the compiles of one step share.
_DIGESTS = launcher.WORK / "digests"
_LARGE = 256 << 10

_UNCACHEABLE = {
    "a plug-in": re.compile(r"-f(pass-)?plugin=.*|-load|--?load-pass-plugin.*"),
    "a profile": re.compile(r"-f(profile-use|branch-probabilities|auto-profile).*"),
    "C++ modules": re.compile(r"-fmodules(-ts)?|-f(module-(file|mapper|output)|prebuilt-).*"),
    "a file for the device linker": re.compile(r"--device-linker=.*"),
    "a response file of a job": re.compile(r"@.+"),
    "other outputs": re.compile(
        r"-aux-info|-a[cdghlmns]*(=.*)?|--MD|-fstack-usage|-stack-usage-file|-ftest-coverage"
        r"|-coverage-notes-file.*|-f(dump-|opt-info|time-|callgraph-info|save-optimization).*"
        r"|-opt-record-file|-serialize-diagnostic-file|-index-store-path|-stats-file=.*"
        r"|-gen-cdb-fragment-path|-fdiagnostics-(format=.*-file|(add|set)-output=.*)"
    ),
}
_CLASHING_MACROS = "macros that clash with its precompiled header"
# With these, an object holds the command line or its own name.
_RECORDS_COMMAND = re.compile(
    r"-f(lto.*|record-gcc-switches|profile-(arcs|generate).*)|-gsplit-dwarf|-split-dwarf-file"
    r"|-dwarf-debug-flags|-record-command-line|-coverage-data-file.*"
)
_DEBUG_INFO = re.compile(
    r"-g(?!0)(\d|gdb|dwarf|btf|ctf|$).*|--g(dwarf|stabs).*|-debug-info-kind=.*|-fcoverage-mapping"
)
# These take a value that only says where to look or to write. The preprocessor's output shows what
# was found, so builds in other folders, or for another Python, can share an object.
_PLACES = {"-I", "-isystem", "-iquote", "-idirafter", "-dumpdir", "-dumpbase", "-o"}
_PLACES |= {"-MD", "-MMD", "-MF", "-MT", "-MQ", "-dependency-file"}
_PLACE = re.compile(r"-I.+|-f(debug|coverage)-compilation-dir=.*")
# What the jobs themselves read of the environment.
_VARIABLE = re.compile(
    r"SOURCE_DATE_EPOCH|SCCACHE_C_CUSTOM_CACHE_BUSTER|LANG.*"
    r"|(LC|GCC|CLANG|LLVM|AMD|NVVM|NV_NVVM|LIBNVVM|PTXAS)_.*"
)
# These libraries are in no key: a security update changes no object, and would empty the cache.
_SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|tinfo|edit|xml2|icu\w+|ffi|bsd|md|lzma)\.so.*"
)
# What a front end is told to make. clang takes only one of these and -E.
_ACTION = re.compile(r"-S|-emit-(obj|pch|llvm|llvm-bc)|--output-pch=.*")
_LINE_MARKER = re.compile(rb'\n# \d+ "((?:[^"\\\n]|\\.)*)" 1')
_GCC_PCH = re.compile(rb'#pragma GCC pch_preprocess "(.*)"')
_STRING_BREAK = re.compile(rb'"\s*(?:# \d+ "[^\n]*\s*)*"')
_ASSEMBLER_READS = re.compile(rb'\.(?i:incbin\b|include(?:\s|\\t)*[\\"])')

Job = list[str]


class _UncacheableError(Exception):
    """A compile cannot be cached. The message is the reason that the receipt gives."""


class Compiler:
    """A compiler whose runs go through the cache."""

    def __init__(self, sccache: str, name: str, program: str) -> None:
        self.sccache, self.name, self.program = sccache, name, program

    def run(self, arguments: Sequence[str]) -> Done:
        with launcher.scratch() as scratch:
            try:
                found = _Compile(self.name, self.program, launcher.expanded(arguments), scratch)
            except _UncacheableError as reason:
                return self._uncached(arguments, str(reason))
            if found.is_header:
                # A precompiled header holds the times of its inputs, and the compiler checks them.
                if not (done := self._uncached(arguments, "a precompiled header")).returncode:
                    found.name_header()
                return done
            packed = scratch / "outputs"
            asked = self._sccache(found.key, packed, put=False)
            if not asked.returncode:
                launcher.note("hits", found.language)
                return _unpack(packed, found.outputs)
            if asked.returncode != _MISS:
                return self._uncached(arguments, "a failure of sccache", asked)
            if (done := self._compile(arguments)).returncode or launcher.PREFLIGHT in os.environ:
                return done
            if found.inputs_changed():
                launcher.note("uncached", "an input that changed meanwhile")
                return done
            if not Path(found.outputs[0]).is_file():
                launcher.note("uncached", "other outputs")
                return done
            _pack(packed, found.outputs, done)
            launcher.note("misses", found.language)
            if (stored := self._sccache(found.key, packed, put=True)).returncode:
                _note_failure(stored)
            return done

    def _compile(self, arguments: Sequence[str]) -> Done:
        command = [self.name, *arguments]
        return subprocess.run(
            command, executable=self.program, capture_output=True, close_fds=False
        )

    def _uncached(self, arguments: Sequence[str], reason: str, failure: Done | None = None) -> Done:
        if not (done := self._compile(arguments)).returncode:
            launcher.note("uncached", reason)
            if failure:
                _note_failure(failure)
        return done

    def _sccache(self, key: str, packed: Path, *, put: bool) -> Done:
        env = {"SCCACHE_SERVER_UDS": launcher.SOCKET, "KEY": key, "PUT": "1" if put else ""}
        command = [self.sccache, str(STAND_IN), "-c", "kiln.c", "-o", packed.name]
        return subprocess.run(command, cwd=packed.parent, env=env, capture_output=True)


class _Compile:
    """A compile's key and outputs. Raises _UncacheableError if any input or output is unknown."""

    def __init__(self, name: str, program: str, arguments: Sequence[str], scratch: Path) -> None:
        """`arguments` have no response files. `scratch` is an empty launcher.scratch()."""
        self._hash, self._scratch = hashlib.sha256(), scratch
        self._files: dict[str, str] = {}
        self.language = "C/C++"
        self.outputs: list[str] = []
        self.is_header = False
        if os.environ.get("LD_PRELOAD"):
            raise _UncacheableError("a plug-in")
        variables = sorted(item for item in os.environ.items() if _VARIABLE.fullmatch(item[0]))
        self._add(_VERSION, os.confstr("CS_GNU_LIBC_VERSION"), variables)
        self._add_program(program)
        if Path(program).name.endswith("nvcc"):
            self._add_nvcc(name, program, arguments)
        else:
            self._add_driver(name, program, arguments)
        self.key = self._hash.hexdigest()

    def inputs_changed(self) -> bool:
        """Whether a file was written to since it was hashed, as by a parallel job."""
        return any(_state(_status(path)) != state for path, state in self._files.items())

    def name_header(self) -> None:
        """Let the key stand for the precompiled header, whose bytes hold times and addresses."""
        _remember(_state(_status(self.outputs[0])), [self.key])

    def _add(self, *facts: object) -> None:
        text = re.sub(rf"{launcher.SCRATCH}[^\s,'\"]*", "", repr(facts))
        self._hash.update(text.encode(errors="backslashreplace"))

    def _add_driver(self, name: str, program: str, arguments: Sequence[str]) -> None:
        """For gcc and clang."""
        jobs = self._jobs(name, program, arguments)
        words = [word for job in jobs for word in job]
        if not any(_is_front_end(job) or _is_assembler(job) for job in jobs[:1]):
            raise _UncacheableError("another language")
        front_ends = " ".join(word for job in filter(_is_front_end, jobs) for word in job)
        if found := re.search(r" -x (hip|cuda)\b", front_ends):
            self.language = found[1].upper()
        self.is_header = "-emit-pch" in words or "--output-pch" in front_ends
        made = self._lasting(jobs, "--output-pch", "-o", "-output", "-outputs")
        if len(made) != 1:
            raise _UncacheableError("several files")
        self.outputs = [*made, *_split_debug_files(jobs)]
        if any(map(_RECORDS_COMMAND.fullmatch, words)):
            self._add(name, program, arguments, _folder())
        elif any(map(_DEBUG_INFO.fullmatch, words)):
            self._add(_folder())
        self._add_jobs(jobs)

    def _add_nvcc(self, name: str, program: str, arguments: Sequence[str]) -> None:
        self.language = "CUDA"
        before, after = (shlex.split(os.environ.get(each, "")) for each in launcher.NVCC_VARIABLES)
        given = launcher.expanded([*before, *arguments, *after])
        arguments = list(launcher.without(given, {"-t", "--threads"}, r"(-t|--threads=)=?\d+"))
        self._add(arguments, _folder())
        # Asked like this, nvcc puts each of its temporary files in the scratch folder.
        asking = [word for word in arguments if word not in launcher.BESIDE_OBJECT]
        asking += ["--dryrun", "--keep", f"--keep-dir={self._scratch}"]
        shown = self._ask(name, program, asking)
        env = dict(os.environ)
        for line in re.findall(r"(?m)^#\$ (.*)", shown):
            if setting := re.fullmatch(r"(\w+)=(.*)", line):
                env[setting[1]] = setting[2].strip()
            elif line.startswith("-- Filter Dependencies"):
                self.outputs.append(line.partition("> ")[2].strip())
            elif not line.startswith("rm "):
                job = shlex.split(line.replace("$CICC_PATH", env.get("CICC_PATH", "")))
                self._add_nvcc_job([shutil.which(job[0], path=env["PATH"]) or job[0], *job[1:]])
        if not self.outputs or not all(self.outputs):
            raise _UncacheableError("other outputs")
        # The generated host code includes these, and cicc links libdevice.
        top = Path(env.get("TOP", "/usr"))
        unnamed = [*top.glob("include/crt/*"), *top.glob("include/fatbinary_section.h")]
        unnamed += Path(env.get("NVVMIR_LIBRARY_DIR", top / "nvvm/libdevice")).glob("*.bc")
        self._add_files(map(str, sorted(unnamed)))

    def _add_nvcc_job(self, job: Job) -> None:
        written = [*_values(job, "-o"), *(w[9:] for w in job if w.startswith("--create="))]
        self.outputs += [path for path in written if not self._is_temporary(path)]
        self._add(job[1:])
        if not any(word.startswith(("-D__CUDA_ARCH", "-D__CUDACC__")) for word in job):
            self._add_jobs([job])
            return
        if not launcher.is_wrapper(job[0]):
            self._add_program(job[0])
        # This job is the host compiler's, and nvcc has not generated its source yet.
        words = [
            os.devnull if self._is_temporary(word) and word not in written else word
            for word in job[1:]
        ]
        jobs = self._jobs(job[0], job[0], launcher.expanded(words))
        if _split_debug_files(jobs):
            raise _UncacheableError("other outputs")
        self._add_jobs(jobs)

    def _ask(self, name: str, program: str, arguments: Sequence[str]) -> str:
        env = {k: v for k, v in os.environ.items() if k not in launcher.NVCC_VARIABLES}
        env["TMPDIR"] = str(self._scratch)
        command = [name, *arguments]
        shown = subprocess.run(command, executable=program, env=env, capture_output=True)
        if shown.returncode:
            raise _UncacheableError("an unknown compiler")
        return os.fsdecode(shown.stderr)

    def _jobs(self, name: str, program: str, arguments: Sequence[str]) -> list[Job]:
        lines = self._ask(name, program, ["-###", *arguments]).splitlines()
        # What the driver itself warns of is replayed with a hit.
        self._add([line for line in lines if ": warning: " in line])
        jobs = (line.removesuffix("|") for line in lines if re.match(r" [^\s(]", line))
        # Before GCC 13, that option ends in = and still takes the next word.
        jobs = (job.replace("\\$", "$").replace('"--output-pch="', "--output-pch") for job in jobs)
        return list(map(shlex.split, jobs))

    def _add_jobs(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for reason, pattern in _UNCACHEABLE.items():
                if any(map(pattern.fullmatch, job[1:])):
                    raise _UncacheableError(reason)
            self._add_program(shutil.which(job[0]) or job[0])
            words = list(launcher.without(job[1:], _PLACES, _PLACE))
            self._add(words)
            parts = {part for word in words for part in (word, *re.split("[=,]", word))}
            named = sorted(filter(os.path.isfile, parts.difference(self.outputs)))
            self._add_files(named)
            if _is_front_end(job):
                if not any(map(self._is_temporary, words[-1:] if "-cc1" in job else words)):
                    self._add_preprocessed(job)
            elif _is_assembler(job):
                for path in named:
                    _refuse_includes(Path(path).read_bytes())
            elif "elf64_amdgpu" in job and (
                not all(map(self._is_temporary, named)) or any(w[:2] == "-l" for w in words)
            ):
                raise _UncacheableError("a file for the device linker")

    def _add_preprocessed(self, job: Job) -> None:
        """Hash the preprocessor's output. This also writes the dependency file, for a cache hit."""
        words = list(launcher.without(job, {"-o", "--output-pch"}, _ACTION))
        words += ["-E", "-w", *(["-o", "-"] if "-cc1" in job else ["-fpch-preprocess"])]
        done = subprocess.run(words, capture_output=True)
        if done.returncode:
            # With -E, clang reads a precompiled header's text again, under this file's macros.
            is_header = "-include-pch" in job
            raise _UncacheableError(_CLASHING_MACROS if is_header else "a failed preprocessor")
        _refuse_includes(text := done.stdout)
        self._hash.update(text)
        # Comments, columns and macros reach debug information, source locations and warnings.
        names = dict.fromkeys([*_LINE_MARKER.findall(text), *_GCC_PCH.findall(text)])
        paths = (os.fsdecode(codecs.escape_decode(name)[0]) for name in names)
        self._add_files(paths)

    def _add_program(self, path: str) -> None:
        if not os.path.isfile(path):
            raise _UncacheableError("an unknown compiler")
        if launcher.is_own_script(path):
            raise _UncacheableError("a script of the project's")
        if path not in self._files:
            self._add_files([path])
            self._add_files(_libraries(path))

    def _add_files(self, paths: Iterable[str]) -> None:
        """Hash these files. A name that is no file, such as <built-in>, is left out."""
        for path in paths:
            if path not in self._files and (status := _status(path)):
                self._files[path] = _state(status)
                self._hash.update(_digest(path, status).encode())

    def _is_temporary(self, word: str) -> bool:
        return word.startswith(str(self._scratch))

    def _lasting(self, jobs: Sequence[Job], *options: str) -> set[str]:
        """The files that the jobs write with these options, but for their temporary ones."""
        paths = {path for job in jobs for option in options for path in _values(job, option)}
        return {path for path in paths if path != "-" and not self._is_temporary(path)}


def finish(done: Done) -> int:
    """Print what the compiler did, and return its exit code."""
    sys.stdout.buffer.write(done.stdout)
    sys.stderr.buffer.write(done.stderr)
    if done.returncode >= 0:
        return done.returncode
    if done.returncode == -signal.SIGKILL:
        launcher.note("killed", "")
    sys.stderr.buffer.write(b"the compiler was terminated by signal %d\n" % -done.returncode)
    return 128 - done.returncode


def _note_failure(done: Done) -> None:
    said = " ".join(done.stderr.decode(errors="replace").split())
    launcher.note("failures", said[:300] or f"exit code {done.returncode}")


def _pack(packed: Path, outputs: Sequence[str], done: Done) -> None:
    """A line with the size of each part, and then the parts. An absent output has no size."""
    files = [path.read_bytes() if path.is_file() else None for path in map(Path, outputs)]
    parts = [done.stdout, done.stderr, *files]
    sizes = [None if part is None else len(part) for part in parts]
    with packed.open("wb") as stream:
        stream.writelines([json.dumps(sizes).encode(), b"\n", *filter(None, parts)])


def _unpack(packed: Path, outputs: Sequence[str]) -> Done:
    with packed.open("rb") as stream:
        sizes = json.loads(stream.readline())
        done = Done([], 0, stream.read(sizes[0]), stream.read(sizes[1]))
        for path, size in zip(map(Path, outputs), sizes[2:], strict=True):
            if size is not None:
                path.unlink(missing_ok=True)
                path.write_bytes(stream.read(size))
    return done


def _is_front_end(job: Job) -> bool:
    return Path(job[0]).name in ("cc1", "cc1plus") or job[1:2] == ["-cc1"]


def _is_assembler(job: Job) -> bool:
    return Path(job[0]).name.rpartition("-")[2] == "as" or job[1:2] == ["-cc1as"]


def _values(job: Job, option: str) -> Iterator[str]:
    for word, following in zip(job, [*job[1:], ""], strict=True):
        if word == option:
            yield following
        elif word.startswith(f"{option}="):
            yield word.removeprefix(f"{option}=")


def _split_debug_files(jobs: Sequence[Job]) -> list[str]:
    by_clang = (path for job in jobs for path in _values(job, "-split-dwarf-output"))
    return sorted({*by_clang, *(job[-1] for job in jobs if "--extract-dwo" in job)})


def _refuse_includes(text: bytes) -> None:
    """Refuse `.incbin` and `.include`, as only the assembler knows which files they name."""
    if _ASSEMBLER_READS.search(_STRING_BREAK.sub(b"", text)):
        raise _UncacheableError("a file that the assembler includes")


def _folder() -> tuple[str, str | None]:
    """The working directory, and its name in an object: $PWD, if that leads there."""
    with suppress(KeyError, OSError):
        if os.path.samefile(os.environ["PWD"], "."):
            return os.getcwd(), os.environ["PWD"]
    return os.getcwd(), os.getcwd()


def _status(path: str) -> os.stat_result | None:
    """The status of a regular file, or None."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status
    return None


def _state(status: os.stat_result | None) -> str:
    """A text that any write to the file changes, as no program can set a ctime."""
    if status is None:
        return "none"
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"


def _recall(name: str) -> list[str] | None:
    try:
        return (_DIGESTS / name).read_text().splitlines()
    except OSError:
        return None


def _remember(name: str, lines: list[str]) -> list[str]:
    _DIGESTS.mkdir(exist_ok=True)
    (partial := _DIGESTS / os.urandom(8).hex()).write_text("\n".join(lines))
    partial.replace(_DIGESTS / name)
    return lines


def _digest(path: str, status: os.stat_result) -> str:
    is_large = status.st_size >= _LARGE
    if is_large and (known := _recall(_state(status))):
        return known[0]
    # A second write within one tick of the clock would keep the ctime.
    is_settled = status.st_ctime < time.time() - 1
    digest, descriptor = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, min(status.st_size + 1, 1 << 20)):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    if is_large and is_settled:
        _remember(_state(status), [digest.hexdigest()])
    return digest.hexdigest()


def _libraries(program: str) -> list[str]:
    """A program's shared libraries. Most of clang is in libLLVM, and most of `as` in libbfd."""
    search = hashlib.sha256(os.environb.get(b"LD_LIBRARY_PATH", b"")).hexdigest()[:16]
    if (known := _recall(name := f"{_state(_status(program))}-{search}")) is not None:
        return known
    listed = subprocess.run(["ldd", os.path.realpath(program)], capture_output=True).stdout
    found = re.findall(r"(\S+) => (/\S+)", os.fsdecode(listed))
    return _remember(
        name, [path for soname, path in found if not _SYSTEM_LIBRARY.fullmatch(soname)]
    )
