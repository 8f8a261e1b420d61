"""BuildKit reads a build's files and secrets through a session, which can end too early."""

import dataclasses
import json
import re
import shlex
import uuid

import anyio
import pytest
from demo import one_step_project
from support import buildx_bake, kiln, python_project, write

from kiln.builders.protocol import ContainerError, Task
from kiln.host.builders import bake_builder
from kiln.host.mirrors import host_settings
from kiln.host.state import HostState
from kiln.lock import read_locks
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load

# As Docker 26 printed them.
LOST = [
    "ERROR: target amdsmi: failed to solve: no active sessions",
    "ERROR: target engine: failed to solve: Unavailable: rpc error: code = Unavailable desc = "
    'connection error: desc = "transport: Error while dialing: only one connection allowed"',
]
OWN = 'ERROR: failed to solve: process "echo no active sessions" did not complete successfully'


def test_an_images_layers_are_one_solve_with_plain_bakes_cache(build, tmp_path):
    mark = uuid.uuid4().hex
    stack = {
        "variants": {"cpu": {"toolchain": {"extends": "debian-cpu", "setup": f"echo {mark}"}}},
        "components": {"3a_b.c": {"source": {"path": "solo"}}},
    }
    write(tmp_path, {"kiln.yaml": json.dumps({"name": "one", **stack}), **python_project("solo")})
    (tmp_path / "graph.json").write_text(kiln("bake", "cpu", cwd=tmp_path).stdout)
    buildx_bake(tmp_path, "--set=*.output=type=cacheonly", "cpu-toolchain")
    cache = tmp_path / ".cache"
    build(tmp_path, "bake", "--target=wheels", env={"XDG_CACHE_HOME": str(cache)})
    (log,) = (path.read_text() for path in cache.glob("kiln/logs/*/toolchain.log"))
    assert len(set(re.findall(r".*load build definition.*", log))) == 1
    assert "CACHED" in log
    assert mark not in log


@pytest.mark.parametrize(
    ("error", "failures", "calls", "works"),
    [(LOST[0], 1, 2, True), (LOST[1], 2, 3, True), (LOST[0], 9, 3, False), (OWN, 1, 1, False)],
    ids=["secrets", "files", "every time", "a container's own words"],
)
def test_a_call_that_lost_its_session_is_made_again(
    docker_client, tmp_path, error, failures, calls, works
):
    kiln("lock", cwd=one_step_project(tmp_path / "project"))
    stack, overrides = load(None, tmp_path / "project"), HostState.load().image_overrides()
    image = make_plan(stack, read_locks(stack), Request("cpu"), overrides).steps["toolchain"].image
    real, counted = bake_builder(host_settings()), tmp_path / "calls"
    script = f"""
        echo >>{counted}
        [ $(wc -l <{counted}) -gt {failures} ] && exec "$@"
        echo {shlex.quote(error)}; exit 1
    """
    builder = dataclasses.replace(real, buildx=["sh", "-c", script, "-", *real.buildx])
    task = Task(tmp_path / "task", tmp_path / "log")
    if works:
        assert anyio.run(builder.prepare, image, task).cpus >= 1
    else:
        with pytest.raises(ContainerError):
            anyio.run(builder.prepare, image, task)
    assert counted.read_text().count("\n") == calls
