"""Checks the GPU code of a step's libraries against the variant's list of GPUs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from kiln.binaries import coverage, targets
from kiln.binaries.library import Library
from kiln.errors import KilnError, NoGpuCodeError
from kiln.plan.steps import BuildStep, Plan


def check_gpu_code(plan: Plan, step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """Returns a warning for each gap that is let through."""
    warnings = []
    if step.prebuilt:
        warnings = _check_prebuilt(step, libraries)
    elif gaps := list(coverage.gaps(libraries, step.gpu_archs, step.missing_gpu_archs)):
        raise _refusal(step, gaps, "Add `force_gpu_archs: true`, make it follow $KILN_GPU_ARCHS")
    compiled = [each.path for each in libraries if each.gpu_code]
    for pattern in step.gpu_libraries if plan.gpu_archs else ():
        if not any(fnmatchcase(path, pattern) for path in compiled):
            raise NoGpuCodeError(
                f'"{step.name}": no library that matches {pattern} holds GPU code',
                "Take a wheel that was built for this kind of GPU, or correct gpu_libraries."
                if step.prebuilt
                else "See in its log why it was built for the CPU, or correct gpu_libraries.",
            )
    return warnings


def _check_prebuilt(step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """A vendor was never given the list, and ships optional libraries for only some GPUs.

    So each GPU must load all of `gpu_libraries`, and at least one library of the wheel.
    """

    def gaps(judged: Sequence[Library], archs: Sequence[str]) -> list[str]:
        return list(coverage.gaps(judged, archs, step.missing_gpu_archs, exact=False))

    held = [target for each in libraries for target in each.gpu_code]
    unserved = [a for a in step.gpu_archs if not targets.best_for(targets.gpu_of(a), held)]
    required = [e for e in libraries if any(fnmatchcase(e.path, p) for p in step.gpu_libraries)]
    if refused := gaps(required, step.gpu_archs) or gaps(libraries, unserved):
        raise _refusal(step, refused, "Build it from source, take that GPU off the list")
    return gaps(libraries, step.gpu_archs)


def _refusal(step: BuildStep, gaps: Sequence[str], remedy: str) -> KilnError:
    return KilnError(
        "\n".join(f'"{step.name}": {gap}' for gap in gaps),
        f"{remedy}, or declare the gap in its missing_gpu_archs.",
    )
