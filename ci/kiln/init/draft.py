"""Writes a first stack, for a person to read and change."""

import json
import re
from collections.abc import Iterable, Sequence

from packaging.requirements import Requirement

from kiln import resources
from kiln.binaries import archs
from kiln.init.survey import Survey
from kiln.sources.switches import CUDA_LIBRARIES
from kiln.stack import document

SCHEMA = ".kiln/schema.json"
_GPU_ARCHS = {"rocm": "gfx90a gfx942 gfx1100", "cuda": "8.0 9.0+PTX"}
# The first torch whose wheel on PyPI is for the CUDA of debian-cuda.
_TORCH = "2.11.0"
_CUDA_RUNTIME = """\
      runtime:
        python_packages: ["cuda-toolkit[{libraries}]==13.0.*"]
        setup: ln -s /opt/venv/lib/python3*/site-packages/nvidia/cu13 /usr/local/cuda
        env: {{LD_LIBRARY_PATH: /usr/local/cuda/lib}}"""
_HIP_BUILD = """\
  when:
    rocm:
      # CMake reads this list from no variable.
      build: >-
        CMAKE_ARGS="$CMAKE_ARGS -DCMAKE_HIP_ARCHITECTURES=$KILN_GPU_ARCHS"
        python -m build --wheel --no-isolation --outdir "$KILN_OUT\""""


def draft(
    found: Survey, backends: Sequence[str], gpu_archs: dict[str, str], pythons: Sequence[str] = ()
) -> str:
    lines = [f"# yaml-language-server: $schema={SCHEMA}", f"name: {_stack_name(found.name)}"]
    lines += ["", "variants:"]
    for backend in backends:
        listed = gpu_archs.get(backend) or _GPU_ARCHS.get(backend, "")
        lines += [f"  {backend}:", _toolchain(backend, found, listed.split(), bool(pythons))]
        if pythons and backend != "rocm":
            lines.append(f"    pythons: {_list(pythons)}")
        if listed:
            lines.append(f"    gpu_archs: {listed}")
    if found.needs_torch:
        lines += ["", "components:", "  torch:", "    recipe: torch", *_torch(found, backends)]
    lines += ["", "engine:", "  source:", "    path: ."]
    if found.hidden_sources:
        lines.append("    # Each ! brings back sources of this release that its .gitignore hides.")
    left_out = [f"/{found.tests}"] * bool(found.tests)
    if exclude := [*left_out, *map(json.dumps, found.hidden_sources)]:
        lines.append(f"    exclude: [{', '.join(exclude)}]")
    if found.verbatim:
        lines.append("    # The build only copies these, so editing one compiles nothing.")
        lines.append(f"    verbatim: {_list(found.verbatim)}")
    if found.tests and found.test_packages:
        lines.append(f"  provides: {_stack_name(found.name)}  # Its tests never get a public copy.")
    if found.crates:
        lines += ["  conda_environments: {rust: rust}", f"  crates: {_list(found.crates)}"]
    if found.gpu.has_kernels and {*backends} != {"cpu"}:
        lines.append('  gpu_libraries: ["*.so*"]  # A build that falls back to the CPU fails.')
        if found.gpu.fixes_archs:
            lines.append("  force_gpu_archs: true  # Its build script has a list of its own.")
    if switches := found.gpu.switches_for(backends):
        lines.append("  # The project has switches of its own, and may need one:")
        lines += [f"  # {line}" for line in switches]
    lines += ["  needs: [torch]"] * found.needs_torch
    if tools := found.build_tools:
        lines.append(f"  python_packages: {_list(tools)}")
    if found.dynamic_dependencies and not found.requirements_file:
        lines.append("  dynamic_dependencies: true  # The image also gets what its wheel requires.")
    if found.requirements_file:
        lines += ["  # What the image needs to run it.", "  runtime:"]
        lines.append(f"    requirements: {found.requirements_file}")
    if found.uses_cmake and "rocm" in backends:
        lines.append(_HIP_BUILD)
    if tests := found.tests:
        to_test = _from_index(found.test_packages, found)
        to_test += ["pytest"] * all(each.name != "pytest" for each in found.test_packages)
        lines += [
            "",
            "tests:",
            f"  files: {_list([tests, *found.test_settings])}",
            f"  python_packages: {_list(to_test)}",
            "  areas:",
        ]
        lines.append(f"    all: {{command: pytest {tests}}}")
    return "\n".join(lines) + "\n"


def _stack_name(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))[:64].strip("-") or "project"


def _from_index(requirements: Iterable[Requirement], found: Survey) -> list[str]:
    usable = (r for r in requirements if not (r.url or (found.needs_torch and r.name == "torch")))
    return list(dict.fromkeys(map(str, usable)))


def _toolchain(backend: str, found: Survey, gpu_archs: Sequence[str], is_portable: bool) -> str:
    needs_amd = found.needs_torch or found.gpu.needs_rocm_libraries
    if backend == "rocm" and (needs_amd or not _debian_compiles(gpu_archs)):
        return "    toolchain: amd-rocm"
    if backend == "rocm":
        return "    toolchain: debian-rocm  # ROCm 5.7; or amd-rocm, on AMD's image of ROCm 7.2"
    name = f"manylinux-{backend}"
    name = name if is_portable else f"debian-{backend}  # or {name}, for wheels that run anywhere"
    libraries, extras = found.gpu.cuda_libraries, found.gpu.cuda_headers
    # torch brings CUDA's libraries, and loads them.
    extras = (
        [e for e in extras if e not in CUDA_LIBRARIES] if found.needs_torch else libraries + extras
    )
    if backend == "cpu" or (found.needs_torch and not extras):
        return f"    toolchain: {name}"
    lines = ["    toolchain:", f"      extends: {name}"]
    if extras:
        lines.append(f'      python_packages: ["cuda-toolkit[{",".join(extras)}]==13.0.*"]')
    if found.needs_torch:
        return "\n".join(lines)
    return "\n".join([*lines, _CUDA_RUNTIME.format(libraries=",".join([*libraries, "cudart"]))])


def _debian_compiles(gpu_archs: Sequence[str]) -> bool:
    known = document.read(resources.TOOLCHAINS / "debian-rocm.yaml").find("gpu_archs").plain()
    return all(archs.processor(arch) in known for arch in gpu_archs)


def _torch(found: Survey, backends: Sequence[str]) -> list[str]:
    wheel = f"source: {{wheel: {json.dumps(f'torch=={found.torch_version or _TORCH}')}}}"
    if "rocm" not in backends:
        return [f"    {wheel}"]
    lines = ["    # For ROCm it is compiled, which takes hours. A `wheel` source avoids that."]
    if others := [backend for backend in backends if backend != "rocm"]:
        lines += ["    when:", *(f"      {backend}: {{{wheel}}}" for backend in others)]
    return lines


def _list(texts: Iterable[str]) -> str:
    return f"[{', '.join(t if re.fullmatch(r'[a-z0-9.-]+', t) else json.dumps(t) for t in texts)}]"
