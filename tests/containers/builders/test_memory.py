"""The memory budget on both builders, and the retry after a real kill."""

import json
import uuid
import zipfile

import pytest
from demo import BUILD_WHEEL, one_step_project
from support import kiln, python_project, write

from kiln.builders import jobs
from kiln.builders.protocol import clean_log
from kiln.plan.planner import Request, make_plan
from kiln.plan.steps import MAIN_SOURCE
from kiln.report import failure
from kiln.settings import Settings
from kiln.stack.load import load
from kiln.stack.lock import Lock

# gcc keeps this whole table in memory: about 370 MB.
HUNGRY = """
#define A 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
#define B A, A, A, A, A, A, A, A, A, A
#define C B, B, B, B, B, B, B, B, B, B
#define D C, C, C, C, C, C, C, C, C, C
#define E D, D, D, D, D, D, D, D, D, D
#define F E, E, E, E, E, E, E, E, E, E
int table[] = {F, F, F};
"""


def test_steps_that_do_not_fit_together_take_turns(build, builder, tmp_path):
    def component(name):
        note = f"echo $(date +%s.%N) $MAX_JOBS >> {name}/notes.txt"
        command = f"{note}; sleep 3; {note}; {BUILD_WHEEL} # {uuid.uuid4()}"
        return {"source": {"path": name}, "build": command, "memory_per_job": "3GiB"}

    names = ("left", "right")
    stack = {"name": "pair", "variants": {"cpu": {"toolchain": "debian-cpu"}}}
    stack["components"] = {name: component(name) for name in names}
    files = {"kiln.yaml": json.dumps(stack), **python_project("left"), **python_project("right")}
    built = build(
        write(tmp_path, files), builder, "--target", "wheels", "--memory", "8GiB", "--jobs", "4"
    )
    first, second = sorted(
        [*map(float, zipfile.ZipFile(built.wheel(name)).read(f"{name}/notes.txt").split())]
        for name in names
    )
    assert first[2] < second[0]
    assert first[1] == second[1] == 2


def test_a_step_larger_than_the_builder_is_refused_before_it_starts(builder, store, tmp_path):
    one_step_project(tmp_path, memory_per_job="900TB")
    options = ["--builder", builder, "--store", store(builder), "--target", "wheels"]
    message = kiln("build", "cpu", *options, cwd=tmp_path, code=2).stderr
    assert 'one job of "solo" takes 900000.0 GB, but the builder has' in message
    assert "[solo] running" not in message


@pytest.fixture(scope="module")
def toolchain(build, tmp_path_factory):
    return build(
        one_step_project(tmp_path_factory.mktemp("solo")), "bake", "--target", "toolchain"
    ).image


def run_limited(docker_client, toolchain, folder, memory, count):
    """No builder limits one container, so the step's own script is run under Docker's limit."""
    # Whether two compilers peak together is chance, so a file in memory stands for the other jobs.
    others = "head -c $(( (MAX_JOBS - 1) * 160 ))M /dev/zero > /cache/others"
    command = f"{others}; make small.o hungry.o; {BUILD_WHEEL}"
    one_step_project(folder, build=command)
    write(folder, {"solo/hungry.c": HUNGRY, "solo/small.c": "int small;"})
    step = make_plan(load(None, folder), Lock(), Request("cpu"), {}).steps["solo"]
    mounts = [
        f"{jobs.write_step(step, folder / 'job')}:/kiln:ro",
        f"{folder / 'solo'}:/in/source/{MAIN_SOURCE}:ro",
    ]
    container = docker_client.containers.run(
        toolchain,
        jobs.STEP_COMMAND,
        detach=True,
        network_mode="none",
        mem_limit=memory,
        memswap_limit=memory,
        environment={"KILN_JOBS": str(count)},
        volumes=mounts,
        tmpfs={"/cache": ""},
    )
    try:
        return container.wait()["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)


def test_a_compiler_killed_for_memory_is_retried_with_fewer_jobs(
    docker_client, toolchain, tmp_path
):
    code, log = run_limited(docker_client, toolchain, tmp_path, "600m", count=3)
    assert code == 0, log
    assert "Killed signal terminated program cc1" in log, log
    assert "warning: a compiler was killed for memory with 3 jobs; retried with 1" in log, log
    assert log.count("-o small.o") == 1


def test_a_kill_with_one_job_is_named_as_such(docker_client, toolchain, tmp_path):
    code, log = run_limited(docker_client, toolchain, tmp_path, "200m", count=1)
    (tmp_path / "log").write_text(log)
    clean_log(tmp_path / "log", Settings(), jobs.failure_tag(tmp_path / "job"))
    assert code == 1
    assert "killed for memory, even with one job" in failure.explain("step", tmp_path / "log").cause


def test_capacity_is_the_cgroups(docker_client, toolchain, tmp_path):
    output = docker_client.containers.run(
        toolchain,
        jobs.PROBE_COMMAND,
        network_mode="none",
        mem_limit="300m",
        nano_cpus=10**9,
        volumes=[f"{jobs.write_probe(tmp_path)}:/kiln:ro"],
        remove=True,
    )
    measured = json.loads(output)
    assert measured.pop("disk") > 0
    assert measured == {"cpus": 1, "memory": 300 << 20}
