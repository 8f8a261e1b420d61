"""GPU architectures: the lists that users write, and the vendors' rules for what runs where.

An *arch* is an entry of a GPU list, such as 9.0+PTX. A *target* is what code was compiled for, such
as sm_90 or compute_90. A *GPU* is a device, such as sm_90 or gfx942:xnack-.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal

from kiln import resources
from kiln.errors import choices

Backend = Literal["cpu", "cuda", "rocm"]

_AMD = re.compile(
    r"gfx(?:[0-9]{1,3}[0-9a-f]{2}|[0-9]+(?:-[0-9]+)?-generic)(?::(?:sramecc|xnack)[+-])*"
)
_NVIDIA = re.compile(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])([af]?)(\+ptx)?")
_PTX = "+PTX"


_NVIDIA_TARGET = re.compile(r"(sm|compute)_([0-9]+)([af]?)")
# SPIR-V, which AMD's runtime compiles for whichever GPU it finds.
_PORTABLE = "amdgcnspirv"


@dataclass(frozen=True)
class Hardware:
    """The facts about particular GPUs in ci/stacks/hardware/gpus.yaml."""

    products: dict[str, str]
    tegra: list[int]
    amd_generic: dict[str, list[str]]
    amd_machines: dict[int, str]


@cache
def hardware() -> Hardware:
    import yaml

    return Hardware(**yaml.safe_load(resources.GPUS.read_bytes()))


def split(text: str | Iterable[str]) -> list[str]:
    joined = text if isinstance(text, str) else " ".join(text)
    return [word for word in re.split(r"[\s;,]+", joined) if word]


def normalise(text: str | Iterable[str]) -> tuple[str, ...]:
    archs = {_canonical(word) for word in split(text)}
    # 9.0+PTX asks for the machine code of 9.0 too.
    archs -= {arch.removesuffix(_PTX) for arch in archs if arch.endswith(_PTX)}
    return tuple(sorted(archs, key=lambda arch: (len(processor(arch).rstrip("af")), arch)))


def by_backend(archs: Iterable[str]) -> dict[str, list[str]]:
    """Split a list that may hold both vendors' GPUs."""
    found: dict[str, list[str]] = {}
    for arch in archs:
        found.setdefault("rocm" if _AMD.fullmatch(arch) else "cuda", []).append(arch)
    return found


def processor(arch: str) -> str:
    """The architecture without the options that any compiler for it accepts."""
    return arch.removesuffix(_PTX).partition(":")[0]


def supported(archs: Sequence[str], patterns: Sequence[str]) -> tuple[str, ...]:
    """The archs that match a pattern. If only its processor matches, an arch loses its +PTX."""

    def matches(arch: str) -> bool:
        return any(fnmatchcase(arch, pattern) for pattern in patterns)

    kept = [arch for arch in archs if matches(arch) or matches(processor(arch))]
    return tuple(arch if matches(arch) else arch.removesuffix(_PTX) for arch in kept)


def environment(backend: Backend, archs: Sequence[str]) -> dict[str, str]:
    """The variables that give build systems the GPU list, so that none queries the host's GPU."""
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
    """The flags that make nvcc, or HIP's clang, compile for these archs."""
    if backend == "rocm":
        return [f"--offload-arch={arch}" for arch in archs]
    flags = []
    for arch in archs:
        number = processor(arch).replace(".", "")
        for kind in ("sm", "compute") if arch.endswith(_PTX) else ("sm",):
            flags.append(f"-gencode=arch=compute_{number},code={kind}_{number}")
    return flags


def gpu_named(text: str) -> str:
    """A GPU, as sm_90 or gfx942:xnack-, from a product's name or any spelling of its target."""
    products = hardware().products
    name = re.sub(r"[\s_-]", "", text.lower())
    if name in products:
        return products[name]
    try:
        arch = _canonical(text)
    except ValueError:
        arch = ""
    if not arch or "generic" in arch:
        raise ValueError(
            f'"{text}" is not a GPU that kiln knows\n'
            f"{choices(name, products)} Its architecture works too, as sm_120 or gfx1151."
        )
    return gpu_of(arch)


def gpu_of(arch: str) -> str:
    """The GPU that an entry of a GPU list is for."""
    return arch if is_amd(arch) else f"sm_{processor(arch).replace('.', '').rstrip('af')}"


def is_amd(target: str) -> bool:
    return target.startswith(("gfx", "amd"))


def is_compiled_on_load(target: str) -> bool:
    return target.startswith(("compute_", _PORTABLE))


def runs(target: str, gpu: str) -> bool:
    if is_amd(gpu):
        return target == _PORTABLE or _runs_on_amd(target, gpu)
    if not (found := _NVIDIA_TARGET.fullmatch(target)):
        return False
    kind, code, suffix, device = found[1], int(found[2]), found[3], int(gpu.removeprefix("sm_"))
    if suffix == "a" or code == device:
        return code == device
    if kind == "compute" and not suffix:
        return code < device
    return code // 10 == device // 10 and code < device and not {code, device} & {*hardware().tegra}


def best_for(gpu: str, targets: Iterable[str]) -> str | None:
    """The target that this GPU would load: machine code before PTX, and the most specific."""

    def rank(target: str) -> tuple[bool, int, str]:
        number = (
            int(found[2])
            if (found := _NVIDIA_TARGET.fullmatch(target))
            else "generic" not in target
        )
        return not is_compiled_on_load(target), number, target

    return max((target for target in targets if runs(target, gpu)), key=rank, default=None)


def lacking(asked: Iterable[str], targets: Collection[str]) -> list[str]:
    """The entries of a GPU list that were not compiled, spelled as `targets` are.

    Code for an older GPU does not count, though it may run. sm_90a does count for 9.0.
    """
    missing = []
    for arch in asked:
        if is_amd(arch):
            if not any(_runs_on_amd(target, arch) for target in targets):
                missing.append(arch)
            continue
        number = processor(arch).replace(".", "")
        suffixes = ("",) if number.endswith(("a", "f")) else ("", "a", "f")
        if not any(f"sm_{number}{suffix}" in targets for suffix in suffixes):
            missing.append(f"sm_{number}")
        if arch.endswith("+PTX") and f"compute_{number}" not in targets:
            missing.append(f"compute_{number}")
    return missing


def _canonical(arch: str) -> str:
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


def _runs_on_amd(target: str, gpu: str) -> bool:
    (processor, *needs), (device, *has) = target.split(":"), gpu.split(":")
    if device != processor and device not in hardware().amd_generic.get(processor, ()):
        return False
    # xnack is off unless the user turns it on. Whether memory has ECC depends on the card.
    modes = {"xnack": "-"} | {feature[:-1]: feature[-1] for feature in has}
    return all(modes.get(need[:-1], need[-1]) == need[-1] for need in needs)
