import pytest
import torch

from ember import kernels, library
from ember.cases import Cases
from ember.cli import main
from ember.selftest import TOLERANCES, error_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
GPU = torch.device("cuda:0")


def test_kernels_run_on_the_callers_stream():
    x, weight, eps = Cases(torch.float32, GPU).rms_norm(8, 64).arguments
    kernels.rms_norm(x, weight, eps)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A graph records only what goes to the current stream.
        out = kernels.rms_norm(x, weight, eps)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(out, torch.rms_norm(x, (64,), weight, eps))


def test_offsets_past_32_bits():
    x = torch.empty(3, 2**31 + 64, dtype=torch.bfloat16, device=GPU)[:, :128].normal_()
    make = Cases(x.dtype, GPU)
    for case in (make.rms_norm(3, 128), make.silu_and_mul(3, 64)):
        assert error_of(case._replace(arguments=(x, *case.arguments[1:]))) <= TOLERANCES[x.dtype]


def test_selftest_says_when_the_gpu_is_not_a_target(monkeypatch, capsys):
    found = library.load("rocm" if torch.version.hip else "cuda")
    monkeypatch.setattr(found, "targets", ["sm_50"])
    kernels.library_for.cache_clear()
    assert main(["selftest"]) == 1
    assert f"this GPU is {kernels.architecture(GPU)}, but" in capsys.readouterr().err
