"""What kiln knows of particular GPUs. It is data, in ci/stacks/hardware/gpus.yaml."""

from dataclasses import dataclass
from functools import cache

from kiln import resources


@dataclass(frozen=True)
class Hardware:
    products: dict[str, str]
    tegra: list[int]
    amd_generic: dict[str, list[str]]
    amd_machines: dict[int, str]


@cache
def hardware() -> Hardware:
    import yaml

    return Hardware(**yaml.safe_load(resources.GPUS.read_bytes()))
