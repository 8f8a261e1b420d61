"""Kiln, installed outside its checkout, in someone else's project."""

import json
import os
import shutil
import subprocess
import sys

import extensions
import pytest
from calls import call
from support import ROOT, commit, git, kiln, kiln_json, write


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    """A repository of this checkout's files, committed or not."""
    folder = tmp_path_factory.mktemp("snapshot")
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit(folder, {})
    return folder


def install(snapshot, folder, kind):
    """Returns a function that runs that kiln."""
    source = f"git+file://{snapshot}"
    if kind == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, snapshot],
            check=True,
            capture_output=True,
        )
        source = next(folder.glob("*.whl")).as_uri()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", f"--python={folder}/venv/bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-compile", f"kiln[lock] @ {source}"], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(project, *arguments):
        command = [folder / "venv/bin/kiln", *map(str, arguments)]
        done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("kind", "files", "variant", "targets"),
    [
        ("wheel", extensions.HIP, "rocm", {"gfx90a", "gfx942", "gfx1100"}),
        ("git", extensions.CUDA, "cuda", {"sm_80", "sm_90", "compute_90"}),
    ],
    ids=["wheel-hip", "git-cuda"],
)
@pytest.mark.slow
def test_init_writes_a_stack_that_builds(
    snapshot, docker_client, store, tmp_path, kind, files, variant, targets
):
    installed, project = install(snapshot, tmp_path, kind), write(tmp_path / "project", files)
    assert f"kiln build {variant}" in installed(project, "init")
    installed(project, "lock")
    options = [variant, "--builder=bake", "--store", store("bake"), "--locked", "--json"]
    try:
        receipt = json.loads(installed(project, "build", *options))
        assert receipt["gpu_code"]["engine"].keys() == targets
        assert receipt["images"]["runtime"]["checked"]
        assert "Critical path" in (project / "dist" / variant / "report.html").read_text()
        if (project / "tests").exists():
            assert json.loads(installed(project, "test", *options))["runs"][0]["tests"] == {
                "passed": 1
            }
    finally:
        for image in docker_client.images.list("localhost/fast-scale"):
            docker_client.images.remove(image.id, force=True)


@pytest.mark.dagger
def test_the_module_builds_another_project_from_that_projects_folder(tmp_path):
    project = write(tmp_path, extensions.HIP)
    kiln("init", "--gpu-archs=gfx942", cwd=project)
    kiln("lock", cwd=project)
    call("build-rocm", "--source", ".", "wheels", "export", "--path", "dist", cwd=project)
    (wheel,) = (project / "dist").iterdir()
    assert [each["gpu_archs"] for each in kiln_json("inspect", wheel)["libraries"]] == [["gfx942"]]


@pytest.mark.proof
def test_a_torch_extension_builds_against_a_prebuilt_torch(build, tmp_path):
    project = write(tmp_path, extensions.TORCH)
    kiln("init", cwd=project)
    built = build(project, "bake", variant="cuda")
    assert built.receipt["gpu_code"]["engine"].keys() == {"sm_80", "sm_90", "compute_90"}
    assert built.receipt["images"]["runtime"]["checked"]


BELOW_THE_TOP = {
    "core/answer.h": "#define ANSWER (FROM_ENV + FROM_COMMAND + FROM_SETTING)",
    "python/pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "answer"
        version = "1.0"
        [tool.cibuildwheel]
        build = "cp313-*"
        environment = {CFLAGS = "$CFLAGS -DFROM_ENV=30"}
        before-all = "echo '#define FROM_COMMAND 10' > {project}/core/made.h"
        config-settings = {"cmake.define.SETTING" = "2"}
        test-command = "pytest {package}/checks"
        """,
    "python/CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(answer C)
        add_library(answer SHARED answer.c)
        target_include_directories(answer PRIVATE ../core)
        target_compile_definitions(answer PRIVATE FROM_SETTING=${SETTING})
        install(TARGETS answer DESTINATION answer)
        """,
    "python/answer.c": '#include "made.h"\n#include "answer.h"\nint get(void) { return ANSWER; }',
    "python/answer/__init__.py": "from .native import get",
    "python/answer/native.py": """
        import ctypes, pathlib
        get = ctypes.CDLL(pathlib.Path(__file__).with_name("libanswer.so")).get
        """,
    "python/checks/test_it.py": "import answer\ndef test_it(): assert answer.get() == 42",
}


@pytest.mark.slow
@pytest.mark.parametrize("home", [".", "python"])
def test_a_project_below_the_top_builds_as_cibuildwheel_would(
    build, docker_client, store, tmp_path, home
):
    commit(tmp_path, BELOW_THE_TOP)
    kiln("init", cwd=(project := tmp_path / home))
    kiln("lock", cwd=project)
    wheel = build(project, "bake", "--locked", "--target=wheels").wheel("engine").name
    assert "manylinux" in wheel
    assert "+" not in wheel
    try:
        tested = kiln_json("test", "cpu", "--builder=bake", "--store", store("bake"), cwd=project)
        assert tested["runs"][0]["tests"] == {"passed": 1}
    finally:
        for image in docker_client.images.list("localhost/answer"):
            docker_client.images.remove(image.id, force=True)
