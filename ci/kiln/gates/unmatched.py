"""Tells of a step's own patterns that match nothing in what it built."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from kiln.binaries.library import Library
from kiln.plan.steps import BuildStep


def in_output(step: BuildStep, libraries: Sequence[Library]) -> list[str]:
    paths = {each.path for each in libraries}
    names = {name for each in libraries for name in (*each.names, *each.needed)}
    subjects = {
        "missing_gpu_archs": (paths, "no library's path"),
        "optional_libraries": (paths | names, "no library that it has or needs"),
        "external_libraries": (names, "the name of no library that it has or needs"),
    }
    return [
        each.unmatched(subjects[each.key][1])
        for each in step.patterns
        if (step.gpu_archs or each.key != "missing_gpu_archs")
        and not any(
            fnmatchcase(name, each.text.removeprefix("!")) for name in subjects[each.key][0]
        )
    ]
