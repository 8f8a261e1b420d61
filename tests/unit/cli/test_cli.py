import json
import subprocess
import sys

import pytest
from demo import one_step_project
from support import ROOT, kiln, kiln_json, write

from kiln.host.state import HostState


@pytest.fixture
def image_override():
    image = {"docker.io/library/debian:13-slim": f"debian@sha256:{'0' * 64}"}
    HostState(registry_port=9, stand_ins=image).save()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cpus", 'kiln.yaml:2: the stack has no variant "cpus"\n  Did you mean "cpu"?'),
        ("cpu --target bta", 'Did you mean "beta"?'),
        ("cpu --gpu-archs gfx942", "--gpu-archs asks for gfx942"),
        ("cpu --gpu-archs $(id)", "is not a GPU architecture"),
        ("cpu --platform linux/arm64", "not declared for the platform linux/arm64"),
        ("cpu --stack debain", 'Did you mean "debian"?'),
        ("cpu --stack debian --source alpha", "name it with --source"),
        ("cpu --push Bad/Name", "--push: "),
        ("cpu --push 127.0.0.1:9/a --target beta", "makes no image to push"),
        ("cpu --out kiln.yaml", "is not a folder"),
        ("cpu --secret UNSET_VARIABLE", "no such variable is set"),
        ("cpu --force bta", 'Did you mean "beta"?'),
        ("cpu --memory lots", "not an amount of memory"),
        ("cpu --sccache /tmp", "not an S3 address"),
        ("cpu --builder make", "is not bake, bake:NAME, dagger or dagger:ADDRESS"),
    ],
)
def test_bad_input_exits_2_before_any_engine_is_needed(project, image_override, arguments, message):
    assert message in kiln("build", *arguments.split(), cwd=project, code=2).stderr
    assert not (project / "dist").exists()


def test_a_missing_secret_is_refused_and_a_mistaken_one_is_not_echoed(tmp_path, image_override):
    one_step_project(tmp_path, secrets=["TOKEN"])
    assert "needs the secret TOKEN" in kiln("build", "cpu", cwd=tmp_path, code=2).stderr
    assert (
        "hunter2"
        not in kiln("build", "cpu", "--secret", "TOKEN=hunter2", cwd=tmp_path, code=2).stderr
    )


def test_locked_refuses_what_the_lock_lacks(tmp_path, image_override):
    one_step_project(tmp_path, source={"sdist": "tool==1"})
    assert (
        "does not pin sdist tool==1"
        in kiln("build", "cpu", "--locked", cwd=tmp_path, code=2).stderr
    )


def test_someone_elses_receipt_is_not_overwritten(project, image_override):
    write(project, {"out/receipt.json": "mine"})
    assert "is not kiln's" in kiln("build", "cpu", "--out", "out", cwd=project, code=2).stderr


@pytest.mark.parametrize(
    ("options", "words"), [([], "kiln host up"), (["--builder=dagger"], "Dagger")]
)
def test_without_an_engine_a_build_says_how_to_get_one(project, image_override, options, words):
    assert words in kiln("build", "cpu", *options, cwd=project, code=75).stderr


def test_plan_needs_no_engine_and_prints_one_document(project):
    steps = {step["name"]: step for step in kiln_json("plan", "cpu", cwd=project)["steps"]}
    assert steps["beta"].keys() >= {"name", "key", "needs", "cached"}
    assert (steps["beta"]["needs"], steps["beta"]["cached"]) == (["toolchain", "alpha"], False)


def test_doctor_names_what_is_missing_and_how_to_get_it(image_override):
    report = json.loads(
        kiln("doctor", "--json", env={"PIP_INDEX_URL": "http://127.0.0.1:9"}, code=1).stdout
    )
    missing = {check["name"]: check["next_step"] for check in report["checks"] if not check["ok"]}
    assert not report["ready"]
    assert {"docker", "dagger", "base image", "package index"} <= missing.keys()
    assert "kiln host up" in missing["docker"]
    assert "official release" in missing["dagger"]


def test_the_command_line_starts_without_the_heavy_libraries():
    code = (
        "import kiln.cli, sys; print({'pydantic', 'docker', 'dagger', 'httpx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_wheel_carries_its_stacks_and_scripts(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", site],
        cwd=ROOT,
        check=True,
    )
    subprocess.run([sys.executable, "-m", "zipfile", "-e", *site.glob("*.whl"), site], check=True)
    env = {"PYTHONPATH": str(site)}
    assert kiln_json("plan", "cpu", cwd=project, env=env) == kiln_json("plan", "cpu", cwd=project)
    assert (site / "kiln/data/bake/docker-bake.hcl").is_file()
