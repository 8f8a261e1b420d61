"""Compiles one share of a step's files, while the project's own build runs as usual.

A file of another share gets an empty object, a placeholder. A link of placeholders gets a stub,
which is a real program or library without the project's code. Each holds a mark, which names the
command that it stands for. If the build runs or loads a stub, the stub has those commands run, and
starts again as the real program.

Nothing here can change a wheel: a shard keeps no output, and the cache holds only real compiles.
A stub runs this script as: shards.py PROCESS_ID
"""

import fcntl
import heapq
import json
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))

import launcher
from call import NESTED
from launcher import SHARD

_MARK = re.compile(rb"kiln-placeholder:([0-9a-f]{16})")
_BLANK = "kiln-placeholder:" + "x" * 16
_OBJECTS = (".o", ".obj", ".lo", ".os")
_LINKED = re.compile(r".*\.(o|obj|lo|os|a|so(\.\d+)*)")
# With these, a compile or a link writes what a later command does not take as a plain object.
_OTHER_FORMS = re.compile(r"-emit-llvm|--(cuda|offload)-device-only|--genco|--?(cubin|fatbin|ptx)")
_PARTIAL_LINK = {"-r", "-Wl,-r", "-dlink", "--device-link"}
_SYMBOL_LIST = re.compile(r"(version-script|dynamic-list|require-defined)[=,]")
# A configure probe is a small file, and the build goes by how its compile ends.
_PROBE_BYTES = 4096
_PROBE_SECONDS = 0.3
_MAIN = re.compile(rb"\bmain\s*\(")
# Set where a placeholder's command is run for real.
_REAL = "KILN_SHARD_REAL"
# After so many failures of the build, a shard compiles every file.
_MOST_FAILURES = 3

_PLACEHOLDER = f'__attribute__((used)) static const char mark[] = "{_BLANK}";\n'
_STUB = """#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static const volatile char mark[] = "%s";
__attribute__((constructor)) static void become_real(int count, char **words, char **env) {
    char program[4096] = "", command[4096];
    snprintf(command, sizeof command, "%%s %%d </dev/null >&2", %s, (int)getpid());
    if (mark[0] && readlink("/proc/self/exe", program, sizeof program - 1) > 0 && !system(command))
        execve(program, words, env);
    _exit(126);
}
__attribute__((weak)) int main(void) { return 126; }
"""


def shares(sizes: Mapping[str, int], seconds: Mapping[str, float], count: int) -> dict[str, int]:
    """The shard of each file, from 1. `sizes` has the source's files, and `seconds` known times.

    Known files go to the shard with the least work, the slowest first. The others are dealt out in
    turn, by folder and size, as neighbours tend to be compiled together and to take alike.
    """
    found, loads = {}, [(0.0, index) for index in range(1, count + 1)]
    for name in sorted(seconds, key=lambda name: (-seconds[name], name)):
        load, found[name] = loads[0]
        heapq.heapreplace(loads, (load + seconds[name], found[name]))
    unknown = sorted(
        sizes.keys() - found.keys(),
        key=lambda name: (os.path.dirname(name), os.path.splitext(name)[1], -sizes[name], name),
    )
    return found | {name: turn % count + 1 for turn, name in enumerate(unknown)}


def begin(index: int, count: int, seconds: Mapping[str, float], python: Sequence[str]) -> None:
    """Make the wrappers compile only this shard's files. `python` is how they run a script."""
    paths = (Path(top, name) for top, _, names in os.walk("/build/src") for name in names)
    sources = [path for path in paths if launcher.SOURCE.fullmatch(path.name) and path.is_file()]
    sizes = {launcher.source_name(str(path)): path.stat().st_size for path in sources}
    SHARD.mkdir()
    plan = {"index": index, "count": count, "seconds": seconds, "failures": 0}
    (SHARD / "plan").write_text(json.dumps(plan | {"shares": shares(sizes, seconds, count)}))
    # The build may put its own libraries on the path, and Python must load no stub of those.
    libraries = os.environ.get("LD_LIBRARY_PATH", "")
    command = "LD_LIBRARY_PATH=" + shlex.join([libraries, *python, f"{launcher.SCRIPTS}/shards.py"])
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang") or "cc"
    for name, text in (
        ("placeholder", _PLACEHOLDER),
        ("stub", _STUB % (_BLANK, json.dumps(command))),
    ):
        words = [compiler, "-fPIC", "-w", "-c", "-x", "c", "-", "-o", str(SHARD / name)]
        env = {**os.environ, NESTED: "1"}
        subprocess.run(words, input=text.encode(), env=env, check=True)


def is_finished() -> bool:
    """Whether the build has met every file that this shard is expected to compile."""
    plan = json.loads((SHARD / "plan").read_bytes())
    met = {line.partition("\t")[0] for line in launcher.noted("compile")}
    met.update(launcher.noted("skipped"))
    expected = plan["seconds"] or plan["shares"]
    return all(name in met for name in expected if plan["shares"][name] == plan["index"])


def has_failed() -> bool:
    """Whether a real compile has failed."""
    return bool(launcher.noted("failed"))


def replace_all() -> bool:
    """Run the command of each placeholder and stub so far. Returns whether to build again."""
    plan = json.loads((SHARD / "plan").read_bytes())
    if plan["failures"] >= _MOST_FAILURES:
        return False
    (SHARD / "plan").write_text(json.dumps(plan | {"failures": plan["failures"] + 1}))
    for name in launcher.noted("skipped"):
        _needed(name).touch()
    marks = [path.stem for path in SHARD.glob("*.json")]
    # A build that has failed may delete its folder, and then compiles those files again itself.
    with suppress(subprocess.CalledProcessError, OSError):
        _make(mark for mark in marks if Path(_kept(mark)["folder"], _kept(mark)["output"]).exists())
    return not has_failed()


def run(call: launcher.Call) -> int:
    """Do a call, or leave a placeholder or a stub for it. Returns the exit code."""
    words = call.words
    # cargo deletes the inputs of its links, so they could not be made later.
    is_real = _REAL in os.environ or "CARGO" in os.environ
    if is_real or call.is_question or any(map(_OTHER_FORMS.fullmatch, words)):
        return call.run()
    if not call.is_compile:
        inputs = {path: marks for path in _inputs(words) if (marks := _marks(path))}
        return _defer_link(call, inputs) if inputs else call.run()
    if len(call.sources) != 1 or not os.path.isfile(source := call.sources[0]):
        return call.run()
    output = launcher.output_of(words) or f"{Path(source).stem}.o"
    if not output.endswith(_OBJECTS) or source.endswith((".f", ".f90", ".F90")):
        # A Fortran compile also writes the modules that the next ones read.
        return call.run()
    plan, name = json.loads((SHARD / "plan").read_bytes()), launcher.source_name(source)
    # A generated file's folder may have a random name.
    by_name = zlib.crc32(os.fsencode(Path(source).name)) % plan["count"] + 1
    is_own = plan["shares"].get(name, by_name) == plan["index"] or _needed(name).exists()
    if is_own or plan["failures"] >= _MOST_FAILURES or launcher.is_probe(words):
        return call.run()
    code = None
    if os.path.getsize(source) < _PROBE_BYTES:
        is_silenced = os.path.samestat(os.fstat(2), os.stat(os.devnull))
        if is_silenced or _MAIN.search(Path(source).read_bytes()):
            return call.run()
        code = _try_quickly(call) if plan["seconds"].get(name, 0) < 1 else None
    if code is None:
        _write_marked("placeholder", output, _record(call, output, {}))
        _write_dependencies(words, source, output)
    launcher.note("skipped", name)
    return code or 0


def _needed(name: str) -> Path:
    """A file that exists once the build has needed this source's code, which then joins the shard.

    Otherwise a program that compiles a library and loads it would start again without end.
    """
    # Outside the step's source, a file's folder may have a random name.
    known = os.path.basename(name) if os.path.isabs(name) else name
    return SHARD / f"{zlib.crc32(os.fsencode(known))}.needed"


def _try_quickly(call: launcher.Call) -> int | None:
    """Run the compile without the cache, in case it is a probe. None if it is too slow for one."""
    command, pipe = [call.name, *call.arguments], subprocess.PIPE
    with subprocess.Popen(
        command, executable=call.program, stdout=pipe, stderr=pipe, start_new_session=True
    ) as child:
        try:
            stdout, stderr = child.communicate(timeout=_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            # The pipes close once no part of the compiler can write the output any more.
            child.communicate()
            return None
    sys.stdout.buffer.write(stdout)
    sys.stderr.buffer.write(stderr)
    return child.returncode


def _write_dependencies(words: Sequence[str], source: str, output: str) -> None:
    """Write the dependency file that the compile would, as some build tools require it."""
    named = [*launcher.values(words, "-MF"), *launcher.values(words, "--dependency-output")]
    named += re.findall(r"(?:^-MF|^-Wp,-MM?D,)([^,\n]+)", "\n".join(words), re.MULTILINE)
    if named or not {"-MD", "-MMD"}.isdisjoint(words):
        path = Path(named[-1]) if named else Path(output).with_suffix(".d")
        target = next(launcher.values(words, "-MT"), output.replace(" ", "\\ "))
        path.write_bytes(os.fsencode(target + ": " + source.replace(" ", "\\ ") + "\n"))


def _defer_link(call: launcher.Call, inputs: Mapping[str, list[str]]) -> int:
    output = launcher.output_of(call.words) or "a.out"
    mark = _record(call, output, inputs)
    if not _PARTIAL_LINK.isdisjoint(call.words):
        _write_marked("placeholder", output, mark)
        return 0
    # The stub is linked with the project's flags, so that it has the RUNPATH that an install edits.
    _write_marked("stub", stub := f"{SHARD}/{mark}.stub.o", mark)
    words = [*launcher.without(call.words, {"-o", "-x"}, re.escape(f"-o{output}"))]
    words = [*_without_code(words, inputs), stub, "-o", output]
    if subprocess.run([call.name, *words], executable=call.program, capture_output=True).returncode:
        try:
            _make([mark])
        except subprocess.CalledProcessError as error:
            return error.returncode
    return 0


def _without_code(words: Sequence[str], inputs: Mapping[str, list[str]]) -> Iterable[str]:
    """A link's words, without objects, archives, the marked libraries and lists of symbols."""
    kept: list[str] = []
    for word in words:
        parts = word.split(",")
        is_code = launcher.SOURCE.fullmatch(word) or any(p.endswith(_OBJECTS) for p in parts)
        files = [*filter(os.path.isfile, (_library(part, words) or part for part in parts))]
        # An archive that is linked whole may have no placeholder, and need the code of one.
        is_code = is_code or any(file in inputs or file.endswith(".a") for file in files)
        if not (is_code or _SYMBOL_LIST.search(word)):
            kept.append(word)
        elif kept[-1:] == ["-Xlinker"]:
            kept.pop()
    return kept


def _inputs(words: Sequence[str]) -> list[str]:
    """The objects, archives and libraries that a link reads."""
    parts = launcher.expanded(",".join(words).split(","))
    named = [*filter(_LINKED.fullmatch, parts), *(_library(part, words) for part in parts)]
    output = launcher.output_of(words)
    return [path for path in named if os.path.isfile(path) and path != output]


def _library(word: str, words: Sequence[str]) -> str:
    """The file that an -l names in one of the link's -L folders, or nothing."""
    if not word.startswith("-l"):
        return ""
    folders = [each[2:] for each in words if each.startswith("-L")]
    names = [word[3:]] if word[2:3] == ":" else [f"lib{word[2:]}.so", f"lib{word[2:]}.a"]
    paths = (
        f"{f}/{name}" for f in (*launcher.values(words, "-L"), *folders) if f for name in names
    )
    return next(filter(os.path.isfile, paths), "")


def _marks(path: str) -> list[str]:
    """The marks in a file, or in the members of a thin archive."""
    # The toolchain's libraries can have gigabytes, and are older than any mark.
    if not (status := os.stat(path)).st_size or status.st_ctime < (SHARD / "stub").stat().st_ctime:
        return []
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        if content[:7] == b"!<thin>":
            listed = subprocess.run(["ar", "t", path], capture_output=True).stdout
            return [mark for each in os.fsdecode(listed).splitlines() for mark in _marks(each)]
        return [mark.decode() for mark in dict.fromkeys(_MARK.findall(content))]


def _record(call: launcher.Call, output: str, inputs: Mapping[str, list[str]]) -> str:
    """Keep a call for later, and return its mark. `inputs` has the marks in each of its inputs."""
    env = {name: value for name, value in os.environ.items() if name != NESTED}
    kept = {"compiler": [call.sccache, call.name, call.program], "words": call.words}
    kept["sources"] = [*map(launcher.source_name, call.sources)]
    place = {"folder": os.getcwd(), "env": env, "output": output, "inputs": inputs}
    (SHARD / f"{(mark := os.urandom(8).hex())}.json").write_text(json.dumps(kept | place))
    return mark


def _kept(mark: str) -> dict[str, Any]:
    return dict(json.loads((SHARD / f"{mark}.json").read_bytes()))


def _write_marked(template: str, path: str, mark: str) -> None:
    content = (SHARD / template).read_bytes()
    Path(path).unlink(missing_ok=True)
    Path(path).write_bytes(content.replace(_BLANK.encode(), f"{_BLANK[:-16]}{mark}".encode()))


def _make(marks: Iterable[str]) -> None:
    """Run the commands of these marks and of their inputs: the compiles at once, then the links."""
    from concurrent.futures import ThreadPoolExecutor

    compiles: dict[str, None] = {}
    links: dict[str, None] = {}

    def visit(mark: str) -> None:
        if mark not in compiles and mark not in links:
            inputs = _kept(mark)["inputs"]
            for each in (each for held in inputs.values() for each in held):
                visit(each)
            (links if inputs else compiles)[mark] = None

    # One at a time, which keeps to the step's memory and makes nothing twice.
    with (SHARD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for mark in marks:
            visit(mark)
        with ThreadPoolExecutor(int(os.environ.get("KILN_JOBS", "1"))) as pool:
            list(pool.map(_make_one, compiles))
        for mark in links:
            _make_one(mark)


def _make_one(mark: str) -> None:
    """Run one command, which writes its output in the placeholder's place. A copy is kept."""
    if (real := SHARD / f"{mark}.real").exists():
        return
    kept = _kept(mark)
    for name in kept["sources"]:
        _needed(name).touch()
    folder, words = Path(kept["folder"]), list(kept["words"])
    for path, marks in kept["inputs"].items():
        words = _with_real_input(words, path, folder / path, marks)
    (folder / kept["output"]).unlink(missing_ok=True)
    command = [sys.executable, "-BIS", str(launcher.SCRIPTS / "call.py"), *kept["compiler"], *words]
    subprocess.run(command, cwd=folder, env=kept["env"] | {_REAL: "1"}, check=True)
    shutil.copy(folder / kept["output"], real)


def _with_real_input(words: list[str], name: str, path: Path, marks: Sequence[str]) -> list[str]:
    """Put real code in a link's input. Returns the link's words, which may need more objects."""
    held = [mark for mark in _marks(str(path)) if mark in marks] if path.exists() else marks
    real = [str(SHARD / f"{mark}.real") for mark in held]
    if name.endswith(".a"):
        # The placeholders stay in it, as they define nothing. A thin archive's members are real by
        # now, and it only needs a new index.
        subprocess.run(["ar", "qs" if real else "s", path, *real], check=True)
    elif not real:
        return words
    elif len(real) == 1 and not (name.endswith(_OBJECTS) and _holds_code(path)):
        _overwrite(path, real[0])
    else:
        # The linker itself has joined some objects.
        at = words.index(name) if name in words else len(words)
        for each in real:
            shutil.copy(each, f"{each}.o")
        return [*words[:at], *(f"{each}.o" for each in real), *words[at:]]
    return words


def _holds_code(path: Path) -> bool:
    return path.exists() and path.stat().st_size > (SHARD / "placeholder").stat().st_size


def _overwrite(path: Path, real: str) -> None:
    """Replace a file by a rename, as it may be running."""
    path = path.resolve()
    Path(shutil.copy(real, path.with_name(f".{path.name}.{os.getpid()}"))).replace(path)


def _replace_stubs(process: str) -> None:
    """Replace the stubs that a process has loaded. They may be copies of what was linked."""
    if _REAL in os.environ:
        sys.exit("a compiler has loaded a stub, which it would take a compiler to replace")
    maps = os.fsdecode(Path(f"/proc/{process}/maps").read_bytes())
    paths = {*filter(os.path.isfile, re.findall(r"(?m) (/.*)$", maps))}
    stubs = {path: marks[0] for path in paths if (marks := _marks(path))}
    _make(stubs.values())
    for path, mark in stubs.items():
        _overwrite(Path(path), str(SHARD / f"{mark}.real"))


if __name__ == "__main__":
    _replace_stubs(sys.argv[1])
