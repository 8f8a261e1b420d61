"""What kiln shows a build decides its bytes, and so must not change under one key."""

import json
import zipfile

import golden
import pytest
from calls import call
from demo import one_step_project
from support import kiln_json, write

from kiln import read_receipt
from kiln.files import EPOCH
from kiln.plan import cache_versions
from kiln.receipt import KilnRevision, current_revision

# A compiler's output is the mirror's of the day, so this notes what a compiler would be given.
BUILD = """
import json, os, re, subprocess, zipfile
from pathlib import Path

# The machine's settings, and what only decides how fast a build runs.
IGNORED = re.compile(
    r"(SCCACHE|PIP|UV|OTEL|DAGGER|_DAGGER|BUILDKIT|KILN_DEBIAN)_.*|.*(_JOBS|_LEVEL|_PROXY|_proxy)"
    r"|SSL_CERT_FILE|.*_CA_BUNDLE|.*_CAINFO|TRACE.*|BAGGAGE|HOSTNAME"
    r"|KILN_CONDA_CHANNEL|KILN_CARGO_REGISTRY"
)
subprocess.run([os.environ["CC"], "-O2", "-c", "a.c", "-o", "a.o"], check=True)
subprocess.run([os.environ["CC"], "-shared", "a.o", "-o", "a.so"], check=True)
sources = [Path(top, name) for top, _, names in os.walk("solo") for name in names]
seen = {
    "env": {k: v for k, v in sorted(os.environ.items()) if not IGNORED.fullmatch(k)},
    "folder": os.getcwd(),
    "umask": os.umask(0),
    "user": os.getuid(),
    "sources": [[str(p), p.lstat().st_mode, p.lstat().st_mtime] for p in sources],
    "compiler": [Path(name).read_text() for name in ("a.o", "a.so")],
}
with zipfile.ZipFile(Path(os.environ["KILN_OUT"], "solo-1.0-py3-none-any.whl"), "w") as wheel:
    wheel.writestr("solo/seen.json", json.dumps(seen, indent=1))
    wheel.writestr("solo-1.0.dist-info/RECORD", "")
    wheel.writestr("solo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any\\n")
    wheel.writestr("solo-1.0.dist-info/METADATA", "Name: solo\\nVersion: 1.0\\n")
"""
COMPILER = """
#!/bin/sh
for last; do :; done
case "$last" in a.o | a.so) echo "$@" > "$last" ;; *) exit 1 ;; esac
"""


def test_golden_view_of_a_build(build, builder, tmp_path):
    files = {"solo/make.py": BUILD, "solo/cc": COMPILER, "solo/a.c": ""}
    write(tmp_path, files | {f"solo/solo/{name}.txt": name for name in "zmab"})
    (tmp_path / "solo/cc").chmod(0o700)
    one_step_project(tmp_path, build="python make.py", env={"CC": "/build/src/cc"})
    with zipfile.ZipFile(build(tmp_path, builder, "--target=solo").wheel("solo")) as wheel:
        seen = wheel.read("solo/seen.json")
    assert json.loads(seen)["env"]["SOURCE_DATE_EPOCH"] == str(EPOCH)
    # The step's own key holds the base image's digest, which differs between machines.
    key = f"BUILD {cache_versions.BUILD}, epoch {EPOCH}"
    detail = f"A variable that cannot change an output belongs in IGNORED.\n{seen.decode()}"
    golden.check("view of a build", key, golden.digest(seen), "BUILD", detail)


@pytest.mark.dagger
def test_the_module_has_the_keys_and_the_revision_of_the_command_line(tmp_path):
    project = one_step_project(tmp_path / "project")
    stop = ["target", "--step", "solo", "output", "export", "--path", tmp_path / "out"]
    call("build-cpu", "--source", project, *stop)
    receipt = read_receipt(tmp_path / "out")
    assert receipt.kiln_revision == KilnRevision(files=current_revision().files)
    planned = kiln_json("plan", "cpu", "--target=solo", cwd=project)["steps"]
    assert [step.key for step in receipt.steps] == [step["key"] for step in planned]
