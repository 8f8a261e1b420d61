"""What makes a build of hours bearable, on both builders."""

import json
import os
import pty
import re
import subprocess
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from calls import call
from demo import BUILD_WHEEL, one_step_project
from support import KILN, kiln, python_project, write

WHEELS = ("--target", "wheels")
RULE = "rule slow\n  command = sleep 1 && echo 'int x$out;' > $out.c && cc -c $out.c -o $out\n"
NINJA = RULE + "".join(f"build n{index}: slow\n" for index in range(16))


def on_a_terminal(project, *arguments):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*KILN, *arguments], cwd=project, env=env, stderr=theirs) as child:
        os.close(theirs)
        shown = b""
        # A terminal whose other side has closed gives an error, and no end of file.
        with suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    assert child.returncode == 0, shown[-3000:]
    return re.sub(r"\x1b\[[0-9;]*m", "", shown.decode(errors="replace"))


def test_a_terminal_shows_how_far_a_step_is_after_a_flood_of_output(builder, store, tmp_path):
    command = f"seq 500000; ninja -j1; {BUILD_WHEEL} # {uuid.uuid4()}"
    write(one_step_project(tmp_path, build=command), {"solo/build.ninja": NINJA})
    options = ["--builder", builder, "--store", store(builder), *WHEELS]
    shown = on_a_terminal(tmp_path, "build", "cpu", *options)
    assert len(set(re.findall(r"running .* (\d+)/16, sccache hits \d+/\d+", shown))) > 1
    assert "under a minute left" in shown


def test_a_timeout_ends_one_step_and_keep_going_finishes_the_others(builder, refused, tmp_path):
    components = {
        "slow": {"build": f"echo started; sleep 600 # {uuid.uuid4()}", "timeout": "3s"},
        "after": {"needs": ["slow"]},
        "broken": {"build": "echo 'int f(void) { return absent; }' > f.c; cc -c f.c"},
        # A process that a build leaves behind must not hold it up.
        "fine": {"build": f"sleep 600 & {BUILD_WHEEL}", "timeout": "5m"},
    }
    for name, component in components.items():
        component["source"] = {"path": name}
        write(tmp_path, python_project(name))
    stack = {"name": "four", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    write(tmp_path, {"kiln.yaml": json.dumps(stack | {"components": components})})
    message = refused(tmp_path, builder, "--keep-going", *WHEELS)
    assert re.search("2 of the steps failed: (broken, slow|slow, broken)", message)
    assert re.search(r"f\.c:1:\d+: error: .absent. undeclared", message)
    assert '"slow" did not end within its timeout of 3.0s' in message
    assert "[after] blocked" in message
    assert re.search(r"\[fine\] (done|stored)", message)
    log = Path(re.search(r"The full log is (\S+/slow\.log)", message)[1]).read_text()
    assert log.endswith("kiln: timed out after 3 s\n")


def test_a_refused_wheel_passes_a_mended_pattern_without_an_engine(
    builder, refused, store, tmp_path
):
    command = f"echo 'int x;' | cc -xc -shared -o solo/libtorch_own.so -; {BUILD_WHEEL}"
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    message = refused(one_step_project(tmp_path, build=command), builder, *WHEELS, env=env)
    (wheel,) = Path(re.search(r"What was refused is in (\S+)", message)[1]).glob("wheels/*")
    assert "solo/libtorch_own.so" in zipfile.ZipFile(wheel).namelist()

    one_step_project(tmp_path, build=command, external_libraries="!libtorch_own*")
    nowhere = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    options = ["--builder", "bake", "--store", store(builder), *WHEELS]
    assert "[solo] done" in kiln("build", "cpu", *options, cwd=tmp_path, env=nowhere).stderr


def test_a_zip_archive_keeps_its_modes_and_links(builder, build, tmp_path):
    files = write(tmp_path / "files", python_project("solo", folder="top"))
    with zipfile.ZipFile(tmp_path / "download", "w") as archive:
        for path in sorted(files.rglob("*")):
            archive.write(path, path.relative_to(files))
        script = "#!/bin/sh\necho ran > solo/ran.txt\n"
        for name, mode, content in (("run.sh", 0o100755, script), ("go", 0o120777, "run.sh")):
            member = zipfile.ZipInfo(f"top/{name}")
            member.external_attr = mode << 16
            archive.writestr(member, content)
    one_step_project(tmp_path, source={"url": "download"}, build=f"./go; {BUILD_WHEEL}")
    built = build(tmp_path, builder, *WHEELS)
    assert zipfile.ZipFile(built.wheel("solo")).read("solo/ran.txt") == b"ran\n"
    assert built.step("solo")["source"] == "url download"


@pytest.mark.dagger
def test_the_module_hands_over_what_a_gate_refuses(tmp_path):

    command = f"echo 'int x;' | cc -xc -shared -o solo/libtorch_own.so -; {BUILD_WHEEL}"
    one_step_project(tmp_path, build=command)
    start = ["build-cpu", "--source", ".", "target", "--step", "wheels"]
    assert "target --step wheels refused export --path refused" in call(
        *start, "keep-going", "wheels", ok=False, cwd=tmp_path
    )
    assert call(*start, "refused", "glob", "--pattern", "**/*.whl", cwd=tmp_path).startswith(
        "solo/"
    )
