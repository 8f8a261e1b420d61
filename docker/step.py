"""One build step, inside its container.

It reads step.json beside it, /in/source and /in/needs/STEP. It leaves /out, holding report.json and
one of wheels/, prefix/ and files/, beside libraries/ for what the output links to. A build that has
read a verbatim file leaves only the report.
A step that fails leaves no files, so it prints its result: see `_print_failure`.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import capacity
import compilers
import environment
import launcher
import linked
import masking
import offline
import packing
import project
import reads
import sccache_server
import sdist
import shards
import sources
import tracked_files
from console import CACHE, Console, StepError, new_log, reporting_progress, show

NEEDS, OUT = Path("/in/needs"), Path("/out")
# Paths end up in binaries and in sccache's keys, so they are the same on every builder.
BUILD = Path("/build")
MADE = BUILD / "out"
_SPEC = Path(__file__).with_name("step.json")
_SECRETS = Path("/run/secrets")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# The defaults of kiln's own memory budget, for a step that picks its own job count.
_RESERVE, _MEMORY_PER_JOB = 0.15, 512 << 20
_JOB_VARIABLES = ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL", "CARGO_BUILD_JOBS")


class _Timeout(BaseException):
    """The step's timeout. It is no Exception, so that no retry or build front end catches it."""


def main() -> int:
    started = time.monotonic()
    spec, grant, console = begin()
    signal.signal(signal.SIGALRM, _raise_timeout)
    try:
        signal.alarm(spec["timeout"] or 0)
        with offline.enforced(spec, grant, console):
            report = _build(spec, grant, console)
        signal.alarm(0)
    except _Timeout:
        seconds = spec["timeout"]
        late = StepError(f"timed out after {seconds} s", "timeout", seconds=seconds)
        _print_failure(console, late)
        return 1
    except (StepError, OSError) as error:
        _print_failure(console, error if isinstance(error, StepError) else StepError(str(error)))
        return 1
    OUT.mkdir(exist_ok=True)
    report["seconds"] = round(time.monotonic() - started, 2)
    (OUT / "report.json").write_text(json.dumps(report, sort_keys=True))
    shutil.move(console.path, OUT / "build.log")
    # The builder caches all that the container holds at its end.
    shutil.rmtree(BUILD)
    return 0


def begin() -> tuple[dict[str, Any], dict[str, Any], Console]:
    """Read step.json and the grant, export the secrets, and open a console that masks them."""
    spec = json.loads(_SPEC.read_text())
    secrets, grant = _secrets(spec), _read_secret("kiln-grant")
    keys = [value for name, value in grant.get("sccache", {}).items() if name in _AWS_KEYS]
    passwords = masking.secrets_of(os.environ | grant.get("sccache", {}))
    # BuildKit sets this for its ssh mount, which holds no key for a build to use.
    if os.environ.get("SSH_AUTH_SOCK") == sccache_server.SIGNER:
        del os.environ["SSH_AUTH_SOCK"]
    os.environ.update(secrets)
    hidden = [*secrets.values(), *keys, *passwords]
    log = new_log(grant.get("key", ""))
    return spec, grant, Console(log, hidden, clip=not grant.get("whole_output"))


def set_up(
    spec: dict[str, Any],
    console: Console,
    lay_out: Callable[[Console, dict[str, Any], Path], Path] = sources.lay_out,
) -> Path:
    """Lay out the sources and install the dependencies. Returns the folder to build in."""
    if missing := sorted(set(spec["secrets"]) - _secrets(spec).keys()):
        raise StepError(f"the secret {missing[0]} was not given: export a variable of that name")
    MADE.mkdir(parents=True)
    os.environ["KILN_OUT"] = str(MADE)
    environment.make_deterministic(spec["epoch"], spec["env"], strip=spec["strip"])
    source = lay_out(console, spec, BUILD)
    packing.install_prefixes(NEEDS, spec["prefixes"])
    environment.remove_replaced(map(Path, spec["installed"]))
    before = environment.site_packages()
    project.install_needs(console, _needed_wheels())
    tracked_files.offer(BUILD / "src", source, is_archive=bool(spec["source"]["archive"]))
    environment.set_times(environment.site_packages() - before, spec["epoch"])
    return source


def attempt(spec: dict[str, Any], console: Console, source: Path) -> None:
    ours = [*_needed_wheels(), *map(Path, spec["installed"])]
    back_end = partial(project.build, console, source, ours, online=spec["network"])
    if spec["command"]:
        console.run(["sh", "-ec", spec["command"]], cwd=str(source))
    elif spec["output"] == "wheels":
        back_end("wheel", MADE)
    elif spec["name"] == "sdist":
        sdist.build(console, BUILD / "src", source, MADE, back_end)
    else:
        project.build_cmake(console, source, MADE)


def job_count(grant: Mapping[str, Any], memory_per_job: int | None) -> int:
    """The granted job count. A step that runs alone gets none, and measures the builder itself."""
    if grant.get("jobs"):
        return int(grant["jobs"])
    have = capacity.measure()
    jobs = int(os.environ.get("KILN_JOBS") or have["cpus"])
    # Plain Bake grants nothing, and there only a declared size lowers the count.
    if size := memory_per_job or (_MEMORY_PER_JOB if grant else 0):
        jobs = min(jobs, int(have["memory"] * (1 - _RESERVE)) // size)
    return max(1, jobs)


def export_job_count(jobs: int) -> None:
    os.environ.update(dict.fromkeys(("KILN_JOBS", *_JOB_VARIABLES), str(jobs)))


def _build(spec: dict[str, Any], grant: dict[str, Any], console: Console) -> dict[str, Any]:
    count = job_count(grant, spec["memory_per_job"])
    source = set_up(spec, console)
    before = set(BUILD.rglob("*.o"))
    placeholders = reads.watch(str(BUILD / "src"), str(source)) if spec["has_verbatim"] else {}
    if read := reads.found(placeholders):
        return {"verbatim_read": read}
    off, remote = grant.get("without_sccache", False), grant.get("sccache", {})
    was_empty = not (off or remote or (CACHE / "sccache").exists())
    with (
        nullcontext() if off or remote else sccache_server.locked(console, spec["name"]),
        sccache_server.running(console, CACHE / "sccache", remote, off=off) as counts,
        reporting_progress(console, spec["name"], sccache_server.counts),
    ):
        compilers.preflight(console, source, spec)
        run = _attempt_shard if spec["shard"] else attempt
        if shard := spec["shard"]:
            shards.begin(shard["index"], shard["count"], shard["seconds"], compilers.PYTHON)
        try:
            count = _run_with_retries(console, count, lambda: run(spec, console, source))
        except StepError:
            if not reads.found(placeholders):
                raise
    if read := reads.found(placeholders):
        return {"verbatim_read": read}
    # CMake compiles its probes, in folders of these names, without a launcher.
    objects = [p for p in sorted(set(BUILD.rglob("*.o")) - before) if "CompilerId" not in str(p)]
    if not off:
        sccache_server.warn_of_bypass(console, filter(Path.is_file, objects))
    report = {"jobs": count, "sccache": counts, "warnings": console.warnings}
    report |= environment.describe() | {"online": offline.is_online(), "cache_was_empty": was_empty}
    report |= sccache_server.facts()
    if spec["shard"]:
        if not launcher.noted("skipped") and not counts:
            console.warn("its build has no compile that kiln could share among shards")
        return report

    if spec["prefix"]:
        packing.pack_prefix(MADE, spec["prefix"], spec["epoch"], OUT)
        return report
    ours = [*(wheel.name for wheel in _needed_wheels()), *spec["installed"]]
    if spec["output"] == "files":
        if not any(path.is_file() for path in MADE.rglob("*")):
            raise StepError("the build wrote nothing to $KILN_OUT")
        packing.copy_without_links(console, MADE, OUT / "files")
        return report | {"linked": linked.collect(OUT / "files", spec, ours, OUT)}
    wheels = list(MADE.glob("*.whl"))
    if len(wheels) != 1:
        raise StepError(f"the build must leave one wheel in $KILN_OUT, but it left {len(wheels)}")
    packed = packing.repack(wheels[0], OUT / "wheels", recompress=spec["has_verbatim"])
    console.say(f"packed {packed.name}")
    report["linked"] = linked.collect(packed, spec, ours, OUT)
    # The image's check loads the engine, which is built last. A placeholder cannot be imported.
    if spec["name"] != "engine" and not placeholders:
        report |= {"load_failures": found} if (found := _try_loading(spec, console, packed)) else {}
    return report


def _attempt_shard(spec: dict[str, Any], console: Console, source: Path) -> None:
    """Run the build until it has compiled the shard's files. It need not get to its end."""
    while True:
        try:
            return attempt(spec, console, source)
        except StepError:
            if shards.has_failed() or not launcher.noted("skipped"):
                raise
            if shards.is_finished():
                return console.say("note: the build failed without the other shards' code")
            console.say("note: the build may need the other shards' files so far: compiling them")
            if not shards.replace_all():
                raise


def _run_with_retries(console: Console, jobs: int, attempt: Callable[[], None]) -> int:
    """Build, and halve the jobs after each kill for memory. Returns the count that worked."""
    # A retry keeps the objects. A count that the stack sets is a ceiling.
    ceilings = (os.environ.get(name, "") for name in _JOB_VARIABLES)
    jobs = min([jobs, *(int(each) for each in ceilings if each.isdigit() and int(each))])
    while True:
        export_job_count(jobs)
        console.saw_kill, kills = False, sccache_server.kills()
        try:
            attempt()
        except StepError as error:
            if not (console.saw_kill or sccache_server.kills() > kills):
                raise
            if jobs == 1:
                message = "a compiler was killed for memory, even with one job"
                raise StepError(message, "out_of_memory") from error
            console.warn(
                f"a compiler was killed for memory with {jobs} jobs; retried with {jobs // 2}"
            )
            jobs //= 2
        else:
            return jobs


def _secrets(spec: dict[str, Any]) -> dict[str, str]:
    """Those of the step's secrets that it was given: in one object, or on plain Bake in files."""
    files = {name: _SECRETS / f"kiln-secret-{name}" for name in spec["secrets"]}
    values = {name: os.fsdecode(f.read_bytes()) for name, f in files.items() if f.is_file()}
    # Bake gives an empty file for a variable that is not set.
    given = {name: value for name, value in values.items() if value} | _read_secret("kiln-secrets")
    return {name: given[name] for name in spec["secrets"] if name in given}


def _read_secret(name: str) -> dict[str, Any]:
    file = _SECRETS / name
    return dict(json.loads(file.read_text() or "{}")) if file.is_file() else {}


def _needed_wheels() -> list[Path]:
    return sorted(NEEDS.glob("*/wheels/*.whl"))


def _try_loading(spec: dict[str, Any], console: Console, wheel: Path) -> list[list[str]]:
    with ZipFile(wheel) as archive:
        if not any(re.search(r"\.so(\.|$)", name) for name in archive.namelist()):
            return []
    console.say("importing it")
    # A RUNPATH into the build's folder must lead nowhere, as on a user's machine.
    shutil.rmtree(BUILD)
    BUILD.mkdir()
    command: list[str | Path] = [sys.executable, "-B", Path(__file__).with_name("trial.py")]
    command += [os.environ["KILN_BACKEND"], wheel, *_needed_wheels(), *spec["installed"]]
    said = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, errors="replace")
    if said.returncode:
        console.warn(f"its wheel could not be tried: {said.stderr.strip()[-300:]}")
    return list(map(json.loads, re.findall(r"(?m)^kiln-unloadable (.*)", said.stdout)))


def _print_failure(console: Console, error: StepError) -> None:
    """Print the error once for people, and once for kiln as a line of JSON.

    The step has to exit with an error, or the builder would cache it, and so it can return no file.
    The line's tag is a hash of step.json, which no output of the build holds.
    """
    console.say(message := f"kiln: {error}")
    if is_offline := error.kind != "timeout" and not offline.is_online():
        console.say("note: this step has no network")
    result = {"kind": error.kind, "message": console.masked(message), **error.fields}
    result |= {"offline": is_offline, "log": console.path.name}
    tag = hashlib.sha256(_SPEC.read_bytes()).hexdigest()[:16]
    show(f"kiln-failure {tag} {json.dumps(result)}\n".encode())


def _raise_timeout(*_: object) -> None:
    raise _Timeout


if __name__ == "__main__":
    sys.exit(main())
