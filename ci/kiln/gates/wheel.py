"""The gates for what a step built."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from kiln.binaries.contents import open_wheel
from kiln.binaries.library import Library
from kiln.errors import KilnError
from kiln.gates.foreign import check_cpus
from kiln.gates.foreign import foreign as foreign
from kiln.gates.gpu_code import check_gpu_code
from kiln.gates.leaks import Secrets
from kiln.gates.sizes import over_budget
from kiln.plan.steps import BuildStep, Plan
from kiln.stack.fields import PLATFORMS
from kiln.wheels import metadata, pins, tags


def check_libraries(plan: Plan, step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    """Returns the warnings."""
    machine, subject = PLATFORMS[plan.platform], f'"{step.name}"'
    check_cpus(plan, {e.path: e.machine for e in libraries if e.machine}, f"{subject}: {{path}}")
    warnings = check_gpu_code(plan, step, libraries)
    own = [each for each in libraries if each.machine == machine]
    if plan.checks.manylinux and not (step.prefix or step.image_only):
        _check_ceiling(subject, own, machine, plan.checks.manylinux)
    for each in [] if step.prebuilt or step.prefix else own:
        # auditwheel gives a library that it copies in a hash after its name.
        names = {re.sub(r"-[0-9a-f]{8}(?=\.)", "", name) for name in each.names}
        if any(tags.matches(name, step.external_libraries) for name in names):
            raise KilnError(
                f"{subject} bundles {each.path}, which its users must get from elsewhere",
                'Leave it out. If this wheel provides it, add "!PATTERN" to external_libraries.',
            )
    return warnings


def check_wheel(plan: Plan, step: BuildStep, wheel: Path) -> None:
    if step.image_only:
        return
    budget, size = plan.checks.wheel_size, wheel.stat().st_size
    if budget and size > budget:
        with open_wheel(wheel) as archive:
            paths = {member.filename: member.compress_size for member in archive.infolist()}
        raise over_budget(wheel.name, size, "wheel_size", budget, paths)
    if plan.checks.manylinux and "-linux_" in wheel.name:
        raise KilnError(
            f"{wheel.name} has no manylinux tag, which checks.manylinux asks for",
            "It needs a library that not every Linux has: `kiln inspect --json` lists them. Link "
            "it statically, or add it to external_libraries.",
        )
    is_guess = step.stamp and step.stamp.is_engine and not step.stamp.version
    if plan.release and is_guess and not any(metadata.read(wheel).version.release):
        raise KilnError(
            f"a release needs a version, and {wheel.name} has its project's fall-back",
            "Tag the commit, or pass --version.",
        )
    for text in metadata.read(wheel).requires if plan.release else ():
        if (requirement := pins.parse(text)) and requirement.url:
            raise KilnError(
                f'"{step.name}": a release cannot require a direct URL: {text}',
                "Require a version of it, or build it as a component.",
            )


def check_for_secrets(wheel: Path, secrets: Secrets, only: Collection[str] | None = None) -> None:
    if secrets.values:
        with open_wheel(wheel) as archive:
            for name in archive.namelist() if only is None else only:
                with archive.open(name) as stream:
                    secrets.refuse_in(stream, f"{name} of {wheel.name}")


def symbol_needed(library: Library, version: str, symbol: str) -> str:
    return f"{library.path} needs {version}" + (f" for {symbol}" if symbol else "")


def _check_ceiling(subject: str, libraries: Sequence[Library], machine: str, ceiling: str) -> None:
    glibc = tuple(map(int, ceiling.split(".")))
    policy = [each for each in tags.policies(machine) if each.glibc <= glibc][-1]
    if excess := [symbol_needed(*need) for need in policy.exceeding(libraries)]:
        # auditwheel's table skips some versions, and then the one before applies.
        tag = f"manylinux_{'_'.join(map(str, policy.glibc))}"
        raise KilnError(
            "\n".join(f"{subject}: {need}, which {tag} lacks" for need in excess[:10]),
            "Build it on a toolchain with an older system, or raise checks.manylinux.",
        )
