"""Starts the finished image once, to prove that the engine imports."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from kiln import resources
from kiln.build.context import Context
from kiln.build.results import Results
from kiln.errors import KilnError
from kiln.plan.steps import VENV, AssemblyStep
from kiln.report import failure

# Runs a command in the image, and returns its exit code and output.
RunInImage = Callable[[Sequence[str]], Awaitable[tuple[int, str]]]

_TIME_LIMIT = 600


async def check_image(results: Results, run: RunInImage, context: Context) -> None:
    step = results.plan.steps[results.plan.target]
    if not isinstance(step, AssemblyStep):
        return
    probe = [f"{VENV}/bin/python", "-c", (resources.DOCKER / "probe.py").read_text()]
    if "engine" in step.wheels:
        probe.append(results.wheels["engine"].name)
    log = context.logs / "check.log"
    for command in filter(None, (probe, step.check)):
        try:
            with anyio.fail_after(_TIME_LIMIT):
                code, output = await run(command)
        except TimeoutError:
            code, output = 124, f"error: it did not end within {_TIME_LIMIT} s"
        with log.open("a") as stream:
            stream.write(output)
        if code:
            raise KilnError(
                f"the {step.name} image failed its check with exit code {code}:\n"
                + failure.first_error(output)[1],
                "If a package is missing, add it to the stack's runtime.packages or "
                f"runtime.python_packages. The full log is {log}",
            )
