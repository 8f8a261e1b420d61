"""From a build to its users: staged, joined, promoted, pulled and run."""

import shlex
import uuid

import pytest
from calls import call
from demo import demo_project
from indices import sha
from s3_server import login
from support import ROOT, commit, git, kiln, kiln_json, write

from kiln.host import setup

MACHINES = {"linux/amd64": "x86_64", "linux/arm64": "aarch64"}
# Its engine is prebuilt, so that nothing is compiled under emulation.
PREBUILT = """
name: both
variants:
  cpu:
    toolchain: debian-cpu
    platforms: [linux/amd64, linux/arm64]
engine:
  source: {wheel: msgspec==0.23.0}
"""


@pytest.fixture
def repository(registry):
    return f"{registry}/{uuid.uuid4().hex}"


@pytest.fixture
def pull_and_run(docker_client, run_in):
    def run(name, platform, *command):
        docker_client.api.pull(name, platform=platform)
        try:
            return run_in(name, *command, platform=platform)
        finally:
            docker_client.images.remove(name)

    return run


def release_keys(repository):
    return f"release: {{staging: {repository}/ci, repositories: {repository}, index: ../index}}\n"


def test_a_tagged_build_is_released(build, refused, repository, pull_and_run, tmp_path):
    project = demo_project(tmp_path / "project")
    write(project, {"kiln.yaml": (project / "kiln.yaml").read_text() + release_keys(repository)})
    kiln("lock", cwd=project)
    commit(project, {})
    git(project, "tag", "v3.0")
    built = build(project, "bake", "--release", "--stage")
    assert built.receipt["commit"] in built.receipt["images"]["runtime"]["staged"]
    kiln("manifest", cwd=project)
    kiln("promote", "--channel=release", cwd=project)
    command = ["python", "-c", "import motor; print(motor.triple(2))"]
    assert pull_and_run(f"{repository}:latest-cpu", "linux/amd64", *command) == "6\n"

    done = kiln_json("publish", "wheels", built.out, "--channel=release", cwd=project)
    assert done["rehearsed"]
    assert done["views"][1].endswith("/index/3.0/cpu/")
    assert shlex.split(done["commands"]["Python 3.13 on x86_64"])[-1].startswith("motor @ file:")

    write(project, {"new": ""})
    assert "staging needs a clean tree" in refused(project, "bake", "--stage")


@pytest.mark.dagger
def test_dagger_call_stages_both_platforms_and_joins_them(repository, pull_and_run, tmp_path):
    setup.up(print, list(MACHINES))
    write(tmp_path, {"kiln.yaml": PREBUILT + release_keys(repository)})
    named = ["--source", tmp_path, "--commit", sha(1)]
    for platform in MACHINES:
        assert "not staged" in call("manifest", *named, ok=False)
        call("build-cpu", "--source", tmp_path, "--platform", platform, "stage", "--commit", sha(1))
    assert f"{sha(1)}--cpu--runtime@sha256:" in call("manifest", *named)
    call("promote", "--channel=nightly", *named)
    code = "import msgspec, platform; print(platform.machine())"
    for platform, machine in MACHINES.items():
        assert (
            pull_and_run(f"{repository}:nightly-cpu", platform, "python", "-c", code)
            == f"{machine}\n"
        )


@pytest.mark.dagger
def test_dagger_call_publishes_wheels_with_a_secret(build, s3, tmp_path):
    built, url = build(demo_project(tmp_path / "project"), "bake", "--target=wheels"), s3.new_url()
    (tmp_path / "aws").write_text("".join(f"{k}={v}\n" for k, v in login("writer").items()))
    access = [f"--aws=file://{tmp_path / 'aws'}", f"--storage={s3.endpoint.replace('http', 'tcp')}"]
    options = ["--dist", built.out, "--to", url, "--commit", sha(1), "--channel=nightly"]
    said = call(*access, "publish-wheels", *options)
    assert "rehearsed with pip and uv" in said
    assert f"motor @ {s3.endpoint}/" in said
    assert any(key.endswith("/nightly/cpu/motor/index.html") for key in s3.objects(url))


@pytest.mark.proof
def test_the_cpu_variant_runs_on_both_platforms_from_one_tag(
    build, repository, pull_and_run, tmp_path
):
    setup.up(print, list(MACHINES))
    git(tmp_path, "clone", "--quiet", str(ROOT), "checkout")
    project, options = tmp_path / "checkout", ["--stack=debian", f"--staging={repository}"]
    for platform in MACHINES:
        build(project, "bake", *options, "--platform", platform)
    *_, tag = kiln_json("manifest", "cpu", *options, cwd=project)["written"]
    for platform, machine in MACHINES.items():
        assert pull_and_run(tag, platform, "uname", "-m") == f"{machine}\n"
        print(pull_and_run(tag, platform, "ember", "selftest"))
