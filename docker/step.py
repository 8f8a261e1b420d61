"""One build step, inside its container.

It reads step.json beside it, /in/source and /in/needs/STEP. It leaves /out, holding report.json and
one of wheels/, prefix/ and files/. A build that has read a verbatim file leaves only the report.
A step that fails leaves no files, so it prints its result: see `print_failure`.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import cache
import compilers
import determinism
import environment
import jobs
import links
import masking
import needs
import offline
import packing
import prefixes
import preflight
import progress
import project
import reads
import relay
import sources
import tracked_files
from console import Console, StepError, show

NEEDS, OUT = Path("/in/needs"), Path("/out")
# Paths end up in binaries and in sccache's keys, so they are the same on every builder.
BUILD, CACHE = Path("/build"), cache.FOLDER
MADE = BUILD / "out"
SPEC = Path(__file__).with_name("step.json")
AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Overtime(BaseException):
    """Not an Exception, so that no retry and no build front end catches it."""


def read_secret(name: str) -> dict[str, Any]:
    file = Path("/run/secrets", name)
    return dict(json.loads(file.read_text() or "{}")) if file.is_file() else {}


def files_in(folder: Path) -> dict[str, Path]:
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def begin() -> tuple[dict[str, Any], dict[str, Any], Console]:
    """What to do, what the step is granted, and a console that masks its secrets."""
    spec = json.loads(SPEC.read_text())
    given, grant = read_secret("kiln-secrets"), read_secret("kiln-grant")
    secrets = {name: given[name] for name in spec["secrets"] if name in given}
    keys = [value for name, value in grant.get("sccache", {}).items() if name in AWS_KEYS]
    passwords = masking.secrets_of(os.environ | grant.get("sccache", {}))
    # BuildKit sets this for its ssh mount, which holds no key for a build to use.
    if os.environ.get("SSH_AUTH_SOCK") == relay.SIGNER:
        del os.environ["SSH_AUTH_SOCK"]
    os.environ.update(secrets)
    hidden = [*secrets.values(), *keys, *passwords]
    log = cache.new_log(grant.get("key", ""))
    return spec, grant, Console(log, hidden, clip=not grant.get("whole_output"))


def wheels_needed() -> list[Path]:
    return sorted(NEEDS.glob("*/wheels/*.whl"))


def set_up(
    spec: dict[str, Any],
    console: Console,
    lay_out: Callable[[Console, dict[str, Any], Path], Path] = sources.lay_out,
) -> Path:
    """Returns the folder to build in."""
    if missing := sorted(set(spec["secrets"]) - read_secret("kiln-secrets").keys()):
        raise StepError(f"the secret {missing[0]} was not given")
    MADE.mkdir(parents=True)
    os.environ["KILN_OUT"] = str(MADE)
    determinism.set_up(spec["epoch"], spec["env"], strip=spec["strip"])
    source = lay_out(console, spec, BUILD)
    prefixes.install(NEEDS, spec["prefixes"])
    needs.remove_replaced(map(Path, spec["installed"]))
    before = determinism.packages()
    project.install_needs(console, wheels_needed())
    tracked_files.offer(BUILD / "src", source, is_archive=bool(spec["source"]["archive"]))
    determinism.date(determinism.packages() - before, spec["epoch"])
    return source


def attempt(spec: dict[str, Any], console: Console, source: Path) -> None:
    if spec["command"]:
        console.run(["sh", "-ec", spec["command"]], cwd=str(source))
    elif spec["output"] == "wheels":
        ours = [*wheels_needed(), *map(Path, spec["installed"])]
        project.build_wheel(console, source, ours, MADE, online=spec["network"])
    else:
        project.build_cmake(console, source, MADE)


def build(spec: dict[str, Any], grant: dict[str, Any], console: Console) -> dict[str, Any]:
    count = jobs.first_count(grant, spec["memory_per_job"])
    source = set_up(spec, console)
    before = set(BUILD.rglob("*.o"))
    placeholders = reads.watch(str(BUILD / "src")) if spec["has_verbatim"] else {}
    off = grant.get("without_sccache", False)
    was_empty = not (off or grant.get("sccache") or (CACHE / "sccache").exists())
    with (
        nullcontext() if off or grant.get("sccache") else cache.locked(console, spec["name"]),
        compilers.cached(console, CACHE / "sccache", grant.get("sccache", {}), off=off) as counts,
        progress.reported(console, spec["name"], compilers.counts),
    ):
        preflight.run(console, source, spec)
        try:
            count = jobs.run_with_retries(console, count, lambda: attempt(spec, console, source))
        except StepError:
            if not reads.found(placeholders):
                raise
    if read := reads.found(placeholders):
        return {"verbatim_read": read}
    # CMake compiles its probes, in folders of these names, without a launcher.
    objects = [p for p in sorted(set(BUILD.rglob("*.o")) - before) if "CompilerId" not in str(p)]
    if not off:
        compilers.warn_of_bypass(console, filter(Path.is_file, objects))
    report = {"jobs": count, "sccache": counts, "warnings": console.warnings}
    report |= environment.describe() | {"cache_was_empty": was_empty}
    report |= compilers.facts()

    if spec["prefix"]:
        prefixes.pack(MADE, spec["prefix"], spec["epoch"], OUT)
        return report
    if spec["output"] == "files":
        if not files_in(MADE):
            raise StepError("the build wrote nothing to $KILN_OUT")
        links.copy_without(console, MADE, OUT / "files")
        return report
    wheels = list(MADE.glob("*.whl"))
    if len(wheels) != 1:
        raise StepError(f"the build must leave one wheel in $KILN_OUT, but it left {len(wheels)}")
    packed = packing.repack(wheels[0], OUT / "wheels", recompress=spec["has_verbatim"])
    console.say(f"packed {packed.name}")
    # The image's check loads the engine, which is built last. A placeholder cannot be imported.
    if spec["name"] != "engine" and not placeholders:
        report |= {"load_failures": found} if (found := try_loading(spec, console, packed)) else {}
    return report


def try_loading(spec: dict[str, Any], console: Console, wheel: Path) -> list[list[str]]:
    with ZipFile(wheel) as archive:
        if not any(re.search(r"\.so(\.|$)", name) for name in archive.namelist()):
            return []
    console.say("importing it")
    # A RUNPATH into the build's folder must lead nowhere, as on a user's machine.
    shutil.rmtree(BUILD)
    BUILD.mkdir()
    command: list[str | Path] = [sys.executable, "-B", Path(__file__).with_name("trial.py")]
    command += [os.environ["KILN_BACKEND"], wheel, *wheels_needed(), *spec["installed"]]
    said = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, errors="replace")
    if said.returncode:
        console.warn(f"its wheel could not be tried: {said.stderr.strip()[-300:]}")
    return list(map(json.loads, re.findall(r"(?m)^kiln-unloadable (.*)", said.stdout)))


def print_failure(console: Console, error: StepError) -> None:
    """Print the error once for people, and once for kiln as a line of JSON.

    The step has to exit with an error, or the builder would cache it, and so it can return no file.
    The line's tag is a hash of step.json, which no output of the build holds.
    """
    console.say(message := f"kiln: {error}")
    if is_offline := error.kind != "timeout" and not offline.is_online():
        console.say("note: this step has no network")
    result = {"kind": error.kind, "message": console.masked(message), **error.fields}
    result |= {"offline": is_offline, "log": console.path.name}
    tag = hashlib.sha256(SPEC.read_bytes()).hexdigest()[:16]
    show(f"kiln-failure {tag} {json.dumps(result)}\n".encode())


def _overtime(*_: object) -> None:
    raise Overtime


def main() -> int:
    spec, grant, console = begin()
    signal.signal(signal.SIGALRM, _overtime)
    try:
        signal.alarm(spec["timeout"] or 0)
        with offline.enforced(spec, grant, console):
            report = build(spec, grant, console)
        signal.alarm(0)
    except Overtime:
        seconds = spec["timeout"]
        late = StepError(f"timed out after {seconds} s", "timeout", seconds=seconds)
        print_failure(console, late)
        return 1
    except (StepError, OSError) as error:
        print_failure(console, error if isinstance(error, StepError) else StepError(str(error)))
        return 1
    OUT.mkdir(exist_ok=True)
    (OUT / "report.json").write_text(json.dumps(report, sort_keys=True))
    shutil.move(console.path, OUT / "build.log")
    # The builder caches all that the container holds at its end.
    shutil.rmtree(BUILD)
    return 0


if __name__ == "__main__":
    sys.exit(main())
