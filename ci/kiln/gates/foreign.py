"""Refuses a binary for another CPU, unless its package ships that binary for several CPUs."""

import re
from collections.abc import Mapping

from kiln.errors import KilnError
from kiln.plan.steps import Plan
from kiln.stack.fields import PLATFORMS
from kiln.wheels import tags

# How paths spell a CPU. A longer spelling comes before one that it starts with.
_CPU_NAME = re.compile(
    r"(?<![a-z0-9])(x86[_-]64|amd64|x64|aarch64|arm64|sbsa|ppc64le|s390x|i[36]86|x86|armv7l|armhf)"
    r"(?![a-z0-9])"
)
# In an image, a top-level Python package or a folder such as /opt/tool. A wheel is one package.
_PACKAGE = re.compile(r"/.*/(?:site|dist)-packages/[^/]+|/[^/]+/[^/]+|")


def check_cpus(plan: Plan, cpus: Mapping[str, str], where: str) -> dict[str, str]:
    """`cpus` maps each binary's path to its CPU. In `where`, {path} stands for that path.

    Vendors add stubs for cross-compiling and helpers for other CPUs. Such a file has a CPU's name
    in its path, and its package has the same file for this platform, which a wrong download lacks.

    Returns those that pass only because the stack lists them.
    """
    machine = PLATFORMS[plan.platform]
    native = {_identity(path) for path, cpu in cpus.items() if cpu == machine}
    excused = {}
    for path, cpu in cpus.items():
        if cpu == machine or (_CPU_NAME.search(path) and _identity(path) in native):
            continue
        if not tags.matches(path, plan.checks.foreign_binaries):
            raise foreign(where.replace("{path}", path), cpu, plan.platform)
        excused[path] = cpu
    return excused


def foreign(subject: str, machine: str, platform: str) -> KilnError:
    return KilnError(
        f"{subject} is for {machine}, but the platform is {platform}",
        "Build or download it for this platform, or list it in checks.foreign_binaries.",
    )


def _identity(path: str) -> tuple[str, str]:
    """Its package and its file name, whichever CPU it is for."""
    neutral = _CPU_NAME.sub("*", path)
    package = _PACKAGE.match(neutral)
    return package[0] if package else "", neutral.rpartition("/")[2]
