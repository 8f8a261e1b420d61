"""Builds that share a builder, and builds that are killed on one."""

import json
import os
import subprocess
import uuid

from demo import BUILD_WHEEL, one_step_project
from support import KILN, processes_with, wait_until

from kiln.oci import daemon


def start(project, builder, store, *options):
    command = [*KILN, "build", "cpu", "--builder", builder, "--store", store(builder), *options]
    env = {**os.environ, "XDG_CACHE_HOME": str(project / ".cache")}
    return subprocess.Popen(command, cwd=project, env=env, stderr=subprocess.PIPE, text=True)


def logs_of(project):
    return "".join(log.read_text(errors="replace") for log in project.glob(".cache/**/*.log"))


def test_a_failure_is_its_own_while_another_checkout_builds_the_step(builder, store, tmp_path):
    mark = uuid.uuid4().hex
    pause = f"python -c 'import time; time.sleep(900)' {mark}"
    hold = "python -c 'import time; time.sleep(900)' first-$NONCE || true"
    command = f"{hold}; echo 'a.c:1:1: error: the first'; seq 400000; exit 1"
    first = one_step_project(tmp_path / "first", build=command, env={"NONCE": mark})
    second = one_step_project(tmp_path / "second", build=f"echo 'b.c:1:1: error: other'; {pause}")
    with start(first, builder, store, "--target=wheels") as failing:
        try:
            wait_until(lambda: processes_with(f"first-{mark}"), 900)
            with start(second, builder, store, "--target=wheels") as waiting:
                try:
                    wait_until(lambda: "waiting for another build" in logs_of(second), 300)
                    for pid in processes_with(f"first-{mark}"):
                        os.kill(pid, 15)
                    message = failing.communicate(timeout=300)[1]
                    assert waiting.poll() is None
                finally:
                    waiting.kill()
        finally:
            failing.kill()
    assert failing.returncode == 1
    assert "error: the first" in message
    assert "other" not in message
    # The second was killed, and its container goes with it.
    wait_until(lambda: not processes_with(mark) and not any(second.glob(".cache/kiln/work/*")))


def test_a_build_that_is_killed_in_its_check_leaves_nothing_in_docker(
    docker_client, store, tmp_path
):
    mark = uuid.uuid4().hex
    project = one_step_project(tmp_path, build=BUILD_WHEEL)
    stack = json.loads((project / "kiln.yaml").read_text())
    stack["runtime"] = {"check": ["python", "-c", "import time; time.sleep(900)", mark]}
    (project / "kiln.yaml").write_text(json.dumps(stack))

    def leftovers():
        images = docker_client.api.images(f"{daemon.TEMPORARY_REPOSITORY}:{run}-*")
        wanted = {"label": f"{daemon.OWNER_LABEL}={run}"}
        return images, docker_client.api.containers(all=True, filters=wanted)

    with start(project, "bake", store) as build:
        try:
            wait_until(lambda: build.poll() is not None or processes_with(mark), 900)
            assert build.poll() is None, build.stderr.read()
            (run,) = (folder.name for folder in project.glob(".cache/kiln/work/*"))
            assert all(leftovers())
        finally:
            build.kill()
    wait_until(lambda: not any(project.glob(".cache/kiln/work/*")))
    assert (leftovers(), processes_with(mark)) == (([], []), [])
