"""Writes a first stack, for a person to read and change."""

import json
import re
from collections.abc import Iterable, Sequence

from kiln import resources
from kiln.adopt.survey import Survey
from kiln.binaries import archs
from kiln.stack import document

SCHEMA = ".kiln/schema.json"
_GPU_ARCHS = {"rocm": "gfx90a gfx942 gfx1100", "cuda": "8.0 9.0+PTX"}
# The first whose wheel on PyPI is for the CUDA of debian-cuda.
_TORCH = "2.11.0"
_CUDA_RUNTIME = """\
    toolchain:
      extends: debian-cuda  # or nvidia-cuda-13.0.3, on NVIDIA's images with cuBLAS and cuDNN
      runtime:
        python_packages: ["nvidia-cuda-runtime==13.0.*"]
        env: {LD_LIBRARY_PATH: /opt/venv/lib/python3.13/site-packages/nvidia/cu13/lib}"""
_HIP_BUILD = """\
  when:
    rocm:
      # CMake reads this list from no variable.
      build: >-
        CMAKE_ARGS="$CMAKE_ARGS -DCMAKE_HIP_ARCHITECTURES=$KILN_GPU_ARCHS"
        python -m build --wheel --no-isolation --outdir "$KILN_OUT\""""


def stack_name(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))[:64].strip("-") or "project"


def draft(found: Survey, backends: Sequence[str], gpu_archs: dict[str, str]) -> str:
    lines = [f"# yaml-language-server: $schema={SCHEMA}", f"name: {stack_name(found.name)}"]
    lines += ["", "variants:"]
    for backend in backends:
        listed = gpu_archs.get(backend) or _GPU_ARCHS.get(backend, "")
        lines += [f"  {backend}:", _toolchain(backend, found, listed.split())]
        if listed:
            lines.append(f"    gpu_archs: {listed}")
    if found.needs_torch:
        lines += ["", "components:", "  torch:", "    recipe: torch", *_torch(found, backends)]
    lines += [
        "",
        "engine:",
        "  source: {path: .%s}" % (f", exclude: [/{found.tests}]" if found.tests else ""),
    ]
    lines += ["  needs: [torch]"] * found.needs_torch
    if tools := found.build_tools:
        lines.append(f"  python_packages: {_list(tools)}")
    usable = [each for each in found.dependencies if not each.url]
    to_run = [str(each) for each in usable if not (found.needs_torch and each.name == "torch")]
    if to_run or found.requirements_file:
        lines += ["  # What the image needs to run it.", "  runtime:"]
        lines += [f"    python_packages: {_list(to_run)}"] * bool(to_run)
        lines += [f"    requirements: {found.requirements_file}"] * bool(found.requirements_file)
    if found.uses_cmake and "rocm" in backends:
        lines.append(_HIP_BUILD)
    if tests := found.tests:
        lines += [
            "",
            "tests:",
            f"  files: {_list([tests, *found.test_settings])}",
            "  python_packages: [pytest]",
            "  areas:",
        ]
        lines.append(f"    all: {{command: pytest {tests}}}")
    return "\n".join(lines) + "\n"


def _toolchain(backend: str, found: Survey, gpu_archs: Sequence[str]) -> str:
    if backend == "rocm" and (found.needs_torch or not _debian_compiles(gpu_archs)):
        return "    toolchain: amd-rocm"
    if backend == "rocm":
        return "    toolchain: debian-rocm  # ROCm 5.7; or amd-rocm, on AMD's image of ROCm 7.2"
    # torch brings CUDA's libraries, and loads them.
    return (
        _CUDA_RUNTIME
        if backend == "cuda" and not found.needs_torch
        else f"    toolchain: debian-{backend}"
    )


def _debian_compiles(gpu_archs: Sequence[str]) -> bool:
    known = document.read(resources.TOOLCHAINS / "debian-rocm.yaml").find("gpu_archs").plain()
    return all(archs.processor(arch) in known for arch in gpu_archs)


def _torch(found: Survey, backends: Sequence[str]) -> list[str]:
    wheel = f"source: {{wheel: {json.dumps(f'torch=={found.torch_pin or _TORCH}')}}}"
    if "rocm" not in backends:
        return [f"    {wheel}"]
    lines = ["    # For ROCm it is compiled, which takes hours. A `wheel` source avoids that."]
    if others := [backend for backend in backends if backend != "rocm"]:
        lines += ["    when:", *(f"      {backend}: {{{wheel}}}" for backend in others)]
    return lines


def _list(texts: Iterable[str]) -> str:
    return f"[{', '.join(t if re.fullmatch(r'[a-z0-9.-]+', t) else json.dumps(t) for t in texts)}]"
