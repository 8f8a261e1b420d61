"""Runs in the image: each component loads as far as it can without a GPU."""

import importlib
import io
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
assert total.item() == 3, total
dist.destroy_process_group()
"""


def has_gpu_kernel(operator: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CUDA"))


def test_torch_is_for_rocm_and_has_its_hip_kernels() -> None:
    assert torch.version.hip.startswith("6.4.")
    assert torch._C._cuda_getArchFlags() == "gfx942"
    assert all(map(has_gpu_kernel, ("aten::add.out", "aten::mm.out", "aten::sort.values_stable")))


def test_two_processes_reduce_over_gloo() -> None:
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, "-c", ALL_REDUCE], env={**env, "RANK": rank})
        for rank in "01"
    ]
    assert [rank.wait(600) for rank in ranks] == [0, 0]


def test_torchvision_has_its_hip_operators() -> None:
    from torchvision import ops

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    assert ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5).tolist() == [0, 2]
    assert all(map(has_gpu_kernel, ("torchvision::nms", "torchvision::roi_align")))


def test_torchvision_reads_png_and_webp() -> None:
    from PIL import Image
    from torchvision.io import decode_image

    for kind in ("png", "webp"):
        saved = io.BytesIO()
        Image.new("RGB", (2, 2), (10, 20, 30)).save(saved, kind, lossless=True)
        pixels = decode_image(torch.tensor(list(saved.getvalue()), dtype=torch.uint8))
        assert pixels[:, 0, 0].tolist() == [10, 20, 30]


def test_torchaudio_runs_a_native_operator() -> None:
    from torchaudio import functional

    heard = torch.eye(3)[[1, 0, 2]].log_softmax(-1)[None]
    path, _ = functional.forced_align(heard, torch.tensor([[1, 2]], dtype=torch.int32))
    assert path.tolist() == [[1, 0, 2]]


def test_triton_compiles_for_gfx942() -> None:
    @triton.jit
    def clear(pointer):  # type: ignore[no-untyped-def]
        triton.language.store(pointer, 0.0)

    source = triton.compiler.ASTSource(clear, {"pointer": "*fp32"})
    assert "gfx942" in triton.compile(source, GPUTarget("hip", "gfx942", 64)).asm["amdgcn"]


def test_flash_attn_loads_its_composable_kernel_back_end() -> None:
    from flash_attn import flash_attn_interface

    back_end = flash_attn_interface.flash_attn_gpu
    assert back_end.__name__ == "flash_attn_2_cuda"
    assert all(callable(getattr(back_end, name)) for name in ("fwd", "bwd", "fwd_kvcache"))


@pytest.mark.parametrize("name", os.environ["AITER_MODULES"].split())
def test_aiter_loads_a_module_that_its_wheel_holds(name: str) -> None:
    assert f"aiter/jit/{name}.so" in map(str, metadata.files("amd-aiter") or ())
    module = importlib.import_module(f"aiter.jit.{name}")
    assert any(callable(each) for each in vars(module).values())
