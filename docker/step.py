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
import surroundings
from console import Console, StepError

NEEDS, OUT = Path("/in/needs"), Path("/out")
# Paths end up in binaries and in sccache's keys, so they are the same on every builder.
BUILD, CACHE = Path("/build"), Path("/cache")
AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def read_secret(name: str) -> dict[str, Any]:
    file = Path("/run/secrets", name)
    return dict(json.loads(file.read_text() or "{}")) if file.is_file() else {}


def files_in(folder: Path) -> dict[str, Path]:
    return {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}


def build(spec: dict[str, Any], grant: dict[str, Any], console: Console) -> dict[str, Any]:
    made = BUILD / "out"
    made.mkdir(parents=True)
    os.environ.update(KILN_OUT=str(made), SOURCE_DATE_EPOCH=str(spec["epoch"]), PYTHONHASHSEED="0")
    # scikit-build-core would otherwise build in a random folder.
    os.environ.update({"SKBUILD_BUILD_DIR": str(BUILD / "skbuild"), **spec["env"]})
    source = sources.lay_out(console, spec, BUILD)
    prefixes.install(NEEDS, spec["prefixes"])
    needs = sorted(NEEDS.glob("*/wheels/*.whl"))
    project.install_needs(console, needs)
    before = set(BUILD.rglob("*.o"))

    def attempt() -> None:
        if spec["command"]:
            console.run(["sh", "-ec", spec["command"]], cwd=str(source))
        elif spec["output"] == "wheels":
            project.build_wheel(console, source, needs, made, online=spec["network"])
        else:
            project.build_cmake(console, source, made)

    count = jobs.first_count(grant.get("jobs"), spec["memory_per_job"])
    with compilers.cached(console, CACHE / "sccache", grant.get("sccache", {})) as counts:
        count = jobs.run_with_retries(console, count, attempt)
    # CMake compiles its probes, in folders of these names, without a launcher.
    objects = [p for p in sorted(set(BUILD.rglob("*.o")) - before) if "CompilerId" not in str(p)]
    compilers.warn_of_bypass(console, counts, filter(Path.is_file, objects))
    report = {"jobs": count, "sccache": counts, "warnings": console.warnings}
    report |= surroundings.describe()

    if spec["prefix"]:
        prefixes.pack(made, spec["prefix"], spec["epoch"], OUT)
        return report
    if spec["output"] == "files":
        if not files_in(made):
            raise StepError("the build wrote nothing to $KILN_OUT")
        # A wheel cannot hold links, so they become copies.
        shutil.copytree(made, OUT / "files", ignore_dangling_symlinks=True)
        return report
    wheels = list(made.glob("*.whl"))
    if len(wheels) != 1:
        raise StepError(f"the build must leave one wheel in $KILN_OUT, but it left {len(wheels)}")
    kernels = files_in(NEEDS / "kernels" / "files")
    console.say(f"packed {packing.repack(wheels[0], kernels, OUT / 'wheels').name}")
    return report | {"kernel_files": list(kernels)}


def main() -> int:
    spec = json.loads(Path(__file__).with_name("step.json").read_text())
    given, grant = read_secret("kiln-secrets"), read_secret("kiln-grant")
    secrets = {name: given[name] for name in spec["secrets"] if name in given}
    keys = [value for name, value in grant.get("sccache", {}).items() if name in AWS_KEYS]
    passwords = re.findall(r"://[^/:@\s]*:([^/@\s]+)@", " ".join(os.environ.values()))
    console = Console(CACHE / "build.log", [*secrets.values(), *keys, *passwords])
    os.environ.update(secrets)
    try:
        if missing := sorted(set(spec["secrets"]) - secrets.keys()):
            raise StepError(f"the secret {missing[0]} was not given")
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
