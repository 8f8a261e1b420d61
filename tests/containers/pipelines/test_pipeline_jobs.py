"""The generated jobs, each as its own process in an empty workspace."""

import json
import re
import shlex
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import servers
from ci_hosts import Buildkite, GitHub, TrustedPublishing
from demo import HOSTILE
from relay import relaying
from support import commit, git, kiln, python_project, write

pytestmark = pytest.mark.slow

STACK = """
name: piped
variants:
  cpu: {{toolchain: debian-cpu}}
components:
  alpha: {{source: {{path: alpha}}}}
engine:
  source: {{path: motor}}
  needs: [alpha]
release:
  index: {index}
  staging: {repository}/staging
  repositories: {repository}/engine
  keep: 1
tests:
  python_packages: six
  areas:
    alpha: {{command: python -c "import alpha; assert alpha.OK", paths: alpha/}}
    motor: {{command: python tests/motor_test.py, paths: motor/, shards: 2}}
ci:
  store: "{store}"
  image_store: {repository}/cache
  builder: bake
  setup: echo "on the branch $BUILDKITE_BRANCH"
"""


@dataclass
class Project:
    folder: Path
    repository: str
    store: str

    def tags(self, name):
        host, _, path = self.repository.partition("/")
        return httpx.get(f"http://{host}/v2/{path}/{name}/tags/list").json().get("tags") or []

    @property
    def index(self):
        return self.folder.parent / "index"


@pytest.fixture(scope="module")
def project(s3, registry, docker_client, tmp_path_factory):
    made = Project(
        tmp_path_factory.mktemp("ci") / "project", f"{registry}/{uuid.uuid4().hex}", s3.new_url()
    )
    stack = STACK.format(index=made.index, repository=made.repository, store=made.store)
    files = {**python_project("alpha", "OK = True"), **python_project("motor"), "kiln.yaml": stack}
    write(made.folder, files | {"tests/motor_test.py": "import motor, six"})
    kiln("lock", cwd=made.folder)
    commit(made.folder, {})
    git(made.folder, "tag", "v1.0")
    commit(made.folder, {"note": ""})
    yield made
    for image in docker_client.images.list(f"{made.repository}/*"):
        docker_client.images.remove(image.id, force=True)


@pytest.fixture(scope="module")
def nightly(project, tmp_path_factory):
    build = Buildkite(
        project.folder, tmp_path_factory.mktemp("nightly"), {"BUILDKITE_SOURCE": "schedule"}
    )
    build.run().require_green()
    return build


@pytest.fixture
def branch(project, nightly):
    git(project.folder, "switch", "--quiet", "--create", uuid.uuid4().hex)
    yield
    git(project.folder, "switch", "--quiet", "main")


def ran(build, kind):
    return [name.rpartition("amd64--")[2] for name in build.codes if name.startswith(f"{kind}--")]


def test_a_nightly_builds_each_step_once_and_publishes(project, nightly):
    assert sorted(ran(nightly, "step")) == ["alpha", "engine", "system", "test-tools", "toolchain"]
    assert ran(nightly, "test") == ["alpha", "motor--0", "motor--1"]
    assert list(nightly.codes)[-1] == "prune"
    (receipt,) = nightly.workspaces["images--cpu--amd64"].glob(".kiln/jobs/*/summary.md")
    assert "| alpha | stored |" in receipt.read_text()
    assert "| built |" not in receipt.read_text().partition("| base")[0]
    assert "nightly-cpu" in project.tags("engine")
    head = git(project.folder, "rev-parse", "HEAD")
    assert any(re.fullmatch(f"{head}--cpu--amd64--.*-test", tag) for tag in project.tags("cache"))
    assert (project.index / "nightly/cpu/motor/index.html").is_file()
    assert "error: " not in nightly.said


def test_the_posted_commands_work(nightly, docker_client, tmp_path):
    pulls = re.findall(r"(?m)^docker pull .*?(\S+)$", nightly.said)
    assert any(name.endswith(":nightly-cpu") for name in pulls)
    for name in pulls:
        docker_client.api.pull(name)
        docker_client.images.remove(name)
    installs = set(re.findall(r"(?m)^pip install .*", nightly.said))
    assert installs
    for number, command in enumerate(installs):
        words = [
            sys.executable,
            "-m",
            *shlex.split(command),
            "--quiet",
            f"--target={tmp_path / str(number)}",
        ]
        subprocess.run(words, check=True)
        assert (tmp_path / str(number) / "alpha/__init__.py").read_text() == "OK = True"


def test_what_is_stored_gets_no_job(project, nightly):
    steps = json.loads(kiln("pipeline", "buildkite", "--json", cwd=project.folder).stdout)["steps"]
    assert [step["key"].partition("--")[0] for step in steps] == [
        "wheels",
        "test",
        "test",
        "test",
        "release",
        "release",
    ]


@pytest.mark.usefixtures("branch")
def test_a_pull_request_tests_what_it_changed_and_leaves_releases_alone(project, s3, tmp_path):
    commit(project.folder, {"motor/motor/__init__.py": "raise SystemExit('broken')"})
    before = set(s3.objects(project.store)), project.tags("cache"), list(project.index.rglob("*"))
    hostile = f"$(touch {tmp_path}/ran) {HOSTILE}"
    env = {"BUILDKITE_PULL_REQUEST": "7", "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "main"}
    env |= {
        "BUILDKITE_BRANCH": hostile,
        "BUILDKITE_MESSAGE": hostile,
        "BUILDKITE_SOURCE": "schedule",
    }
    build = Buildkite(project.folder, tmp_path, env).run()

    assert list(build.steps) == [
        "start",
        "step--cpu--amd64--engine",
        "wheels--cpu--amd64",
        "test-image--cpu--amd64",
        "test--cpu--amd64--motor--0",
        "test--cpu--amd64--motor--1",
    ]
    assert [name for name, code in build.codes.items() if code] == ["test-image--cpu--amd64"]
    assert "error: ### Build failed" in build.said
    assert f"on the branch {hostile}\n" in build.logs["wheels--cpu--amd64"]
    assert not (tmp_path / "ran").exists()
    kept = build.steps["wheels--cpu--amd64"]["artifact_paths"]
    assert (
        len([f for f in build.workspaces["wheels--cpu--amd64"].glob(kept) if f.suffix == ".whl"])
        == 2
    )
    added = set(s3.objects(project.store)) - before[0]
    assert {key.split("/")[1] for key in added} == {"pull-requests"}
    assert (project.tags("cache"), list(project.index.rglob("*"))) == before[1:]


def test_a_failed_test_keeps_a_github_nightly_from_its_users(project, nightly, tmp_path):
    good = git(project.folder, "rev-parse", "HEAD")
    workflow = kiln("pipeline", "github", cwd=project.folder).stdout
    bad = commit(project.folder, {"alpha/alpha/__init__.py": "OK = False"})
    try:
        build = GitHub(project.folder, tmp_path, {"GITHUB_EVENT_NAME": "schedule"}).run(workflow)
    finally:
        git(project.folder, "reset", "--quiet", "--hard", good)
    assert [n for n, result in build.results.items() if result == "failure"] == [
        "test--cpu--amd64--alpha",
        "passed",
    ]
    assert sorted(ran(build, "step")) == ["alpha", "engine"]
    assert build.results["manifest--cpu"] == "success"
    assert {build.results[name] for name in ("promote--nightly--cpu", "prune")} == {"skipped"}
    assert f"nightly-{bad}-cpu" not in project.tags("engine")
    assert "### Tests failed" in build.said


def test_github_releases_with_steps_that_share_a_runner(project, nightly, tmp_path):
    good = git(project.folder, "rev-parse", "HEAD")
    stack = (project.folder / "kiln.yaml").read_text()
    commit(project.folder, {"kiln.yaml": f"{stack}  waves: 1\n"})
    git(project.folder, "tag", "v1.0.1")
    try:
        workflow = kiln("pipeline", "github", cwd=project.folder).stdout
        build = GitHub(project.folder, tmp_path, {"GITHUB_REF": "refs/tags/v1.0.1"})
        build.run(workflow, version="1.0.1", force=True).require_green()
    finally:
        git(project.folder, "tag", "--delete", "v1.0.1")
        git(project.folder, "reset", "--quiet", "--hard", good)
    assert ran(build, "step") == ["alpha"]
    assert "--force=engine" in build.logs["step--cpu--amd64--alpha"]
    assert build.results["passed"] == "success"
    assert "v1.0.1-cpu" in project.tags("engine")
    assert "motor-1.0.1" in (project.index / "1.0.1/cpu/motor/index.html").read_text()


def test_the_gate_releases_a_forced_rebuild(project, nightly, s3, tmp_path):
    git(project.folder, "tag", "v1.1")
    try:
        nightly.run({"kiln-version": "v1.1", "kiln-force": "true"}).require_green()
    finally:
        git(project.folder, "tag", "--delete", "v1.1")
    assert ran(nightly, "release--step") == ["alpha", "engine"]
    assert "forced" in nightly.logs["release--step--cpu--amd64--alpha"]
    assert any("/forced/" in key for key in s3.objects(project.store))
    assert {"v1.1-cpu", "latest-cpu", "nightly-cpu"} <= set(project.tags("engine"))
    assert "motor-1.1" in (project.index / "1.1/cpu/motor/index.html").read_text()


SHARDED = """
name: sharded
default_variant: cpu
variants: {{cpu: {{toolchain: debian-cpu}}}}
engine: {{source: {{path: motor, verbatim: "motor/*.py"}}, shards: 3}}
ci:
  store: "{store}"
  sccache: "{sccache}"
  builder: bake
  pypi: true
  secrets: TWINE_REPOSITORY_URL
  setup: case "$KILN_JOB_IDS" in shard*3) exit 1;; esac
"""
SOURCES = {
    "motor/setup.py": """
        from glob import glob
        from setuptools import Extension, setup
        core = Extension("motor.core", glob("*.c"))
        setup(name="motor", version="0.1", packages=["motor"], ext_modules=[core])
        """,
    "motor/motor/__init__.py": "",
    **{f"motor/f{n}.c": f"int f{n}(void) {{ return {n}; }}\n" for n in range(9)},
    "motor/core.c": """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "core", NULL, -1, NULL};
        PyMODINIT_FUNC PyInit_core(void) { return PyModule_Create(&definition); }
        """,
}


def test_github_releases_to_pypi_from_shards_of_which_one_fails(s3, docker_client, tmp_path):
    stack = SHARDED.format(store=s3.new_url(), sccache=s3.new_url())
    folder = write(tmp_path / "project", SOURCES | {"kiln.yaml": stack})
    kiln("lock", cwd=folder)
    commit(folder, {})
    git(folder, "tag", "v2.0")
    workflow = kiln("pipeline", "github", cwd=folder).stdout
    with servers.package_server(tmp_path / "pypi") as address, relaying(address) as pypi:
        pypi.answer = TrustedPublishing()
        identity = {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"http://{pypi.address}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "of-the-job",
        }
        secrets = {"TWINE_REPOSITORY_URL": f"http://{pypi.address}/"}
        build = GitHub(folder, tmp_path, {"GITHUB_REF": "refs/tags/v2.0"})
        build.run(workflow, secrets=secrets, identity=identity, version="2.0")
    assert build.codes.pop("shard--cpu--amd64--engine--3") == 1
    build.require_green()
    assert ran(build, "shard") == ["engine--1", "engine--2"]
    hits = re.search(r"(\d+)/10 cached", build.logs["step--cpu--amd64--engine"])
    assert 0 < int(hits[1]) < 10
    assert sorted(path.suffix for path in tmp_path.glob("pypi/motor-2.0*")) == [".gz", ".whl"]
    assert len(pypi.answer.tokens) == 2

    commit(folder, {"motor/motor/__init__.py": "EDITED = True"})
    due = kiln("pipeline", "buildkite", "--version=2.0", cwd=folder).stdout
    assert "step--cpu--amd64--engine" in due
    assert "shard--" not in due
