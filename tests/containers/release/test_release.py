"""From a build to its users: staged, joined, promoted, pulled and run."""

import os
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
import releases
from calls import call, s3_access
from demo import demo_project, one_step_project, with_keys
from indices import sha, wheels
from support import ROOT, commit, git, kiln, kiln_json, make_wheel, write

from kiln.host import setup
from kiln.oci import attachments
from kiln.oci.reference import Reference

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
    stage = ["stage", "--commit", sha(1)]
    call("build-cpu", "--source", tmp_path, "--platform=linux/arm64", *stage)
    assert "not staged" in call("manifest", *named, ok=False)
    call("build-cpu", "--source", tmp_path, *stage)
    assert f"{sha(1)}--cpu--runtime@sha256:" in call("manifest", *named)
    call("promote", "--channel=nightly", *named)
    code = "import msgspec, platform; print(platform.machine())"
    for platform, machine in MACHINES.items():
        assert (
            pull_and_run(f"{repository}:nightly-cpu", platform, "python", "-c", code)
            == f"{machine}\n"
        )


@pytest.mark.dagger
def test_dagger_call_stages_and_promotes_one_platform(repository, tmp_path):
    release = {"staging": f"{repository}/ci", "repositories": [repository]}
    project = with_keys(one_step_project(tmp_path), release=release)
    named = ["--source", project, "--commit", sha(1)]
    version = ["with-version", "--version=1.0.dev1"]
    staged = call("build-cpu", "--source", project, *version, "stage", "--commit", sha(1))
    assert staged.startswith(f"{repository}/ci:{sha(1)}")
    assert f"{sha(1)}--cpu--runtime@sha256:" in call("manifest", *named)
    assert f"{repository}:nightly-cpu" in call("promote", "--channel=nightly", *named)


@pytest.mark.dagger
def test_dagger_call_publishes_wheels_with_a_secret(build, s3, tmp_path):
    built, url = build(demo_project(tmp_path / "project"), "bake", "--target=wheels"), s3.new_url()
    access = s3_access(s3, tmp_path)
    options = ["--dist", built.out, "--to", url, "--commit", sha(1), "--channel=nightly"]
    said = call(*access, "publish-wheels", *options)
    assert "rehearsed with pip and uv" in said
    assert f"motor @ {s3.endpoint}/" in said
    assert any(key.endswith("/nightly/cpu/motor/index.html") for key in s3.objects(url))


@pytest.mark.dagger
def test_dagger_call_publishes_an_older_nightly_only_if_the_stack_allows_it(s3, tmp_path):
    access = s3_access(s3, tmp_path)
    project, url = one_step_project(tmp_path / "project"), s3.new_url()

    def publish(version, number, *options, ok=True):
        named = ["--dist", wheels(tmp_path, version), "--commit", sha(number), "--variant=cpu"]
        where = ["--to", url, "--source", project, "--rehearse=false"]
        return call(*access, "publish-wheels", *named, *where, *options, ok=ok)

    publish("1.1", 1, "--channel=release", "--tag=v1.1")
    assert "sorts below the release" in publish("1.1rc3.dev3", 2, "--channel=nightly", ok=False)
    with_keys(project, release={"older_nightlies": True})
    assert "/nightly/cpu/" in publish("1.1rc3.dev3", 2, "--channel=nightly")


@pytest.mark.dagger
def test_dagger_call_rolls_back_and_prunes(registry, tmp_path):
    project = releases.Project.create(tmp_path, registry, variants=["cpu"])
    for number in (1, 2, 3):
        project.ship(number)
    back = ["roll-back", "--channel=nightly", "--source", project.folder]
    assert "a nightly has no git tag" in call(*back, "--tag=v1.0", ok=False)
    call(*back)
    assert project.shown("nightly") == {"1.0.dev2"}
    assert sha(1) in call("prune", "--keep=1", "--source", project.folder)
    assert not [tag for tag in project.tags() if sha(1) in tag]


@pytest.mark.dagger
@pytest.mark.needs("cosign", "syft")
def test_dagger_call_attaches_an_sbom_and_a_signature(repository, tmp_path):
    env = os.environ | {"COSIGN_PASSWORD": ""}
    subprocess.run(["cosign", "generate-key-pair"], cwd=tmp_path, env=env, check=True)
    programs = {name: Path(shutil.which(name)).resolve() for name in ("cosign", "syft")}
    extras = ["with-sbom", "--syft", programs["syft"], "with-signature"]
    extras += ["--cosign", programs["cosign"], f"--key=file://{tmp_path / 'cosign.key'}"]
    source = one_step_project(tmp_path / "project")
    pushed = call(
        "build-cpu", "--source", source, *extras, "publish", "--address", repository
    ).strip()
    verify = [
        "cosign",
        "verify",
        "--key=cosign.pub",
        "--insecure-ignore-tlog",
        "--new-bundle-format=false",
    ]
    subprocess.run([*verify, f"{repository}:cpu"], cwd=tmp_path, check=True)
    place = attachments.place_of(Reference.parse(repository), pushed.partition("@")[2], "sbom")
    assert releases.run(lambda client: client.resolve(place))


@pytest.mark.dagger
def test_dagger_call_checks_an_upload_to_pypi(tmp_path):
    make_wheel(tmp_path / "kiln_no_such_engine-1.0-py3-none-any.whl", {}, ["idna"])
    said = call("publish-pypi", "--dists", tmp_path, "--tag=v1.0", "--dry-run")
    assert "would upload kiln_no_such_engine-1.0" in said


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
