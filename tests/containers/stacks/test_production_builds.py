"""The production recipes that two cores can build from source releases, on Debian's toolchains."""

import shutil
import subprocess
import tarfile
import uuid
import zipfile
from pathlib import Path

import production
import pytest
from demo import one_step_project
from support import Built, kiln_json, write

from kiln.host.mirrors import host_settings
from kiln.host.state import HostState
from kiln.sources.index import Index

pytestmark = pytest.mark.proof

PATCHES = Path(__file__).with_name("patches")
FLASH_ATTN = """
name: flash
variants:
  cuda:
    toolchain: {{extends: debian-cuda, image: "{image}", python: 3.12}}
    gpu_archs: 9.0
components:
  torch: {{recipe: torch, source: {{wheel: torch==2.11.0}}}}
  flash-attn: {{recipe: flash-attn, patches+: [flash-attn-small.patch]}}
"""
SOURCE_RELEASES = """
name: releases
variants:
  cuda: {toolchain: debian-cuda, gpu_archs: 9.0}
  rocm: {toolchain: debian-rocm, gpu_archs: gfx942 gfx1100}
components:
  flashinfer: {recipe: flashinfer}
  aiter:
    recipe: aiter
    source: {sdist: amd-aiter==0.1.7.post2.dev18}
    # This release lacks requirements.txt, and has its folders one level down. No torch for ROCm
    # is in reach, so nothing is prebuilt.
    needs: null
    requirements: null
    runtime: null
    packages: [python3-torch]
    env: {PREBUILD_KERNELS: "0", BUILD_TARGET: rocm}
    build: mv aiter_meta/* . && python setup.py bdist_wheel --dist-dir "$KILN_OUT"
"""
VLLM = """
extends: vllm
variants:
  cpu: {toolchain: debian-cpu, platforms: linux/amd64}
components:
  torch: {source: {wheel: torch==2.13.0}}
  torchvision: {source: {wheel: torchvision==0.28.0}, runtime: null}
  torchaudio: null
"""
EMPTY_DEVICE = """
engine:
  source: {sdist: vllm==0.31.0}
  env: {VLLM_TARGET_DEVICE: empty}
  kernels: null
  runtime: {requirements: requirements/common.txt}
"""
CPU_DEVICE = """
engine:
  patches: vllm-without-onednn.patch
  kernels: {inputs: null}
"""
# What vLLM's CMake does where torch brings no libgomp. 2 is OpenBLAS's number for OpenMP.
WITH_OPENMP = {
    "solo/CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.26)
        project(kernels CXX)
        find_library(OPEN_MP NAMES gomp REQUIRED)
        """,
    "solo/setup.py": """
        import ctypes, os, subprocess
        assert ctypes.CDLL("libopenblas.so.0").openblas_get_parallel() == 2
        subprocess.run(["cmake", "-B", "/build/cmake"], check=True)
        subprocess.run(["install", "-Dt", os.environ["KILN_OUT"] + "/opt/solo", "setup.py"])
        """,
}


def project_with(folder, stack):
    shutil.copytree(PATCHES, folder, dirs_exist_ok=True)
    return write(folder, {"kiln.yaml": stack})


@pytest.fixture
def python_312(tmp_path, docker_client, registry):
    """Debian 13 with conda-forge's Python 3.12, as Debian has none."""
    context = tmp_path / "python"
    create = ["micromamba", "create", "--yes", "--quiet", "--always-copy", "-c", "conda-forge"]
    places = ["--prefix", context / "env", "--relocate-prefix", "/opt/python"]
    subprocess.run([*create, *places, "python=3.12"], check=True)
    (debian,) = HostState.load().image_overrides().values() or ["debian:13-slim"]
    dockerfile = f"FROM {debian}\nCOPY env /opt/python\nENV PATH=$PATH:/opt/python/bin\n"
    write(context, {"Dockerfile": dockerfile})
    name = f"{registry}/python-312:{uuid.uuid4().hex}"
    docker_client.images.build(path=str(context), tag=name, rm=True)
    docker_client.images.push(name)
    docker_client.images.remove(name)
    return name


def test_flash_attn_compiles_for_hopper_and_again_from_sccache(spare, python_312, s3, tmp_path):
    sccache = s3.new_url()
    project = project_with(tmp_path / "project", FLASH_ATTN.format(image=python_312))

    def from_nothing(name):
        """Nothing of an earlier build is left but what sccache put on S3."""
        spare.empty()
        out = tmp_path / name
        options = ["--builder", "bake", "--target", "flash-attn", "--sccache", sccache]
        options += ["--store", tmp_path / f"{name}-store", "--out", out]
        built = Built(out, kiln_json("build", "cuda", *options, cwd=project, env=spare.env), "")
        step = built.step("flash-attn")
        print(name, step["seconds"], step["sccache"], built.wheel("flash-attn"))
        return built

    cold, warm = from_nothing("cold"), from_nothing("warm")
    (library,) = kiln_json("inspect", cold.wheel("flash-attn"))["libraries"]
    assert library["gpu_archs"] == ["sm_90"]
    unpacked = zipfile.ZipFile(cold.wheel("flash-attn")).extract(library["path"], tmp_path)
    assert b"run_mha" not in subprocess.check_output(["nm", "-D", "--undefined-only", unpacked])
    assert cold.step("flash-attn")["sccache"]["CUDA"] == {"hits": 0, "misses": 6}
    assert warm.step("flash-attn")["sccache"]["CUDA"] == {"hits": 6, "misses": 0}
    assert warm.step("flash-attn")["sccache"]["C/C++"] == {"hits": 1, "misses": 0}
    assert warm.hashes == cold.hashes
    assert warm.step("flash-attn")["network"] == "off"


@pytest.mark.parametrize(
    ("variant", "name", "member"),
    [
        ("cuda", "flashinfer", "flashinfer/data/cutlass/include/cutlass/cutlass.h"),
        ("rocm", "aiter", "aiter_meta/csrc/rocm_ops.cpp"),
    ],
)
def test_a_just_in_time_library_is_packaged_offline(build, tmp_path, variant, name, member):
    project = project_with(tmp_path, SOURCE_RELEASES)
    built = build(project, "bake", "--target", name, variant=variant)
    assert member in zipfile.ZipFile(built.wheel(name)).namelist()
    assert built.step(name)["network"] == "off"


def test_vllms_cpu_kernels_find_the_openmp_that_torchs_blas_uses(build, tmp_path):
    parts = {part.name: part.spec for part in production.loaded("vllm", "cpu").parts()}
    packages = [*parts["torch"].packages, *parts["torch"].runtime.packages]
    one_step_project(tmp_path, prefix="/opt/solo", packages=packages, build=parts["kernels"].build)
    assert not build(write(tmp_path, WITH_OPENMP), "bake", "--target=solo").step("solo")["cached"]


def test_vllms_source_release_becomes_an_image_that_starts(build, run_in, docker_client, tmp_path):
    built = build(project_with(tmp_path, VLLM + EMPTY_DEVICE), "bake")
    assert built.wheel("engine").name.startswith("vllm-0.31.0+cpu-")
    config = docker_client.images.get(built.image).attrs["Config"]
    assert config["Entrypoint"] == ["vllm", "serve"]
    options = {"environment": {"DO_NOT_TRACK": "1", "VLLM_TARGET_DEVICE": "cpu"}}
    assert "--max-model-len" in run_in(built.image, "vllm", "serve", "--help=all", **options)


def test_a_vllm_checkouts_kernels_are_compiled_apart_from_its_python(build, tmp_path):
    index = Index(host_settings())
    ((name, sha256),) = index.files("vllm==0.31.0", "sdist").items()
    index.download("vllm==0.31.0", name, sha256, tmp_path / name)
    with tarfile.open(tmp_path / name) as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.rmtree(tmp_path / "vllm-0.31.0/vllm.egg-info")
    project = project_with(tmp_path, VLLM + CPU_DEVICE)
    options = ["--use", "engine=path:vllm-0.31.0", "--version", "0.31.0", "--target", "wheels"]
    first = build(project, "bake", *options)
    assert "-cp38-abi3-" in first.wheel("engine").name
    members = zipfile.ZipFile(first.wheel("engine")).namelist()
    assert {"vllm/spinloop.abi3.so", "vllm/utils/numa_wrapper.sh"} <= set(members)

    write(tmp_path, {"vllm-0.31.0/vllm/logger.py": "# edited"})
    second = build(project, "bake", *options)
    assert [step["name"] for step in second.receipt["steps"] if not step["cached"]] == ["engine"]
    assert zipfile.ZipFile(second.wheel("engine")).read("vllm/logger.py") == b"# edited"
