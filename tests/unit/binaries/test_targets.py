"""Which GPU runs which code, and which code meets which request."""

import pytest

from kiln.binaries import archs
from kiln.binaries.library import Code, Library, gpu_gaps


@pytest.mark.parametrize(
    ("code", "runs_on", "not_on"),
    [
        ("sm_80", "a100 a10 l4", "t4 h100 orin"),
        ("sm_86", "a10 rtx4090", "a100"),
        ("sm_87", "orin", "l4"),
        ("sm_90a", "h100 sm_90a", "b200"),
        ("sm_100", "b200 b300", "sm_101 thor sm_120"),
        ("sm_100a", "b200", "b300"),
        ("sm_100f", "b200 b300", "thor sm_120"),
        ("sm_103f", "b300", "b200"),
        ("sm_120f", "RTX-5090 gb10", "b200"),
        ("compute_80", "a100 orin h100 12.0", "t4 mi300x"),
        ("compute_90a", "h100", "b200"),
        ("compute_100f", "b200 b300", "sm_120"),
        ("gfx942", "mi300x gfx942:xnack+", "mi355x mi250 h100"),
        ("gfx90a:xnack-", "mi250 gfx90a", "gfx90a:xnack+"),
        ("gfx90a:xnack+", "gfx90a:xnack+", "mi250 gfx90a"),
        ("gfx942:sramecc-", "gfx942", "mi300x"),
        ("gfx1100", "w7900", "gfx1101 gfx1151"),
        ("gfx11-generic", "gfx1100 gfx1151", "gfx1200 gfx1030"),
        ("gfx9-generic", "gfx906", "mi100 mi250 mi300x"),
        ("gfx9-4-generic:xnack-", "mi300x mi355x", "gfx950:xnack+"),
        ("amdgcnspirv", "mi300x gfx1201", "h100"),
    ],
)
def test_the_vendors_rules(code, runs_on, not_on):
    gpus = [*runs_on.split(), *not_on.split()]
    assert [gpu for gpu in gpus if archs.runs(code, archs.gpu_named(gpu))] == runs_on.split()


def test_a_gpu_loads_its_own_machine_code_before_older_code_or_ptx():
    held = ["sm_80", "sm_86", "compute_89", "gfx11-generic", "gfx1100"]
    loaded = [archs.best_for(gpu, held) for gpu in ("sm_89", "sm_90", "sm_75", "gfx1100")]
    assert loaded == ["sm_86", "compute_89", None, "gfx1100"]


@pytest.mark.parametrize(
    ("asked", "held", "missing"),
    [
        ("8.0 8.6", "sm_80 compute_80", "sm_86"),
        ("9.0", "sm_90a", ""),
        ("9.0a", "sm_90", "sm_90a"),
        ("10.0+PTX", "sm_100", "compute_100"),
        ("10.0+PTX", "compute_100", "sm_100"),
        ("gfx90a gfx1151", "gfx90a:xnack- gfx11-generic", ""),
        ("gfx90a:xnack+", "gfx90a", ""),
        ("gfx90a", "gfx90a:xnack+ amdgcnspirv", "gfx90a"),
    ],
)
def test_a_request_is_met_only_by_code_for_that_gpu(asked, held, missing):
    assert archs.lacking(asked.split(), held.split()) == missing.split()


def library(path, held, machine="x86_64"):
    return Library(path, 1, machine, gpu_code=dict.fromkeys(held.split(), Code(1, 1)))


def test_a_loose_cubin_meets_its_family_and_the_other_vendors_is_data():
    assert list(gpu_gaps([library("k.cubin", "sm_100", None)], ["10.0f"], {})) == []
    assert list(gpu_gaps([library("k.ptx", "compute_80", None)], ["gfx942"], {})) == []


def test_loose_code_objects_count_together_and_libraries_alone():
    loose = [library("a.co", "gfx942", None), library("b.co", "gfx950", None)]
    found = [*loose, library("x/one.so", "gfx942"), library("cpu.so", "")]
    asked = ["gfx942", "gfx950"]
    assert list(gpu_gaps(found, asked, {})) == ["x/one.so lacks gfx950: it holds gfx942"]
    assert list(gpu_gaps(found, asked, {"*/one.so": ["gfx950"]})) == []
    assert list(gpu_gaps(loose, ["gfx90a"], {"a.co": ["gfx90a"]})) == [
        "a.co and 1 more code objects lacks gfx90a: it holds gfx942 gfx950"
    ]
