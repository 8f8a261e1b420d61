"""What the `release` and `vllm` stacks plan."""

import re

import production
import pytest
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


def test_a_fork_takes_ten_lines_and_its_python_edits_compile_nothing(tmp_path):
    files = {"kiln.yaml": FORK, "patches/aiter.patch": "", "csrc/a.cu": "", "vllm/model.py": ""}
    files["requirements/rocm.txt"] = "torch"
    write(tmp_path, files | python_project("vllm", folder="."))

    def keys():
        steps = make_plan(load(None, tmp_path), Lock(), Request("rocm"), {}).steps
        return steps["kernels"].key, steps["engine"].unstamped.key, steps["engine"].key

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
