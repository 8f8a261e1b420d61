"""Compares the disk that a build will fill on its builder with what is free there."""

import re
from collections.abc import Collection, Iterable, Mapping

from kiln.errors import KilnError
from kiln.execute.context import Context
from kiln.plan.steps import BuildStep, ImageStep, Layer, Plan
from kiln.store.history import LastBuild

_GB = 10**9
# For a step whose stack does not say.
_DEFAULT = _GB // 2
# What a public torch fills with NVIDIA's libraries, and without them.
_TORCH_FOR_CUDA, _TORCH = 6 * _GB, _GB
_WORTH_SAYING = 10 * _GB


def need(plan: Plan, todo: Collection[str], past: Mapping[str, LastBuild]) -> int:
    """An estimate. The builder is taken to hold the images of the last build."""
    total, layers = 0, set[Layer]()
    for step in (plan.steps[name] for name in todo):
        last = past.get(step.name)
        if isinstance(step, BuildStep) and not step.prebuilt:
            total += step.disk or _DEFAULT
            layers.update(() if last else step.image.layers[step.shared_layers :])
        elif isinstance(step, ImageStep) and not (last and last.key == step.key):
            # The system image is there twice: in the builder's cache, and as an image.
            total += (step.disk or 0) + sum(map(_torch_in, step.image.layers)) * (
                2 if step.name == "system" else 1
            )
    return total + sum(map(_torch_in, layers))


def _torch_in(layer: Layer) -> int:
    if not re.search(r"(?m)^torch==", layer.requirements):
        return 0
    return _TORCH_FOR_CUDA if re.search(r"(?m)^nvidia-", layer.requirements) else _TORCH


def check(steps: Iterable[BuildStep], needed: int, free: int, context: Context) -> None:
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
