"""One build step, inside its container.

It reads step.json beside it, /in/source and /in/needs/STEP. It leaves /out, holding report.json and
one of wheels/, prefix/ and files/.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import compilers
import jobs
import packing
import prefixes
import project
import sources
import steady
import surroundings
from console import Console, StepError

NEEDS, OUT = Path("/in/needs"), Path("/out")
# Paths end up in binaries and in sccache's keys, so they are the same on every builder.
BUILD, CACHE = Path("/build"), Path("/cache")
MADE = BUILD / "out"
AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def read_secret(name: str) -> dict[str, Any]:
    file = Path("/run/secrets", name)
    return dict(json.loads(file.read_text() or "{}")) if file.is_file() else {}


def files_in(folder: Path) -> dict[str, Path]:
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def begin() -> tuple[dict[str, Any], dict[str, Any], Console]:
    """What to do, what the step is granted, and a console that masks its secrets."""
    spec = json.loads(Path(__file__).with_name("step.json").read_text())
    given, grant = read_secret("kiln-secrets"), read_secret("kiln-grant")
    secrets = {name: given[name] for name in spec["secrets"] if name in given}
    keys = [value for name, value in grant.get("sccache", {}).items() if name in AWS_KEYS]
    passwords = re.findall(r"://[^/:@\s]*:([^/@\s]+)@", " ".join(os.environ.values()))
    os.environ.update(secrets)
    return spec, grant, Console(CACHE / "build.log", [*secrets.values(), *keys, *passwords])


def wheels_needed() -> list[Path]:
    return sorted(NEEDS.glob("*/wheels/*.whl"))


def set_up(spec: dict[str, Any], console: Console) -> Path:
    """Returns the folder to build in."""
    if missing := sorted(set(spec["secrets"]) - read_secret("kiln-secrets").keys()):
        raise StepError(f"the secret {missing[0]} was not given")
    MADE.mkdir(parents=True)
    os.environ["KILN_OUT"] = str(MADE)
    steady.set_up(spec["epoch"], spec["env"], strip=spec["strip"])
    source = sources.lay_out(console, spec, BUILD)
    prefixes.install(NEEDS, spec["prefixes"])
    before = steady.packages()
    project.install_needs(console, wheels_needed())
    steady.date_new_packages(before, spec["epoch"])
    return source


def attempt(spec: dict[str, Any], console: Console, source: Path) -> None:
    if spec["command"]:
        console.run(["sh", "-ec", spec["command"]], cwd=str(source))
    elif spec["output"] == "wheels":
        project.build_wheel(console, source, wheels_needed(), MADE, online=spec["network"])
    else:
        project.build_cmake(console, source, MADE)


def build(spec: dict[str, Any], grant: dict[str, Any], console: Console) -> dict[str, Any]:
    source = set_up(spec, console)
    before = set(BUILD.rglob("*.o"))
    count = jobs.first_count(grant.get("jobs"), spec["memory_per_job"])
    with compilers.cached(
        console, CACHE / "sccache", grant.get("sccache", {}), off=grant.get("afresh", False)
    ) as counts:
        count = jobs.run_with_retries(console, count, lambda: attempt(spec, console, source))
    # CMake compiles its probes, in folders of these names, without a launcher.
    objects = [p for p in sorted(set(BUILD.rglob("*.o")) - before) if "CompilerId" not in str(p)]
    if not grant.get("afresh"):
        compilers.warn_of_bypass(console, counts, filter(Path.is_file, objects))
    report = {"jobs": count, "sccache": counts, "warnings": console.warnings}
    report |= surroundings.describe()

    if spec["prefix"]:
        prefixes.pack(MADE, spec["prefix"], spec["epoch"], OUT)
        return report
    if spec["output"] == "files":
        if not files_in(MADE):
            raise StepError("the build wrote nothing to $KILN_OUT")
        # A wheel cannot hold links, so they become copies.
        shutil.copytree(MADE, OUT / "files", ignore_dangling_symlinks=True)
        return report
    wheels = list(MADE.glob("*.whl"))
    if len(wheels) != 1:
        raise StepError(f"the build must leave one wheel in $KILN_OUT, but it left {len(wheels)}")
    kernels = files_in(NEEDS / "kernels" / "files")
    console.say(f"packed {packing.repack(wheels[0], kernels, OUT / 'wheels').name}")
    return report | {"kernel_files": list(kernels)}


def main() -> int:
    spec, grant, console = begin()
    try:
        report = build(spec, grant, console)
    except (StepError, OSError) as error:
        console.say(f"kiln: {error}")
        if not surroundings.is_online():
            console.say("note: this step has no network")
        return 1
    (OUT / "report.json").write_text(json.dumps(report, sort_keys=True))
    shutil.copy(CACHE / "build.log", OUT)
    # The builder caches all that the container holds at its end.
    shutil.rmtree(BUILD)
    return 0


if __name__ == "__main__":
    sys.exit(main())
