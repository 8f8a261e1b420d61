"""Suggests the line of the stack that would mend a failed step, from its scripts and its log."""

import json
import posixpath
import re

from kiln.builders.protocol import Task
from kiln.errors import KilnError, NoGpuCodeError, OfflineError
from kiln.plan.steps import MAIN_SOURCE, BuildStep
from kiln.sources import switches
from kiln.sources.kinds import Download, FolderSource
from kiln.sources.tree import Listing, Tree, bringing_back

# As GCC and clang name a warning that -Werror made an error.
_WERROR = re.compile(r"(?m)^.*\.(c|cc|cpp|cxx|h|hpp):\d+.*\[-Werror(?:=|,-W)([\w+-]+)=?\]$")
_NO_HEADER = re.compile(r"fatal error: (\S+): No such file")


def add_switches(error: KilnError, step: BuildStep, task: Task) -> None:
    reason = "The project has a switch for that"
    if isinstance(error, NoGpuCodeError) and not step.prebuilt:
        lines = switches.for_gpu(_scripts(step, task), step.env["KILN_BACKEND"], step.env)
    elif isinstance(error, OfflineError):
        lines = switches.for_source_build(_scripts(step, task), step.env)
    elif warning := _WERROR.search(error.cause):
        lines = [_allowing(warning[2], step, task, is_c=warning[1] == "c")]
        reason = "The project makes that warning an error, and a flag allows it"
    elif isinstance(step.source, FolderSource) and (header := _left_out(error, step.source.tree)):
        patterns = bringing_back([header], step.source.tree.files)
        lines = [f"source: {{exclude: {json.dumps(patterns)}}}"]
        reason = f"{header} exists, but git ignores it or `exclude` leaves it out"
    elif extra := _lacking(error, step):
        lines = [f'python_packages: ["cuda-toolkit[{extra}]{_same_toolkit(step)}"]']
        reason = "That header is in a wheel of NVIDIA's"
    else:
        return
    if lines:
        error.next_step = (
            f'{reason}. Add to "{step.name}" in the stack:\n'
            + "  or\n".join(f"    {line}\n" for line in lines[:3])
            + f"  If that does not help: {error.next_step}"
        )


def _left_out(error: KilnError, tree: Tree) -> str | None:
    """The missing header, if it lies in the source's folder and the step did not get it."""
    if not (header := _NO_HEADER.search(error.cause)):
        return None
    end = posixpath.normpath(f"/{header[1].lstrip('/')}")
    every = Listing(tree.folder, tree.folder, ["!*"], ())
    hidden = (every.tracked | every.untracked).difference(tree.files)
    found = (name for name in hidden if f"/{name}".endswith(end) and "site-packages/" not in name)
    return min(found, default=None)


def _same_toolkit(step: BuildStep) -> str:
    """Without a version, the lock would take the newest toolkit's wheel, and not the compiler's."""
    installed = "\n".join(layer.requirements for layer in step.image.layers)
    found = re.search(r"(?m)^cuda-toolkit==(\d+\.\d+)", installed)
    return f"=={found[1]}.*" if found else ""


def _lacking(error: KilnError, step: BuildStep) -> str | None:
    header = step.env.get("KILN_BACKEND") == "cuda" and _NO_HEADER.search(error.cause)
    return switches.cuda_extra_of(header[1]) if header else None


def _allowing(warning: str, step: BuildStep, task: Task, *, is_c: bool) -> str:
    with task.log.open("rb") as log:
        is_in_link = any(line.startswith(b"lto1: ") for line in log)
    if is_in_link:
        variable = "LDFLAGS"
    elif any(name == "CMakeLists.txt" for name, _ in _scripts(step, task)):
        variable = "CFLAGS" if is_c else "CXXFLAGS"
    else:
        # CMake ignores this one. But for the other two, setuptools drops Python's own -O2.
        variable = "CPPFLAGS"
    return switches.with_flag(variable, f"-Wno-error={warning}", step.env)


def _scripts(step: BuildStep, task: Task) -> switches.Scripts:
    if isinstance(step.source, FolderSource):
        return switches.scripts_in(step.source.tree.folder, step.source.tree.files)
    if not (fetched := task.source / MAIN_SOURCE).exists():
        return ()
    if isinstance(step.source, Download):
        return switches.scripts_in_archive(fetched / step.source.filename)
    return switches.scripts_in(fetched)
