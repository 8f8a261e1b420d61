"""What the `release` and `vllm` stacks plan."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import production
import pytest
import yaml
from support import ROOT, kiln, python_project, write

from kiln import resources
from kiln.plan.planner import Request, make_plan
from kiln.stack.load import load
from kiln.stack.lock import Lock

TORCH = {"torch", "torchvision", "torchaudio"}
COMPONENTS = {
    "cpu": TORCH,
    "cuda": {*TORCH, "triton", "flash-attn", "flashinfer", *production.OPTIONS},
    "rocm": {
        *TORCH,
        "triton",
        "triton-kernels",
        "amdsmi",
        "flash-attn",
        "aiter",
        "mori",
        "ucx",
        "nixl",
    },
}
FORK = """
extends: vllm
name: ourllm
variants:
  rocm: {gpu_archs: [gfx942, gfx950]}
components:
  aiter: {source: {ref: v0.1.24}, patches+: [patches/aiter.patch]}
  torchaudio: {source: {wheel: torchaudio==2.11.0, index: ours}}
engine:
  source: {path: .}
"""


@pytest.mark.parametrize(("stack", "variant", "platform"), production.BUILDS)
def test_every_variant_plans_its_components(stack, variant, platform):
    plan = production.plan(stack, variant, platform)
    absent = {"lmcache"} if platform == "linux/arm64" else set()
    assert set(plan.steps["base"].wheels) == COMPONENTS[re.match("[a-z]+", variant)[0]] - absent
    assert plan.steps["runtime"].entrypoint == ("vllm" if stack == "vllm" else "ember", "serve")
    assert "22.04" in plan.steps["toolchain"].image.name


def test_both_stacks_share_their_bases_and_ubuntus_share_their_wheels():
    def keys(stack, variant):
        return production.plan(stack, variant).steps["base"].wheels

    assert keys("release", "rocm") == keys("vllm", "rocm")
    assert keys("release", "cuda") == keys("vllm", "cuda13.0.3-ubuntu22.04")


def test_each_platform_has_its_own_gpus():
    def gpus(*selection):
        return " ".join(production.plan("release", *selection).gpu_archs)

    assert gpus("cuda") == "7.5 8.0 8.6 8.9 9.0 10.0 12.0"
    assert gpus("cuda", "linux/arm64") == "8.0 8.7 8.9 9.0 10.0 11.0 12.0"
    assert gpus("cuda12.9.1-ubuntu24.04", "linux/arm64") == "8.0 8.7 8.9 9.0 10.0 12.0"


def test_a_list_of_gpus_that_skips_components_needs_no_other_lock():
    loaded = load("vllm", ROOT)
    full, few = (make_plan(loaded, Lock(), Request("rocm", gpus), {}) for gpus in (None, "gfx1100"))
    assert few.skipped.keys() == {"aiter", "flash-attn", "mori"}
    assert set(few.unlocked) <= set(full.unlocked)
    assert few.steps["system"].key == full.steps["system"].key


def test_only_the_recipes_that_download_have_a_network():
    steps = production.plan("vllm", "rocm").build_steps
    assert {step.name for step in steps if step.network} == {"torch", "triton", "nixl"}


@pytest.mark.parametrize("image", ["base", "runtime"])
@pytest.mark.parametrize("variant", COMPONENTS)
def test_torch_and_its_libraries_must_import_in_the_image(variant, image):
    imports = production.plan("release", variant).steps[image].imports
    assert {name: imports[name] for name in TORCH} == {name: (name,) for name in TORCH}


def test_only_torch_and_its_two_libraries_get_gcc_13():
    plan = production.plan("vllm", "rocm")
    with_13 = {
        step.name: (step.env.get("CC"), step.env.get("CXX"))
        for step in plan.build_steps
        if any("g++-13" in layer.packages for layer in step.image.layers)
    }
    assert with_13 == dict.fromkeys(TORCH, ("gcc-13", "g++-13"))
    # The other steps import torch too, which takes that compiler's run-time libraries.
    assert {"libgcc-s1", "libstdc++6"} <= {*plan.steps["toolchain"].image.layers[-1].packages}


@pytest.mark.parametrize(("variant", "forced"), [("rocm", "1"), ("cuda", "1"), ("cpu", None)])
def test_torchvision_compiles_gpu_operators_on_a_builder_without_a_gpu(variant, forced):
    assert production.plan("release", variant).steps["torchvision"].env.get("FORCE_CUDA") == forced


def run_recipe(folder, variant, name, setup_py, jobs):
    """Runs a recipe's command on a setup.py that prints JSON."""
    step = production.plan("release", variant).steps[name]
    if setup_py:
        write(folder, {"setup.py": setup_py})
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    env = step.env | {"PATH": path, "KILN_JOBS": str(jobs), "KILN_OUT": "out"}
    env["KILN_BACKEND"] = variant
    return json.loads(subprocess.check_output(["sh", "-ec", step.command], cwd=folder, env=env))


def test_mori_gets_the_list_of_gpus_and_the_budgets_jobs(tmp_path):
    setup_py = """
        import json, os
        print(json.dumps([os.environ["MORI_GPU_ARCHS"], "-j", f"{os.cpu_count()}"]))
        """
    assert run_recipe(tmp_path, "rocm", "mori", setup_py, 998) == ["gfx942;gfx950", "-j", "998"]
    # After a memory kill, the command runs again in the same folder with half the jobs.
    assert run_recipe(tmp_path, "rocm", "mori", None, 499)[2] == "499"


@pytest.mark.parametrize(("variant", "kept"), [("cuda", []), ("rocm", ["-std=c++17"])])
def test_flash_attn_keeps_its_cxx_standard_only_for_rocm(tmp_path, variant, kept):
    setup_py = """
        import json
        print(json.dumps([["-O3", "-std=c++17"], ["-O3","-std=c++17",
            "-DX"]]))
        """
    flags = run_recipe(tmp_path, variant, "flash-attn", setup_py, 1)
    assert flags == [["-O3", *kept], ["-O3", *kept, "-DX"]]


@pytest.mark.parametrize("variant", COMPONENTS)
def test_torch_has_one_threading_model_and_offline_nothing_to_download(variant):
    plan = production.plan("release", variant)
    torch = plan.steps["torch"]
    for image in (torch.image, plan.steps["system"].image):
        blas = [name for layer in image.layers for name in layer.packages if "openblas" in name]
        assert blas
        assert all("openmp" in name for name in blas)
    assert torch.network or torch.env["USE_NNPACK"] == "0"


@pytest.mark.parametrize(("failures", "code"), [(3, 0), (4, 1)])
@pytest.mark.parametrize("toolchain", ["amd-rocm", "ubuntu-cpu"])
def test_a_ppa_is_asked_for_four_times(tmp_path, toolchain, failures, code):
    (script,) = yaml.safe_load((resources.TOOLCHAINS / f"{toolchain}.yaml").read_text())[
        "before_packages"
    ]
    programs = dict.fromkeys(("apt-get", "grep", "rm", "sleep"), "true")
    programs["add-apt-repository"] = f"echo >> tries; [ $(/usr/bin/wc -l < tries) -gt {failures} ]"
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    done = subprocess.run(["/bin/sh", "-ec", script], cwd=tmp_path, env={"PATH": str(tmp_path)})
    assert (done.returncode, (tmp_path / "tries").read_text()) == (code, "\n" * 4)


def test_a_fork_takes_ten_lines_and_its_python_edits_compile_nothing(tmp_path):
    files = {"kiln.yaml": FORK, "patches/aiter.patch": "", "csrc/a.cu": "", "vllm/model.py": ""}
    files["requirements/rocm.txt"] = "torch"
    write(tmp_path, files | python_project("vllm", folder="."))

    def keys():
        steps = make_plan(load(None, tmp_path), Lock(), Request("rocm"), {}).steps
        return steps["kernels"].key, steps["engine"].raw.key, steps["engine"].key

    first = keys()
    write(tmp_path, {"vllm/model.py": "edited"})
    assert [a == b for a, b in zip(first, keys(), strict=True)] == [True, True, False]
    write(tmp_path, {"csrc/a.cu": "edited"})
    assert keys()[0] != first[0]


def test_the_default_build_first_says_how_long_it_takes():
    first = kiln("build", "rocm", "--locked", code=2).stderr.splitlines()[0]
    assert "six hours" in first
    assert "--stack debian" in first


def test_the_docs_table_has_every_recipe():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/production.md").read_text())
    assert set(re.findall("`(.*?)`", " ".join(rows))) >= resources.shipped(resources.RECIPES).keys()
