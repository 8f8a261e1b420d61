"""Starts the finished image once, to prove that its wheels load and its packages agree."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

import anyio
from packaging.utils import NormalizedName, canonicalize_name

from kiln import resources
from kiln.checks.installed import (
    LOADING_OVERRIDE,
    Installed,
    check_installed,
    conflict_warnings,
    refuse_unloadable,
    unexcused,
)
from kiln.errors import KilnError, first_leaf, hints
from kiln.execute import passes
from kiln.execute.context import Context
from kiln.execute.results import Results
from kiln.plan.steps import VENV, AssemblyStep
from kiln.report import failure
from kiln.tasks import each, in_thread
from kiln.wheels.linking import Problem

# Runs a command in the image, and returns its exit code and output.
RunInImage = Callable[[Sequence[str]], Awaitable[tuple[int, str]]]
# A command, and the seconds that it may take.
_Command = tuple[list[str], int]

_TIME_LIMIT = 600
# A wheel may hold a thousand libraries.
_LOADING_LIMIT = 3600


def _script(name: str) -> str:
    return (resources.DOCKER / name).read_text()


def _probe_arguments(
    step: AssemblyStep, wheels: Mapping[str, Path], tried: Sequence[str]
) -> list[str]:
    """A component may need a GPU to import, so it only has to if the stack names its modules."""
    arguments = [f"--module={module}" for name in tried for module in step.imports.get(name, ())]
    for name in tried:
        if name in wheels and name not in step.imports:
            arguments.append(("" if name == "engine" else "--optional=") + wheels[name].name)
    return arguments


async def check_image(results: Results, run: RunInImage, context: Context) -> None:
    step = results.plan.steps[results.plan.target]
    if not isinstance(step, AssemblyStep):
        return
    python, wheels = [f"{VENV}/bin/python", "-c"], results.outlines
    beneath = None
    if "engine" in step.wheels:
        engine = results.records["engine"].report["wheel"]
        tops = [top for top in engine["tops"] if not top.endswith(".dist-info")]
        outside = [engine["name"], tops, engine.get("entry_points")]
        beneath = passes.key_beneath(
            step, results.images[step.name], wheels["engine"].name, outside
        )
    # What lies beneath the engine is not checked again, if its check never opened a file of the
    # engine's. A release is always checked whole.
    results.checked_engine_only = only_engine = bool(
        beneath and not results.plan.release and await in_thread(passes.has, beneath, context)
    )
    log = context.logs / "check.log"

    async def attempt(command: Sequence[str], limit: int = _TIME_LIMIT) -> tuple[int, str]:
        with anyio.move_on_after(limit):
            return await run(command)
        return 124, f"error: it did not end within {limit} s"

    def passed(code: int, output: str) -> str:
        with log.open("a") as stream:
            stream.write(output)
        if code:
            module = re.search("(?m)^kiln-failed (.*)", output)
            output = output[: module.start()] if module else output
            raise KilnError(
                f"the {step.name} image failed its check with exit code {code}"
                + (f", as {module[1]} does not import:\n" if module else ":\n")
                + failure.first_error(output)[1],
                "If a package is missing, add it to the stack's runtime.packages or "
                f"runtime.python_packages. {hints().full_log(log)}",
            )
        return output

    ours = {
        canonicalize_name(wheels[n].name.partition("-")[0]): n for n in step.wheels if n in wheels
    }
    backend = results.plan.toolchain.backend if results.plan.toolchain else "cpu"

    def trials(names: Sequence[str], *options: str, start: Sequence[str] = ()) -> list[_Command]:
        """Apart, because what an import prints could land in the middle of a listing."""
        files = [wheels[name].name for name in names if name in wheels]
        found = [
            ([*start, *python, _script("loading.py"), backend, *options, *files], _LOADING_LIMIT)
        ]
        if arguments := _probe_arguments(step, wheels, names):
            found.append(([*start, *python, _script("probe.py"), *arguments], _TIME_LIMIT))
        return found

    others, on_top = [name for name in step.wheels if name != "engine"], list[_Command]()
    if beneath:
        watching = [*python, _script("watch.py"), engine_file := wheels["engine"].name]
        below = [] if only_engine else trials(others, f"--without={engine_file}", start=watching)
        on_top = trials(["engine"], "--only")
    else:
        below = trials(others)
    commands = [([*python, _script("installed.py")], _TIME_LIMIT), *below, *on_top]
    try:
        listed, *ended = await each(lambda both: attempt(*both), commands)
    except ExceptionGroup as group:
        raise first_leaf(group) from None
    outputs = [passed(*one) for one in ended]
    for warning in re.findall("(?m)^kiln-warning (.*)", "\n".join(outputs)):
        context.progress.warn(
            f"{step.name}: {warning}. If that is expected, give its component `imports: []`"
        )
    output = passed(*listed)
    installed = Installed.model_validate_json(re.findall("(?m)^kiln-installed (.*)", output)[0])
    # An image that provides packages has its owner's conflicts, which no stack can mend.
    within = VENV if results.plan.toolchain and results.plan.toolchain.provides else ""
    built = [wheels[name] for name in step.wheels if name in wheels]
    check_installed(installed, built, step.conflicts, within)
    # Those among the stack's own wheels were reported before the image was made.
    shared = {
        path: owners
        for path, owners in installed.shared_files.items()
        if {*map(canonicalize_name, owners)} - ours.keys()
    }
    for warning in conflict_warnings(shared, step.shared_files):
        context.progress.warn(warning)
    _judge_loading("\n".join(outputs), step, ours, context.progress.warn)
    if step.check:
        passed(*await attempt(step.check))
    if beneath and below and all("\nkiln-unopened\n" in text for text in outputs[: len(below)]):
        await in_thread(passes.note, beneath, "base", context)


def _judge_loading(
    output: str, step: AssemblyStep, ours: Mapping[NormalizedName, str], warn: Callable[[str], None]
) -> None:
    """`ours` maps a package to its step. What the stack merely installs gets a warning."""
    found: dict[NormalizedName, list[Problem]] = {}
    for line in re.findall("(?m)^kiln-unloadable (.*)", output):
        package, *facts = json.loads(line)
        found.setdefault(canonicalize_name(package), []).append(Problem(*facts))
    every = [pattern for patterns in step.optional_libraries.values() for pattern in patterns]
    for package in sorted(found.keys() - ours.keys()):
        if problems := unexcused(found[package], every):
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            warn(f"{step.name}: {problems[0]}{more}. {LOADING_OVERRIDE}".removesuffix("."))
    for package, name in ours.items():
        optional = step.optional_libraries.get(name, ())
        refuse_unloadable(name, unexcused(found.get(package, []), optional))
