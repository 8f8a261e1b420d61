"""The shipped stack, with real sources and real compilers."""

import json
import re
import zipfile

import numpy as np
import pytest
from gpu_code import amd_bundles, nvidia_targets

RUN_KERNELS = """
import json, sys, torch
from ember import kernels
x, weight = (torch.tensor(values) for values in json.loads(sys.argv[1]))
print(json.dumps([kernels.rms_norm(x, weight, 1e-5).tolist(), kernels.silu_and_mul(x).tolist()]))
"""
CALL_AMDSMI = """
import amdsmi, ctypes, importlib.metadata
status = amdsmi.amdsmi_status_code_to_string(ctypes.c_uint32(0))
print(importlib.metadata.version("amdsmi"), status)
"""
# `make test-dagger` builds this variant once, through the module, and compares it with Bake's.
ON_EITHER = pytest.mark.parametrize(
    "builder", ["bake", pytest.param("dagger", marks=[pytest.mark.dagger, pytest.mark.proof])]
)


def library(built, name):
    with zipfile.ZipFile(built.wheel("engine")) as wheel:
        return wheel.read(f"ember/lib/libember_{name}.so")


def compiled(built, step, language):
    counts = built.step(step)["sccache"]
    return sum(sum(counts[name].values()) for name in counts if name.startswith(language))


def test_cpu_kernels_in_the_image_match_numpy(debian, run_in):
    random = np.random.default_rng(7)
    x = random.normal(0, 3, (5, 134)).astype(np.float32)
    weight = random.normal(1, 0.2, 134).astype(np.float32)
    inputs = json.dumps([x.tolist(), weight.tolist()])
    norm, silu = json.loads(run_in(debian("cpu").image, "python", "-c", RUN_KERNELS, inputs))

    x = x.astype(np.float64)
    gate, up = np.split(x, 2, axis=1)
    expected = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(norm, expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(silu, gate / (1 + np.exp(-gate)) * up, rtol=1e-5, atol=1e-6)


def test_a_base_component_compiles_through_sccache_and_the_engine_needs_it(debian):
    built = debian("cpu")
    assert compiled(built, "msgspec", "C/C++") >= 1
    assert any(p.startswith("msgspec==") for p in built.step("engine")["python_packages"])


@ON_EITHER
def test_every_hip_source_holds_every_requested_target(debian, builder):
    built = debian("rocm", builder)
    bundles = amd_bundles(library(built, "rocm"))
    assert len(bundles) >= 2
    assert bundles == [{"gfx90a", "gfx942", "gfx1100"}] * len(bundles)
    assert compiled(built, "kernels", "HIP") >= len(bundles)
    assert built.receipt["gpu_code"]["engine"] == dict.fromkeys(bundles[0], len(bundles))


@ON_EITHER
def test_the_rocm_build_has_no_warning_and_each_wheel_works_in_its_images(debian, builder, run_in):
    built = debian("rocm", builder)
    assert re.findall(r"(?im)^.*\bwarning\b.*", built.log) == []
    wheels = {wheel["step"]: wheel["filename"].split("-")[0] for wheel in built.receipt["wheels"]}
    assert wheels == {"amdsmi": "amdsmi", "msgspec": "msgspec", "engine": "ember"}
    # ember shares the HIP runtime and OpenMP with torch.
    with zipfile.ZipFile(built.wheel("engine")) as wheel:
        assert [name for name in wheel.namelist() if ".libs/" in name] == []
    assert "-manylinux_" in built.wheel("engine").name
    for module in wheels.values():
        run_in(built.image, "python", "-Werror", "-c", f"import {module}")
    found = run_in(built.receipt["images"]["base"]["loaded"], "python", "-c", CALL_AMDSMI)
    assert re.fullmatch(r"6\.1\.2\+rocm57\.k\w{8} RSMI_STATUS_SUCCESS.*\n", found)
    assert "gfx942" in run_in(built.image, "ember", "info")


@pytest.mark.proof
@pytest.mark.dagger
def test_both_builders_give_the_same_rocm_wheels(debian):
    assert debian("rocm", "bake").hashes == debian("rocm", "dagger").hashes


@pytest.mark.proof
def test_the_cuda_variant_holds_every_requested_target(debian, builder):
    built = debian("cuda", builder)
    assert nvidia_targets(library(built, "cuda")) == {"sm_80", "sm_90", "sm_100", "compute_100"}
    assert compiled(built, "kernels", "CUDA") >= 2


@pytest.mark.proof
@pytest.mark.dagger
def test_both_builders_give_the_same_cuda_wheels(debian):
    assert debian("cuda", "bake").hashes == debian("cuda", "dagger").hashes
