"""Code for the builder's own processor may crash on another, and no key says which it was."""

import re
from collections.abc import Sequence

from kiln.errors import KilnError
from kiln.plan.steps import BuildStep

_FLAG = re.compile(r"(?:-march|-mcpu|target-cpu)=native\b")


def in_variables(step: BuildStep) -> list[str]:
    """What can be seen before the build. The compilers' launcher reports the rest."""
    found = ((name, _FLAG.search(value)) for name, value in step.env.items() if "FLAGS" in name)
    return [f"with {flag[0]} in {name}" for name, flag in found if flag and not step.prebuilt]


def check(step: BuildStep, compiles: Sequence[str], shared_as: str | None) -> list[str]:
    """`shared_as` says how others would get the output. Returns the warnings."""
    if step.native_cpu or not compiles:
        return []
    cause = f"compiles {compiles[0]}, so its code may run only on the builder's kind of processor"
    if shared_as:
        raise KilnError(
            f'"{step.name}" {cause}, and cannot go into {shared_as}',
            "Name a processor, as in -march=x86-64-v3. If every machine is alike, or the code is "
            "chosen at run time, give it `native_cpu: true`.",
        )
    return [f"it {cause}. If that is meant, give it `native_cpu: true`"]
