"""Vendors' own wheels of the pinned components, through the gates. It downloads about 6 GB."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import production
import pytest
from support import ROOT, kiln_json, write

from kiln.binaries import library
from kiln.checks.installed import unexcused
from kiln.checks.wheel import check_libraries, check_wheel
from kiln.errors import KilnError
from kiln.host.mirrors import host_settings
from kiln.sources.index import Index, find_uv
from kiln.stack.fields import PLATFORMS
from kiln.wheels import linking
from kiln.wheels.tags import Target

pytestmark = pytest.mark.proof

AMD64, ARM64, CUDA_12 = "linux/amd64", "linux/arm64", "cuda12.9.1-ubuntu22.04"
# The names on PyPI of what the CUDA variants build from source.
FROM_SOURCE = {
    "torch": "torch",
    "torchvision": "torchvision",
    "torchaudio": "torchaudio",
    "triton": "triton",
    "flashinfer": "flashinfer-python",
    "engine": "vllm",
}
NIXL = "nixl-cu13==1.4.1"
BITSANDBYTES = "bitsandbytes==0.51.0"
PREBUILT = [
    (name, variant, platform)
    for name in ("lmcache", "mooncake", "nixl")
    for variant in ("cuda", CUDA_12)
    for platform in (AMD64, ARM64)
    if name != "lmcache" or (variant, platform) == ("cuda", AMD64)
]


@pytest.fixture(scope="module")
def vendor(tmp_path_factory):
    """vendor(NAME==VERSION, platform) is that wheel for Python 3.12, and its libraries."""
    index, folder = Index(host_settings()), tmp_path_factory.mktemp("vendor")

    @functools.cache
    def fetch(pin, platform, minor=12):
        files, target = index.files(pin, "wheel"), Target(minor, PLATFORMS[platform])
        name = next(name for name in files if target.takes(name, None))
        index.download(pin, name, files[name], folder / name)
        return folder / name, library.of_wheel(folder / name, linkage=True)

    yield fetch
    shutil.rmtree(folder)


def source_of(name, variant="cuda", platform=AMD64):
    parts = production.loaded("vllm", variant, platform).parts()
    return next(part.spec.source for part in parts if part.name == name)


def pin_of(name):
    source = source_of(name)
    return source.sdist or f"{FROM_SOURCE[name]}=={source.ref.removeprefix('v')}"


def warned_of(plan, name, wheel, libraries):
    """Runs the gates, and returns the libraries that they warn of."""
    check_wheel(plan, plan.steps[name], wheel)
    return [warning.split()[0] for warning in check_libraries(plan, plan.steps[name], libraries)]


@pytest.mark.parametrize(("name", "variant", "platform"), PREBUILT)
def test_a_prebuilt_component_passes(vendor, name, variant, platform):
    found = vendor(source_of(name, variant, platform).wheel, platform)
    assert warned_of(production.plan("vllm", variant, platform), name, *found) == []


@pytest.mark.parametrize("name", FROM_SOURCE)
def test_a_vendors_wheel_passes_in_place_of_the_source(vendor, name):
    plan = production.plan("vllm", "cuda", use=[f"{name}=wheel:{pin_of(name)}"])
    warned = warned_of(plan, name, *vendor(pin_of(name), AMD64))
    if name == "engine":
        assert "vllm/_flashmla_C.abi3.so" in warned
        assert "vllm/_C_stable_libtorch.abi3.so" not in warned
    else:
        assert warned == (["torch/lib/libtorch_cuda_linalg.so"] if name == "torch" else [])


@pytest.mark.parametrize("name", FROM_SOURCE)
def test_a_vendors_wheel_passes_as_if_the_recipe_had_built_it(vendor, name):
    """The list is the variant's for vLLM. torch's projects leave 8.9 to the code for 8.6."""
    listed = None if name == "engine" else "8.0 8.6 9.0 10.0 12.0"
    wheel, libraries = vendor(pin_of(name), AMD64)
    # torchvision's release job copies NVIDIA's libraries in afterwards, and the recipe does not.
    built = [each for each in libraries if not each.path.startswith("torchvision.libs/")]
    assert warned_of(production.plan("vllm", "cuda", gpu_archs=listed), name, wheel, built) == []


def test_a_vendors_wheel_is_still_refused_for_a_gpu_that_it_cannot_serve(vendor):
    plan = production.plan("vllm", "cuda", use=["torch=wheel:torch==2.13.0"], gpu_archs="11.0")
    with pytest.raises(KilnError, match=re.escape("libtorch_cuda.so lacks sm_110")):
        warned_of(plan, "torch", *vendor("torch==2.13.0", AMD64))


@pytest.mark.parametrize(
    ("name", "variant", "module"),
    [("lmcache", "cuda", "cuda_ops"), ("mooncake", "cuda", "pg_"), ("mooncake", CUDA_12, "pg_")],
)
def test_a_connector_has_a_module_whose_symbols_the_stacks_torch_defines(
    vendor, name, variant, module
):
    torch, of_torch = vendor(pin_of("torch"), AMD64)
    wheel, libraries = vendor(source_of(name, variant).wheel, AMD64)
    problems = linking.problems(wheel, libraries, {torch: of_torch})
    step = production.plan("vllm", variant).steps[name]
    assert unexcused(problems, step.optional_libraries) == []
    modules = {each.path for each in libraries if each.path.startswith(f"{name}/{module}")}
    assert len(modules - {each.path for each in problems}) == 1


def test_mooncakes_libraries_load_in_an_image_with_the_recipes_packages(build, tmp_path):
    folder = "/opt/venv/lib/python3.13/site-packages/nvidia/cu13/lib"
    runtime = {
        "python_packages": ["nvidia-cuda-runtime==13.0.*"],
        "env": {"LD_LIBRARY_PATH": folder},
    }
    stack = {
        "name": "mooncake",
        "variants": {"cuda": {"toolchain": "debian-cuda", "gpu_archs": "9.0"}},
        "components": {"mooncake": {"recipe": "mooncake", "optional": False}},
        "runtime": runtime,
    }
    project = write(tmp_path, {"kiln.yaml": json.dumps(stack)})
    assert "warning" not in build(project, "bake", "--target=base", variant="cuda").log


def nixls_command():
    return production.plan("release", "rocm").steps["nixl"].command


def test_nixls_wheel_passes_the_link_gate_when_it_is_repaired_as_the_recipe_does(vendor):
    wheel, libraries = vendor(NIXL, AMD64, sys.version_info.minor)

    def refused_without(patterns):
        """A library that the repair leaves out is needed by its first name again."""
        ours = [each for each in libraries if each.path.startswith(".nixl_cu13.mesonpy.libs/")]
        first = {each.soname.partition(".")[0]: each.soname for each in ours if each.soname}
        left = {
            each.soname: first.get(each.soname.rpartition("-")[0], each.soname)
            for each in libraries
            if each not in ours and any(fnmatch(each.soname or "", p) for p in patterns)
        }
        kept = [each for each in libraries if each.soname not in left]
        kept = [replace(each, needed=[left.get(n, n) for n in each.needed]) for each in kept]
        return {each.missing for each in linking.problems(wheel, kept, {}) if each.is_certain}

    assert refused_without(re.findall(r"--exclude '(.*?)'", nixls_command())) == set()
    assert refused_without(["libcore*", "libpull*"]) >= {"libcore.so.1.3", "libpull.so.1.3"}


def test_nixls_recipe_leaves_out_the_plug_ins_that_need_a_programs_symbols(vendor):
    _, libraries = vendor(NIXL, AMD64, sys.version_info.minor)
    linked = {each.path.rpartition("/")[2]: each.linkage for each in libraries if each.linkage}
    defined = {name for each in linked.values() for name in each.defined}
    needy = {
        file
        for file, each in linked.items()
        if any(name.startswith(("ucx_", "rte_")) and name not in defined for name in each.undefined)
    }
    (left_out,) = re.findall(r"rm -f /build/ucx/(\S+)", nixls_command())
    assert needy
    assert [name for name in needy if not fnmatch(name, left_out)] == []


def test_nixls_other_plug_ins_load_unless_the_system_lacks_a_library(vendor, tmp_path):
    wheel, libraries = vendor(NIXL, AMD64, sys.version_info.minor)
    venv.create(tmp_path, symlinks=True)
    site = sysconfig.get_path("platlib", vars={"platbase": tmp_path})
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    # The package imports this module after torch, which is not installed here.
    write(Path(site), {"nixl_cu13/__init__.py": "from . import _bindings"})
    command = [tmp_path / "bin/python", ROOT / "docker/loading.py", "cuda", "nixl_cu13"]
    printed = subprocess.check_output(command, text=True)
    shutil.rmtree(tmp_path)
    found = [linking.Problem(*json.loads(n.partition(" ")[2])[1:]) for n in printed.splitlines()]
    optional = production.plan("release", "rocm").steps["nixl"].optional_libraries
    problems = unexcused(found, [*optional, "libucx_perftest_*"])
    own = {name for each in libraries for name in each.names}
    assert [each for each in problems if not each.missing or each.missing in own] == []
    assert not re.search("plugin_(UCX|POSIX)|prometheus|_bindings", str(problems))


def test_the_docs_switch_to_a_prebuilt_torch_works(tmp_path):
    write(tmp_path, {"kiln.yaml": "extends: vllm"})
    options = ["--use", "torch=wheel:torch==2.13.0", "--target", "torch", "--builder", "bake"]
    receipt = kiln_json("build", "cuda", *options, "--store", "store", "--out", "out", cwd=tmp_path)
    shutil.rmtree(tmp_path)
    assert {"sm_75", "sm_120"} <= receipt["gpu_code"]["torch"].keys()
    (warning,) = receipt["steps"][0]["warnings"]
    assert warning.startswith("torch/lib/libtorch_cuda_linalg.so lacks sm_75: ")


def test_the_modules_that_the_recipes_name_import_without_a_gpu(tmp_path):
    """In an environment of 7 GB. flash-attn has no wheel, and its own test imports it."""
    imports = production.plan("release", "cuda").steps["runtime"].imports
    del imports["flash-attn"]
    pins = [source_of(name).wheel or pin_of(name) for name in imports]
    uv, python = [find_uv(), "--quiet", "--no-cache"], tmp_path / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path], check=True)
    with Index(host_settings()).variables() as env:
        install = [*uv, "pip", "install", "--only-binary=:all:", "--python", python, *pins]
        subprocess.run(install, env=os.environ | env, check=True)
    modules = [module for listed in imports.values() for module in listed]
    probe = [python, ROOT / "docker/probe.py", *(f"--module={module}" for module in modules)]
    env = os.environ | {"HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(probe, env=env, capture_output=True, text=True)
    shutil.rmtree(tmp_path)
    assert re.findall(r"(?m)imported (\w+)$", done.stdout) == modules, done.stdout
    assert len(modules) == 8


def test_no_library_of_the_real_wheels_is_falsely_accused(tmp_path):
    """In an environment of 10 GB, as the image's check would load them."""
    uv, python = [find_uv(), "--quiet", "--no-cache"], tmp_path / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path], check=True)
    with Index(host_settings()).variables() as env:
        install = [*uv, "pip", "install", "--python", python, pin_of("engine"), BITSANDBYTES]
        subprocess.run(install, env=os.environ | env, check=True)
    ours = ["torch", "torchvision", "torchaudio", "triton", "vllm", "bitsandbytes"]
    command = [python, ROOT / "docker/loading.py", "cuda", *ours, "flashinfer_python"]
    env = os.environ | {"HOME": str(tmp_path), "VLLM_NO_USAGE_STATS": "1"}
    printed = subprocess.check_output(command, env=env, text=True)
    shutil.rmtree(tmp_path)
    found = [json.loads(line.partition(" ")[2]) for line in printed.splitlines()]
    assert [each for each in found if each[0] in command] == []


@pytest.mark.parametrize("name", [*FROM_SOURCE, "bitsandbytes"])
def test_nor_is_one_accused_from_its_files(vendor, name):
    wheel, libraries = vendor(pin_of(name) if name in FROM_SOURCE else BITSANDBYTES, AMD64)
    assert linking.problems(wheel, libraries, {}) == []
    if name not in ("torch", "triton"):
        torch, of_torch = vendor(pin_of("torch"), AMD64)
        assert linking.problems(wheel, libraries, {torch: of_torch}) == []


def test_torchs_own_wheel_is_refused_once_its_libraries_have_no_rpath(vendor):
    wheel, libraries = vendor(pin_of("torch"), AMD64)
    bare = [
        replace(each, linkage=replace(each.linkage, search_path=[], passes_search_path_on=False))
        if each.linkage and each.path.startswith("torch/lib/")
        else each
        for each in libraries
    ]
    found = {(each.path, each.missing) for each in linking.problems(wheel, bare, {})}
    assert ("torch/lib/libtorch_python.so", "libtorch_cpu.so") in found


def test_a_wheel_of_alternatives_runs_where_some_have_code(vendor):
    shown = kiln_json("inspect", vendor(BITSANDBYTES, AMD64)[0], "--gpu", "mi355x")["gpu"]
    assert (shown["runs"], shown["libraries_with_code"]) == (True, "some")


def test_a_system_image_with_nvidias_stub_for_aarch64_passes(build, run_in, tmp_path):
    runtime = {"python_packages": ["nvidia-cutlass-dsl-libs-cu13==4.7.1"]}
    stack = {"name": "stub", "variants": {"cpu": {"toolchain": "debian-cpu"}}, "runtime": runtime}
    built = build(write(tmp_path, {"kiln.yaml": json.dumps(stack)}), "bake", "--target", "system")
    stubs = run_in(built.image, "find", "/opt/venv", "-path", "*/stubs/aarch64*/*.so")
    assert "libcute_dsl_runtime.so" in stubs
