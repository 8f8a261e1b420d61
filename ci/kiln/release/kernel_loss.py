"""Stops a release in which a GPU has fewer kernels than in the one before."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from kiln.binaries.archs import gpu_of, is_amd
from kiln.errors import KilnError

_MOST_SHOWN = 10
# What changes in a library's name from one build to the next.
_VARYING = re.compile(r"\.(cpython-[\w-]+|abi3)(?=\.so)|-[0-9a-f]{8}(?=\.)|(?<=\.so)[.0-9]+$")

# A library's path -> a GPU target -> the number of code objects for it.
Counts = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class AllowedKernelLoss:
    """The losses that a release may have."""

    patterns: Mapping[str, Collection[str]] = field(default_factory=dict)
    everything: bool = False

    def covers(self, path: str, gpu: str) -> bool:
        listed = (a for p, archs in self.patterns.items() if fnmatchcase(path, p) for a in archs)
        number = gpu.replace("compute_", "sm_")
        return any(arch == "*" or _gpu(gpu_of(arch)) == number for arch in listed)


def check(before: Counts, after: Counts, release: str, allowed: AllowedKernelLoss) -> None:
    if allowed.everything or not (lost := list(_losses(before, after, allowed))):
        return
    more = [f"and {len(lost) - _MOST_SHOWN} more"] if len(lost) > _MOST_SHOWN else []
    raise KilnError(
        "\n  ".join([f"GPUs have lost kernels since {release}:", *lost[:_MOST_SHOWN], *more]),
        "Mend the build. If the loss is meant, name the library and its GPUs in "
        "release.dropped_kernels, or pass --allow-dropped-kernels.",
    )


def _losses(before: Counts, after: Counts, allowed: AllowedKernelLoss) -> Iterator[str]:
    now = {_VARYING.sub("", path): _by_gpu(counts) for path, counts in after.items()}
    known = {_VARYING.sub("", path) for path in before}
    # A library's kernels may have moved to a new library, as when it is renamed or split.
    moved = sum((counts for path, counts in now.items() if path not in known), Counter[str]())
    for path, counts in sorted(before.items()):
        for gpu, count in _by_gpu(counts).items():
            left = now.get(_VARYING.sub("", path), Counter())[gpu]
            taken = max(0, min(moved[gpu], count - left))
            moved[gpu] -= taken
            if left + taken < count and not allowed.covers(path, gpu):
                yield f"{path} had {count} code objects for {gpu}, and has {left}"


def _by_gpu(counts: Mapping[str, int]) -> Counter[str]:
    """sm_90a adds to sm_90, while gfx942:xnack+ and gfx942:xnack- are the same kernels twice."""
    found = Counter[str]()
    for target, count in counts.items():
        gpu = _gpu(target)
        found[gpu] = max(found[gpu], count) if is_amd(gpu) else found[gpu] + count
    return found


def _gpu(target: str) -> str:
    return target.partition(":")[0] if is_amd(target) else target.rstrip("af")
