"""The vendors' rules for which GPU runs which code."""

import re
from collections.abc import Collection, Iterable

from kiln.binaries import archs
from kiln.binaries.hardware import hardware
from kiln.errors import choices

_NVIDIA = re.compile(r"(sm|compute)_([0-9]+)([af]?)")
# SPIR-V, which AMD's runtime compiles for whichever GPU it finds.
_PORTABLE = "amdgcnspirv"


def gpu_named(text: str) -> str:
    """A GPU, as sm_90 or gfx942:xnack-, from a product's name or any spelling of its target."""
    products = hardware().products
    name = re.sub(r"[\s_-]", "", text.lower())
    if name in products:
        return products[name]
    try:
        arch = archs.canonical(text)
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
    return arch if is_amd(arch) else f"sm_{archs.processor(arch).replace('.', '').rstrip('af')}"


def is_amd(target: str) -> bool:
    return target.startswith(("gfx", "amd"))


def is_compiled_on_load(target: str) -> bool:
    return target.startswith(("compute_", _PORTABLE))


def runs(target: str, gpu: str) -> bool:
    if is_amd(gpu):
        return target == _PORTABLE or _runs_on_amd(target, gpu)
    if not (found := _NVIDIA.fullmatch(target)):
        return False
    kind, code, suffix, device = found[1], int(found[2]), found[3], int(gpu.removeprefix("sm_"))
    if suffix == "a" or code == device:
        return code == device
    if kind == "compute" and not suffix:
        return code < device
    return code // 10 == device // 10 and code < device and not {code, device} & {*hardware().tegra}


def best_for(gpu: str, targets: Iterable[str]) -> str | None:
    """The code that this GPU would load: machine code if any, and the most specific."""

    def rank(target: str) -> tuple[bool, int, str]:
        number = int(found[2]) if (found := _NVIDIA.fullmatch(target)) else "generic" not in target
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
        number = archs.processor(arch).replace(".", "")
        suffixes = ("",) if number.endswith(("a", "f")) else ("", "a", "f")
        if not any(f"sm_{number}{suffix}" in targets for suffix in suffixes):
            missing.append(f"sm_{number}")
        if arch.endswith("+PTX") and f"compute_{number}" not in targets:
            missing.append(f"compute_{number}")
    return missing


def _runs_on_amd(target: str, gpu: str) -> bool:
    (processor, *needs), (device, *has) = target.split(":"), gpu.split(":")
    if device != processor and device not in hardware().amd_generic.get(processor, ()):
        return False
    # xnack is off unless the user turns it on. Whether memory has ECC depends on the card.
    modes = {"xnack": "-"} | {feature[:-1]: feature[-1] for feature in has}
    return all(modes.get(need[:-1], need[-1]) == need[-1] for need in needs)
