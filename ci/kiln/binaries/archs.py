"""GPU architecture lists: one spelling, one order, and the forms that build systems read."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Literal

Backend = Literal["cpu", "cuda", "rocm"]

_AMD = re.compile(
    r"gfx(?:[0-9]{1,3}[0-9a-f]{2}|[0-9]+(?:-[0-9]+)?-generic)(?::(?:sramecc|xnack)[+-])*"
)
_NVIDIA = re.compile(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])([af]?)(\+ptx)?")
_PTX = "+PTX"


def split(text: str | Iterable[str]) -> list[str]:
    joined = text if isinstance(text, str) else " ".join(text)
    return [word for word in re.split(r"[\s;,]+", joined) if word]


def canonical(arch: str) -> str:
    lower = arch.lower()
    if _AMD.fullmatch(lower):
        name, *features = lower.split(":")
        return ":".join([name, *sorted(set(features))])
    if match := _NVIDIA.fullmatch(lower):
        return f"{match[1]}.{match[2]}{match[3]}{_PTX if match[4] else ''}"
    raise ValueError(
        f'"{arch}" is not a GPU architecture\n'
        "Write AMD's as gfx942 or gfx90a:xnack+, and NVIDIA's as 8.0, 9.0a or 10.0+PTX."
    )


def normalise(text: str | Iterable[str]) -> tuple[str, ...]:
    archs = {canonical(word) for word in split(text)}
    # 9.0+PTX asks for the machine code of 9.0 too.
    archs -= {arch.removesuffix(_PTX) for arch in archs if arch.endswith(_PTX)}
    return tuple(sorted(archs, key=lambda arch: (len(processor(arch).rstrip("af")), arch)))


def by_backend(archs: Iterable[str]) -> dict[str, list[str]]:
    """Splits a list that may hold both makers' GPUs."""
    found: dict[str, list[str]] = {}
    for arch in archs:
        found.setdefault("rocm" if _AMD.fullmatch(arch) else "cuda", []).append(arch)
    return found


def processor(arch: str) -> str:
    """The architecture without the options that any compiler for it accepts."""
    return arch.removesuffix(_PTX).partition(":")[0]


def supported(archs: Sequence[str], patterns: Sequence[str]) -> tuple[str, ...]:
    """Those that match a pattern. One whose processor alone matches loses its PTX."""

    def matches(arch: str) -> bool:
        return any(fnmatchcase(arch, pattern) for pattern in patterns)

    kept = [arch for arch in archs if matches(arch) or matches(processor(arch))]
    return tuple(arch if matches(arch) else arch.removesuffix(_PTX) for arch in kept)


def environment(backend: Backend, archs: Sequence[str]) -> dict[str, str]:
    """The variables that keep build systems from asking the build host's GPU instead."""
    listing = ";".join(archs)
    env = {"KILN_BACKEND": backend, "KILN_GPU_ARCHS": listing}
    if backend == "rocm":
        names = ("PYTORCH_ROCM_ARCH", "GPU_ARCHS", "GPU_TARGETS", "AMDGPU_TARGETS")
        env |= dict.fromkeys(names, listing)
        env["HCC_AMDGPU_TARGET"] = ",".join(archs)
    if backend == "cuda":
        env["TORCH_CUDA_ARCH_LIST"] = listing
        env["CUDAARCHS"] = ";".join(
            processor(arch).replace(".", "") + ("" if arch.endswith(_PTX) else "-real")
            for arch in archs
        )
    return env


def compiler_flags(backend: Backend, archs: Sequence[str]) -> list[str]:
    """What tells nvcc, or HIP's clang, to compile for these."""
    if backend == "rocm":
        return [f"--offload-arch={arch}" for arch in archs]
    flags = []
    for arch in archs:
        number = processor(arch).replace(".", "")
        for kind in ("sm", "compute") if arch.endswith(_PTX) else ("sm",):
            flags.append(f"-gencode=arch=compute_{number},code={kind}_{number}")
    return flags
