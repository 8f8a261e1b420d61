"""Judges the libraries that will not load, whether the files or the running image showed it."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from kiln.errors import KilnError
from kiln.wheels.linking import Problem

_MOST_SHOWN = 10
OVERRIDE = "If it need not load, add its path, or the library that it lacks, to optional_libraries."


def unexcused(problems: Iterable[Problem], optional: Sequence[str]) -> list[Problem]:
    def is_excused(problem: Problem) -> bool:
        names = (problem.path, problem.path.rpartition("/")[2], problem.missing)
        return any(fnmatchcase(name, pattern) for pattern in optional for name in names if name)

    return [each for each in problems if not is_excused(each)]


def refuse(step: str, problems: Sequence[Problem]) -> None:
    if not problems:
        return
    lines = [f'"{step}": {each}' for each in problems[:_MOST_SHOWN]]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"and {len(problems) - _MOST_SHOWN} more")
    advice = " ".join(dict.fromkeys(map(_advice, problems)))
    raise KilnError("\n".join(lines), f"{advice} {OVERRIDE}".strip())


def _advice(problem: Problem) -> str:
    if "RUNPATH" in problem.cause or "path of the build" in problem.cause:
        return "Link it with a RUNPATH that starts at $ORIGIN."
    if "not linked with libstdc++" in problem.cause:
        return "Link it with the C++ compiler, or add -lstdc++."
    if "undefined symbol" in problem.cause:
        return "Link what defines the symbol, and compile both with the same headers and C++ ABI."
    if "executable stack" in problem.cause:
        return "Link it with -z noexecstack."
    if problem.missing:
        return "Add the package that has the library to runtime.packages or python_packages."
    return "Fix the build of that library."
