"""The shipped recipes of torch's extensions, compiled for CUDA against a prebuilt torch.

Each is cut to sm_90 and a few files. PyPI has no source release of torchvision or torchaudio, so
those are Debian 13's, which are older than the recipes' own refs.
"""

import shutil
from pathlib import Path

import debian_sources
import pytest
from support import write

pytestmark = pytest.mark.proof

# A last step replaces the image, which would hold 5 GB of NVIDIA's libraries.
# Without a `runtime` of its own, each component shares the one layer that has those.
STACK = """
name: extensions
variants:
  cuda:
    toolchain: {{extends: debian-cuda, python_packages: [setuptools<80]}}
    gpu_archs: 9.0
components:
  torch: {{recipe: torch, source: {{wheel: torch=={torch}}}}}
  loaded:
    source: {{path: check}}
    needs: [{name}]
    python_packages: [einops]
    build: python check.py && install -D check.py "$KILN_OUT/opt/loaded/check.py"
    prefix: /opt/loaded
"""
FLASH_ATTN = """
  flash-attn:
    recipe: flash-attn
    patches+: [flash-attn-small.patch, flash-attn-forward.patch]
    runtime: null
"""
TORCHVISION = """
  torchvision:
    recipe: torchvision
    source:
      path: pytorch-vision
      # Of the operators, only nms is left. Of the image codecs, only giflib's C files.
      exclude:
        ["/torchvision/csrc/*/**/*.cpp", "*.cu", "!**/ops/nms.cpp", "!**/ops/c*/nms_kernel.*"]
    runtime: null
"""
TORCHAUDIO = """
  torchaudio:
    recipe: torchaudio
    source: {path: pytorch-audio}
    # CMake looks for each of NVIDIA's libraries under a name that their wheels lack.
    setup: cd /usr/local/cuda/lib && for f in *.so.*; do ln -sf "$f" "${f%%.so.*}.so"; done
    env:
      {BUILD_ALIGN: "0", BUILD_CUDA_CTC_DECODER: "0", BUILD_RIR: "0", BUILD_RNNT: "0",
       BUILD_SOX: "0", USE_FFMPEG: "0"}
"""


@pytest.fixture
def compiled(build, tmp_path):
    """Builds one component, runs Python code beside it, and returns its counts of GPU code."""

    def run(name, component, check, torch="2.13.0"):
        shutil.copytree(Path(__file__).with_name("patches"), tmp_path, dirs_exist_ok=True)
        stack = STACK.format(torch=torch, name=name) + component
        write(tmp_path, {"kiln.yaml": stack, "check/check.py": check})
        built = build(tmp_path, "bake", "--target", "loaded", variant="cuda")
        step = built.step(name)
        print(name, torch, step["seconds"], step["sccache"])
        assert step["network"] == "off"
        return built.receipt["gpu_code"][name]

    return run


@pytest.mark.parametrize("torch", ["2.13.0", "2.14.0"])
def test_flash_attn_compiles_and_imports(compiled, torch):
    check = "import flash_attn; assert flash_attn.flash_attn_interface.flash_attn_gpu.fwd"
    assert compiled("flash-attn", FLASH_ATTN, check, torch) == {"sm_90": 2}


def test_torchvision_compiles_its_gpu_operators_without_a_gpu(compiled, tmp_path):
    debian_sources.unpack("pytorch-vision", tmp_path)
    # The package's own import needs the operators that were left out.
    check = """
        from importlib import metadata
        import torch
        library = metadata.distribution("torchvision").locate_file("torchvision/_C.so")
        torch.ops.load_library(library)
        boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]])
        kept = torch.ops.torchvision.nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5)
        assert kept.tolist() == [1, 2]
        assert torch._C._dispatch_has_kernel_for_dispatch_key("torchvision::nms", "CUDA")
        """
    assert compiled("torchvision", TORCHVISION, check) == {"sm_90": 1}


def test_torchaudio_compiles_and_filters(compiled, tmp_path):
    debian_sources.unpack("pytorch-audio", tmp_path)
    check = """
        import torch, torchaudio
        impulse, a, b = map(torch.tensor, ([1.0, 0, 0], [1.0, -0.5], [1.0, 0]))
        assert torch.ops.torchaudio._lfilter(impulse[None, None], a[None], b[None]).tolist() == [
            [[1.0, 0.5, 0.25]]
        ]
        """
    assert compiled("torchaudio", TORCHAUDIO, check) == {"sm_90": 1}
