"""The builder's memory and disk. The memory sets job counts, and which compiles overlap."""

import re
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from kiln.builders.protocol import Capacity
from kiln.errors import InputError, KilnError
from kiln.execute.context import Context
from kiln.plan.steps import BuildStep, ImageStep, InstallLayer, Plan
from kiln.report.profile import timed
from kiln.store.history import LastBuild

# Left to the system, the engine and the linker.
RESERVE = 0.15
# For a step without `memory_per_job`.
DEFAULT_MEMORY_PER_JOB = 512 << 20
_DEFAULT_SECONDS = 60.0
# Steps that one event makes ready reach the queue within this time, and are then ranked together.
_GATHERING = 0.05

_GB = 10**9
# For a step without `disk`.
_DEFAULT_DISK = _GB // 2
# What a public torch fills with NVIDIA's libraries, and without them.
_TORCH_FOR_CUDA, _TORCH = 6 * _GB, _GB
_WORTH_SAYING = 10 * _GB


def path_lengths(plan: Plan, seconds: Mapping[str, float | None]) -> dict[str, float]:
    """For each step, the time from its start to the end of the longest chain that waits on it."""
    lengths: dict[str, float] = {}
    for name in reversed(plan.steps):
        after = [lengths[other] for other in lengths if name in plan.steps[other].needs]
        lengths[name] = (seconds.get(name) or _DEFAULT_SECONDS) + max(after, default=0)
    return lengths


@dataclass
class _Claim:
    step: BuildStep
    granted: anyio.Event
    jobs: int = 0

    @property
    def cost(self) -> int:
        return self.step.memory_per_job or DEFAULT_MEMORY_PER_JOB


class Budget:
    def __init__(
        self, capacity: Capacity, jobs: int | None, parallel: int, lengths: Mapping[str, float]
    ) -> None:
        self._capacity = capacity
        self._memory = int(capacity.memory * (1 - RESERVE))
        self._most_jobs = jobs or capacity.cpus
        self._parallel = parallel
        self._lengths = lengths
        self._claims: list[_Claim] = []

    def require_room(self, step: BuildStep) -> None:
        if step.memory_per_job and step.memory_per_job > self._capacity.memory:
            raise InputError(
                f'one job of "{step.name}" takes {step.memory_per_job / 1e9:.1f} GB, but the '
                f"builder has {self._capacity.memory / 1e9:.1f} GB",
                "Use a larger builder, or lower the step's memory_per_job or its NVCC_THREADS.",
            )

    @asynccontextmanager
    async def claim(self, step: BuildStep) -> AsyncIterator[int]:
        """Wait for the step's turn, and hold the memory for the job count that it is given."""
        claim = _Claim(step, anyio.Event())
        self._claims.append(claim)
        try:
            with timed("wait for memory, or a place among --parallel"):
                await anyio.sleep(_GATHERING)
                self._grant()
                await claim.granted.wait()
            yield claim.jobs
        finally:
            self._claims.remove(claim)
            self._grant()

    def _grant(self) -> None:
        waiting = [claim for claim in self._claims if not claim.jobs]
        for claim in sorted(waiting, key=lambda claim: -self._lengths[claim.step.name]):
            running = [other for other in self._claims if other.jobs]
            alone = max(1, min(self._most_jobs, self._memory // claim.cost))
            free = self._memory - sum(other.jobs * other.cost for other in running)
            jobs = min(alone, free // claim.cost) if running else alone
            # A step keeps its job count to its end, so it waits rather than start with few.
            # Nothing overtakes it, or small steps could keep it waiting for ever.
            if len(running) >= self._parallel or 2 * jobs < alone:
                return
            claim.jobs = jobs
            claim.granted.set()


def disk_needed(plan: Plan, todo: Collection[str], past: Mapping[str, LastBuild]) -> int:
    """The bytes that these steps will fill, roughly, if the builder has the last build's images."""
    total, layers = 0, set[InstallLayer]()
    for step in (plan.steps[name] for name in todo):
        last = past.get(step.name)
        if isinstance(step, BuildStep) and not step.prebuilt:
            total += step.disk or _DEFAULT_DISK
            layers.update(() if last else step.image.layers[step.shared_layers :])
        elif isinstance(step, ImageStep) and not (last and last.key == step.key):
            # The system image is there twice: in the builder's cache, and as an image.
            total += (step.disk or 0) + sum(map(_torch_in, step.image.layers)) * (
                2 if step.name == "system" else 1
            )
    return total + sum(map(_torch_in, layers))


def _torch_in(layer: InstallLayer) -> int:
    if not re.search(r"(?m)^torch==", layer.requirements):
        return 0
    return _TORCH_FOR_CUDA if re.search(r"(?m)^nvidia-", layer.requirements) else _TORCH


def check_disk(steps: Iterable[BuildStep], needed: int, free: int, context: Context) -> None:
    """Refuse a step that the stack says cannot fit. The sum is an estimate, so it only warns."""
    have = f"{free / _GB:.0f} GB" if free >= _WORTH_SAYING else f"{free / _GB:.1f} GB"
    for step in steps:
        if step.disk and step.disk > free:
            raise KilnError(
                f'"{step.name}" fills {step.disk / _GB:.0f} GB of the builder\'s disk, which has '
                f"{have} free",
                "Free some space, as with `docker builder prune`, or correct the step's `disk`.",
            )
    said = (
        f"this build fills about {needed / _GB:.0f} GB of the builder's disk, which has {have} free"
    )
    if needed > free:
        context.progress.warn(f"{said}. Free some space now, as with `docker builder prune`")
    elif needed >= _WORTH_SAYING:
        context.progress.say(f"note: {said}")
