"""Gets a compile's outputs from sccache, or runs the compiler and stores them there.

sccache only stores. It is given a stand-in compiler, whose preprocessor prints kiln's key and whose
object is a file with all the outputs. So the real compiler runs as the project called it, with its
own arguments, environment and limits, and sccache needs to know neither its flags nor its release.

The key is a hash of all that the compiler would read. sccache's own key leaves out line numbers,
the programs behind a driver, and the files that only those read. Kiln's starts from the jobs that
the driver says it would run (`-###`, or nvcc's `--dryrun`), so configuration files, spec files and
the environment have had their effect. It hashes each job's words, program and named files, the
preprocessor's output, and every file that this output names.

A job's manifest stands in for its preprocessor, but only to find outputs. The key that outputs are
stored under always comes from a real run.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import digests
import launcher
import manifests
from launcher import values
from manifests import Manifest

STAND_IN = launcher.WORK / "stand-in"
# Without $PUT a miss fails, and sccache stores nothing. With it, the object is there already.
STAND_IN_SCRIPT = """#!/bin/sh
case " $* " in *" -E "*) printf 'compiler_id=gcc\\n%s\\n' "$KEY"; exit ;; esac
[ -n "$PUT" ] || exit 3
"""
_MISS = 3

Done = subprocess.CompletedProcess[bytes]

# Raise it whenever the same key could stand for other bytes.
_VERSION = "2"
# How many manifests one job keeps, so that a few branches can share a cache.
_MOST_MANIFESTS = 4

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
# And what only the preprocessor reads of it. It writes a file for each of the last two.
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_DEPENDENCY_VARIABLES = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES")
# What a front end is told to make. clang takes only one of these and -E.
_ACTION = re.compile(r"-S|-emit-(obj|pch|llvm|llvm-bc)|--output-pch=.*")
_STRING_BREAK = re.compile(rb'"\s*(?:# \d+ "[^\n]*\s*)*"')
_ASSEMBLER_READS = re.compile(rb'\.(?i:incbin\b|include(?:\s|\\t)*[\\"])')

Job = list[str]


class _UncacheableError(Exception):
    """A compile cannot be cached. The message is the reason that the receipt gives."""


class NotCachedError(Exception):
    """A compile needs its preprocessor or its compiler, and was to be a quick hit or nothing."""


class Compiler:
    """A compiler whose runs go through the cache."""

    def __init__(self, sccache: str, name: str, program: str, *, hits_only: bool = False) -> None:
        self.sccache, self.name, self.program = sccache, name, program
        self._hits_only = hits_only
        # The seconds that each run's compile took, its outcome, and the cause of that.
        self._runs: list[tuple[float, str, str]] = []

    def run(self, arguments: Sequence[str]) -> Done:
        with launcher.scratch() as scratch:
            cache, words = _Cache(self.sccache, scratch), launcher.expanded(arguments)
            with suppress(_UncacheableError, NotCachedError):
                found = _Compile(self.name, self.program, words, cache, preprocess=False)
                if not (found.is_header or cache.get(found.key).returncode):
                    return self._hit(found, cache)
            if self._hits_only:
                raise NotCachedError
            try:
                found = _Compile(self.name, self.program, words, cache, preprocess=True)
            except _UncacheableError as reason:
                return self._uncached(arguments, str(reason))
            if found.is_header:
                # A precompiled header holds the times of its inputs, and the compiler checks them.
                if not (done := self._uncached(arguments, "a precompiled header")).returncode:
                    # So its key stands for its bytes.
                    digests.assign(found.outputs[0], found.key)
                return done
            if not (asked := cache.get(found.key)).returncode:
                return self._hit(found, cache)
            if asked.returncode != _MISS:
                return self._uncached(arguments, "a failure of sccache", asked)
            return self._miss(arguments, found, cache)

    def bare(self, arguments: Sequence[str]) -> Done:
        command = [self.name, *arguments]
        return subprocess.run(
            command, executable=self.program, capture_output=True, close_fds=False
        )

    def summary(self) -> tuple[float, str, str]:
        """The seconds of all runs, and the outcome and cause of the first one that was no hit."""
        others = (run[1:] for run in self._runs if run[1] != "hit")
        return sum(run[0] for run in self._runs), *next(others, ("hit", ""))

    def _hit(self, found: "_Compile", cache: "_Cache") -> Done:
        done, seconds = _unpack(cache.entry, found.outputs)
        launcher.note("hits", found.language)
        self._runs.append((seconds, "hit", ""))
        return done

    def _miss(self, arguments: Sequence[str], found: "_Compile", cache: "_Cache") -> Done:
        started = time.monotonic()
        if (done := self.bare(arguments)).returncode:
            return done
        seconds = time.monotonic() - started
        if found.inputs_changed():
            self._note_uncached(seconds, "an input that changed meanwhile")
        elif not Path(found.outputs[0]).is_file():
            self._note_uncached(seconds, "other outputs")
        else:
            _pack(cache.entry, found.outputs, done, seconds)
            launcher.note("misses", found.language)
            self._runs.append((seconds, "miss", found.cause))
            if (stored := cache.put(found.key)).returncode:
                _note_failure(stored)
        return done

    def _uncached(self, arguments: Sequence[str], reason: str, failure: Done | None = None) -> Done:
        started = time.monotonic()
        if not (done := self.bare(arguments)).returncode:
            self._note_uncached(time.monotonic() - started, reason)
            if failure:
                _note_failure(failure)
        return done

    def _note_uncached(self, seconds: float, reason: str) -> None:
        launcher.note("uncached", reason)
        self._runs.append((seconds, "uncached", reason))


class _Cache:
    """One compile's requests to sccache. An entry travels in the file `entry`."""

    def __init__(self, sccache: str, scratch: Path) -> None:
        self._sccache, self.scratch, self.entry = sccache, scratch, scratch / "entry"
        # The objects of the preflight are not the project's.
        is_preflight = launcher.PREFLIGHT in os.environ
        self._objects = launcher.MANIFEST_SOCKET if is_preflight else launcher.SOCKET
        self._manifests: dict[str, list[Manifest]] = {}

    def get(self, key: str) -> Done:
        return self._request(self._objects, key)

    def put(self, key: str) -> Done:
        return self._request(self._objects, key, PUT="1")

    def manifests(self, key: str) -> list[Manifest]:
        """A job's manifests, the newest first."""
        if key not in self._manifests:
            is_found = not self._request(launcher.MANIFEST_SOCKET, key).returncode
            self._manifests[key] = json.loads(self.entry.read_bytes()) if is_found else []
        return self._manifests[key]

    def add_manifest(self, key: str, manifest: Manifest) -> None:
        others = [each for each in self.manifests(key) if each["files"] != manifest["files"]]
        self.entry.write_text(json.dumps([manifest, *others][:_MOST_MANIFESTS]))
        self._request(launcher.MANIFEST_SOCKET, key, PUT="1", SCCACHE_RECACHE="1")

    def _request(self, server: str, key: str, **variables: str) -> Done:
        env = {"SCCACHE_SERVER_UDS": server, "KEY": key, **variables}
        command = [self._sccache, str(STAND_IN), "-c", "kiln.c", "-o", self.entry.name]
        return subprocess.run(command, cwd=self.scratch, env=env, capture_output=True)


class _Compile:
    """A compile's key and outputs. Raises _UncacheableError if any input or output is unknown."""

    def __init__(
        self, name: str, program: str, arguments: Sequence[str], cache: _Cache, *, preprocess: bool
    ) -> None:
        """`arguments` have no response files. Without `preprocess`, each job needs a manifest."""
        self._hash, self._cache, self._scratch = hashlib.sha256(), cache, cache.scratch
        self._files: dict[str, digests.State] = {}
        self._preprocess = preprocess
        self.language = "C/C++"
        self.outputs: list[str] = []
        self.is_header = False
        # Why it would miss the cache, if that is known.
        self.cause = ""
        if os.environ.get("LD_PRELOAD"):
            raise _UncacheableError("a plug-in")
        variables = sorted(item for item in os.environ.items() if _VARIABLE.fullmatch(item[0]))
        self._setting = (_VERSION, os.confstr("CS_GNU_LIBC_VERSION"), variables)
        self._add(self._setting)
        self._add_program(program)
        if Path(program).name.endswith("nvcc"):
            self._add_nvcc(name, program, arguments)
        else:
            self._add_driver(name, program, arguments)
        self.key = self._hash.hexdigest()

    def inputs_changed(self) -> bool:
        """Whether a file was written to since it was hashed, as by a parallel job."""
        return any(digests.state(digests.status(path)) != was for path, was in self._files.items())

    def _add(self, *facts: object) -> None:
        self._hash.update(_encoded(facts))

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
        written = [*values(job, "-o"), *(w[9:] for w in job if w.startswith("--create="))]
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
        key = self._manifest_key(words)
        known = self._cache.manifests(key)
        if self._preprocess:
            manifest = _preprocessed(words)
            self.cause = self.cause or manifests.cause(known, manifest["files"])
            if not self.cause and "-fcuda-include-gpubinary" in job:
                self.cause = "its GPU targets changed"
            if json.dumps(known[:1]) != json.dumps([manifest]):
                self._cache.add_manifest(key, manifest)
        else:
            usable = (each for each in known if each["searches"] and not manifests.difference(each))
            if not (found := next(usable, None)):
                raise NotCachedError
            for path, text in (manifest := found)["written"].items():
                Path(path).write_bytes(os.fsencode(text))
        self._add(manifest["output"])
        # Comments, columns and macros reach debug information, source locations and warnings.
        self._add_files(manifest["read"])

    def _manifest_key(self, job: Job) -> str:
        """A hash of all that a job's preprocessor depends on, but for the files that it reads."""
        program = shutil.which(job[0]) or job[0]
        tools = ((path, digests.status(path)) for path in (program, *digests.libraries(program)))
        programs = [digests.digest(path, status) for path, status in tools if status]
        variables = [os.environ.get(name) for name in _SEARCH_VARIABLES + _DEPENDENCY_VARIABLES]
        facts = ("manifest", self._setting, variables, programs, job, _folder())
        return hashlib.sha256(_encoded(facts)).hexdigest()

    def _add_program(self, path: str) -> None:
        if not os.path.isfile(path):
            raise _UncacheableError("an unknown compiler")
        if launcher.is_own_script(path):
            raise _UncacheableError("a script of the project's")
        if path not in self._files:
            self._add_files([path])
            self._add_files(digests.libraries(path))

    def _add_files(self, paths: Iterable[str]) -> None:
        """Hash these files. A name that is no file, such as <built-in>, is left out."""
        for path in paths:
            if path not in self._files and (status := digests.status(path)):
                self._files[path] = digests.state(status)
                self._hash.update(digests.digest(path, status).encode())

    def _is_temporary(self, word: str) -> bool:
        return word.startswith(str(self._scratch))

    def _lasting(self, jobs: Sequence[Job], *options: str) -> set[str]:
        """The files that the jobs write with these options, but for their temporary ones."""
        paths = {path for job in jobs for option in options for path in values(job, option)}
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


def _encoded(facts: object) -> bytes:
    text = re.sub(rf"{launcher.SCRATCH}[^\s,'\"]*", "", repr(facts))
    return text.encode(errors="backslashreplace")


def _preprocessed(job: Job) -> Manifest:
    ending = ["-o", "-"] if "-cc1" in job else ["-fpch-preprocess"]
    started = manifests.now()
    done = subprocess.run([*job, "-E", "-w", *manifests.FLAGS, *ending], capture_output=True)
    launcher.note("preprocessed", "")
    if done.returncode:
        # With -E, clang reads a precompiled header's text again, under this file's macros.
        is_header = "-include-pch" in job
        raise _UncacheableError(_CLASHING_MACROS if is_header else "a failed preprocessor")
    _refuse_includes(done.stdout)
    # GCC's -MD names a file too, which -MF then overrules.
    options = ("-MF", "-dependency-file") if "-cc1" in job or "-MF" in job else ("-MD", "-MMD")
    named = (path for option in options for path in values(job, option))
    # With -Xcompiler -MD, each of nvcc's jobs writes one in a folder that is gone afterwards.
    written = {path for path in named if not path.startswith(launcher.SCRATCH)}
    manifest = manifests.record(job, done.stdout, done.stderr, started)
    for path in filter(os.path.isfile, written):
        manifest["written"][path] = os.fsdecode(Path(path).read_bytes())
    if any(name in os.environ for name in _DEPENDENCY_VARIABLES):
        manifest["searches"] = None
    return manifest


def _pack(packed: Path, outputs: Sequence[str], done: Done, seconds: float) -> None:
    """A line with the time and the size of each part, then the parts. An absent one has no size."""
    files = [path.read_bytes() if path.is_file() else None for path in map(Path, outputs)]
    parts = [done.stdout, done.stderr, *files]
    sizes = [None if part is None else len(part) for part in parts]
    with packed.open("wb") as stream:
        stream.writelines([json.dumps([seconds, *sizes]).encode(), b"\n", *filter(None, parts)])


def _unpack(packed: Path, outputs: Sequence[str]) -> tuple[Done, float]:
    with packed.open("rb") as stream:
        seconds, *sizes = json.loads(stream.readline())
        done = Done([], 0, stream.read(sizes[0]), stream.read(sizes[1]))
        for path, size in zip(map(Path, outputs), sizes[2:], strict=True):
            if size is not None:
                path.unlink(missing_ok=True)
                path.write_bytes(stream.read(size))
    return done, seconds


def _is_front_end(job: Job) -> bool:
    return Path(job[0]).name in ("cc1", "cc1plus") or job[1:2] == ["-cc1"]


def _is_assembler(job: Job) -> bool:
    return Path(job[0]).name.rpartition("-")[2] == "as" or job[1:2] == ["-cc1as"]


def _split_debug_files(jobs: Sequence[Job]) -> list[str]:
    by_clang = (path for job in jobs for path in values(job, "-split-dwarf-output"))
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
