"""The test image, and `kiln test` in it."""

import json
import signal
import subprocess
import time
import uuid
from xml.etree import ElementTree

import pytest
from demo import HOSTILE
from support import KILN, commit, git, kiln, kiln_json, python_project, write

SECRET = "canary-<&>-value"
STACK = f"""
name: tested
variants:
  cpu: {{toolchain: debian-cpu}}
  cuda: {{toolchain: {{extends: debian-cpu, backend: cuda}}, gpu_archs: 9.0}}
default_variant: cpu
engine: {{source: {{path: motor}}}}
tests:
  python_packages: pytest
  areas:
    maths: {{command: pytest -p kiln_shard tests/test_maths.py, paths: motor/, shards: 3}}
    text:
      command: |
        printf %s "$TEXT" >"$KILN_OUT/text"
        ln -s /etc/passwd "$KILN_OUT/link"
        ln "$KILN_OUT/text" "$KILN_OUT/output.log"
        ls /sys/class/net
      env: {{TEXT: {json.dumps(HOSTILE)}}}
      paths: docs/
    flaky: {{command: exit 3 | cat, soft_fail: true, paths: flaky/}}
    gpu: {{command: "true", gpus: 1}}
  benchmarks:
    speed: {{command: python tests/bench.py, lower: "*_ms", higher: score, runs: 3, threshold: 10%}}
"""
MATHS = """
    import pytest, motor
    @pytest.mark.parametrize("number", range(8))
    def test_double(number):
        assert motor.double(number) == 2 * number
    def test_new():
        assert motor.HAS_FEATURE
    """
BENCH = """
    import json, random, motor
    print("[1] warming up")
    cost = motor.COST + random.random() / 1000
    print(json.dumps({"step_ms": cost, "idle_ms": 5, "score": motor.SCORE}))
    """
MOTOR = "double = lambda n: {}\nHAS_FEATURE, COST, SCORE = {}, {}, {}"


@pytest.fixture(scope="module")
def template(tmp_path_factory, docker_client):
    folder = tmp_path_factory.mktemp("tested")
    files = python_project("motor", MOTOR.format("2 * n", True, 10, 50))
    write(
        folder, files | {"kiln.yaml": STACK, "tests/test_maths.py": MATHS, "tests/bench.py": BENCH}
    )
    kiln("lock", cwd=folder)
    commit(folder, {})
    yield folder
    for image in docker_client.images.list("localhost/tested"):
        docker_client.images.remove(image.id, force=True)


@pytest.fixture
def project(template, tmp_path, store, monkeypatch):
    monkeypatch.setenv("KILN_STORE", str(store("bake")))
    git(tmp_path, "clone", "--quiet", str(template), "project")
    return tmp_path / "project"


@pytest.fixture(scope="module")
def image(template, build):
    return build(template, "bake", "--target=test").image


def with_area(project, **area):
    stack = STACK.replace("  areas:\n", f"  areas:\n    extra: {json.dumps(area)}\n")
    return write(project, {"kiln.yaml": stack})


def suites(project):
    return {
        each.get("name"): each
        for each in ElementTree.parse(project / ".kiln/tests/cpu/junit.xml").getroot()
    }


def test_the_image_is_built_once_and_the_changed_areas_run(project, builder, store, registry):
    write(project, {"motor/motor/more.py": "", "flaky/file": ""})
    options = [
        "--builder",
        builder,
        "--store",
        store(builder),
        f"--image-store={registry}/{uuid.uuid4().hex}",
    ]
    found = kiln_json("test", *options, cwd=project)
    assert found["status"] == "failed softly"
    assert [(run["area"], run["status"]) for run in found["runs"]] == [
        *[("maths", "passed")] * 3,
        ("flaky", "failed"),
    ]
    names = [case.get("name") for name in range(3) for case in suites(project)[f"maths--{name}"]]
    assert len(names) == len(set(names)) == 9
    assert suites(project)["flaky"].find("testcase/error").get("message") == "exit code 3"
    assert ".kiln" not in git(project, "status", "--short")

    again = kiln("test", "--area=maths", "--shard=1", *options, cwd=project)
    assert "The test image exists" in again.stderr
    assert "Building" not in again.stderr
    assert list(suites(project)) == ["maths--1"]


def test_a_command_gets_its_text_no_network_and_no_way_out(project, image):
    done = kiln("test", "--area=text", "--image", image, cwd=project)
    folder = project / ".kiln/tests/cpu/runs/text"
    assert {file.name for file in folder.iterdir()} == {"text", "output.log", "output.log.own"}
    assert (folder / "output.log.own").read_text() == HOSTILE
    assert (folder / "text").read_text() == HOSTILE
    assert not {"eth0"} & set((folder / "output.log").read_text().split())
    assert "Tests passed" in done.stdout


def test_a_failure_and_a_timeout_fail_the_run_and_stop_no_other(project, image, docker_client):
    with_area(project, command="echo stuck; sleep 600", timeout="2s")
    done = kiln("test", "--all", "--image", image, cwd=project, code=1)
    assert "error: extra timed out" in done.stderr
    assert "it needs a GPU" in done.stdout
    assert list(suites(project)) == ["extra", "maths--0", "maths--1", "maths--2", "text", "flaky"]
    assert suites(project)["extra"].find("testcase/error").text == "stuck\n"
    assert not docker_client.containers.list(all=True, filters={"ancestor": image})


def test_a_hidden_failure_counts_and_a_secret_is_masked(project, image):
    test = "import os\ndef test_it():\n    raise Exception(os.environ['TOKEN'])"
    with_area(
        project,
        command='echo "$TEST" >test_it.py; pytest test_it.py || true',
        env={"TEST": test},
        secrets="TOKEN",
    )
    options = ["test", "--area=extra", "--image", image]
    assert "--secret TOKEN" in kiln(*options, cwd=project, code=2).stderr
    done = kiln(*options, "--secret=TOKEN", cwd=project, env={"TOKEN": SECRET}, code=1)
    assert "test_it::test_it" in done.stdout
    written = [file.read_text() for file in (project / ".kiln").rglob("*") if file.is_file()]
    assert "Exception: ***" in done.stderr
    assert not any("canary" in text for text in (done.stdout, done.stderr, *written))


def test_gpus_are_asked_of_docker(project, image, docker_client):
    if "nvidia" in docker_client.info()["Runtimes"]:
        assert kiln_json("test", "cuda", "--area=gpu", "--gpus=all", "--image", image, cwd=project)[
            "runs"
        ]
    else:
        done = kiln(
            "test", "cuda", "--area=gpu", "--gpus=all", "--image", image, cwd=project, code=2
        )
        assert "could not select device driver" in done.stderr
        assert "Container Toolkit" in done.stderr


def test_an_interrupted_run_leaves_no_container(project, image, docker_client):
    with_area(project, command="echo started; sleep 600")
    command = [*KILN, "test", "--area=extra", "--image", image]
    with subprocess.Popen(command, cwd=project, stderr=subprocess.PIPE, text=True) as child:
        assert "started\n" in iter(child.stderr.readline, "")
        started = time.monotonic()
        child.send_signal(signal.SIGTERM)
        assert child.wait() == 143
    assert time.monotonic() - started < 30
    assert not docker_client.containers.list(all=True, filters={"ancestor": image})


@pytest.mark.slow
def test_against_an_upstream_image_that_has_no_tests(project, build, registry, docker_client):
    write(project, {"motor/motor/__init__.py": MOTOR.format("2 * n", False, 10, 50)})
    upstream = f"{registry}/{uuid.uuid4().hex}:v1"
    kiln(
        "build",
        "cpu",
        "--builder=bake",
        "--push",
        upstream,
        "--no-check",
        "--out=../out",
        cwd=project,
    )
    write(
        project,
        {"motor/motor/__init__.py": MOTOR.format("n * n if n > 6 else 2 * n", True, 12, 48)},
    )
    try:
        found = kiln_json("test", "--builder=bake", "--against", upstream, cwd=project, code=1)
        changes = {
            each["test"].partition("::")[2]: (each["there"], each["here"])
            for each in found["against"]["changes"]
        }
        assert changes == {"test_double[7]": ("passed", "failed"), "test_new": ("failed", "passed")}
        verdicts = {each["name"]: each["verdict"] for each in found["against"]["figures"]}
        assert verdicts == {
            "step_ms": "too much worse",
            "idle_ms": "within noise",
            "score": "worse",
        }
        assert len(found["problems"]) == 2
        assert "+20.0%" in (project / ".kiln/tests/cpu/summary.md").read_text()

        options = ["--image=localhost/tested:cpu-test", "--area=maths", "--max-broken=1"]
        assert "test_double[7]" in kiln("test", "--against", upstream, *options, cwd=project).stdout
    finally:
        docker_client.images.remove(upstream)
    assert (
        "there is no image" in kiln("test", "--against", f"{upstream}0", cwd=project, code=2).stderr
    )
