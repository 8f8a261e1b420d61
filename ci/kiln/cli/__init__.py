"""The command line. Commands import the core when they run, which keeps --help quick."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import Annotated

import typer

from kiln.cli import build, inspection, machine, pipeline, project, release
from kiln.cli.common import with_flags
from kiln.errors import KilnError, first_leaf
from kiln.files import disk_full

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _add(parent: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        parent.command(cls=project.WithBareUpdate if command is project.lock else None)(
            with_flags(command)
        )


def _add_group(name: str, summary: str, *commands: Callable[..., None]) -> None:
    _add(group := typer.Typer(no_args_is_help=True, help=summary), *commands)
    app.add_typer(group, name=name)


_add(
    app,
    project.init,
    build.build,
    build.plan,
    project.lock,
    build.bake,
    inspection.inspect,
    project.pin,
    release.manifest,
    release.promote,
    release.prune,
    inspection.reproduce,
    inspection.diff,
    build.shell,
    machine.doctor,
    machine.disk,
    project.schema,
)
app.command("test", cls=build.WithArguments)(with_flags(build.run_tests))
_add_group(
    "pipeline",
    "Write a CI pipeline, or run one of its jobs.",
    pipeline.buildkite,
    pipeline.github,
    pipeline.job,
)
_add_group("publish", "Publish a build's wheels.", release.wheels, release.pypi)
_add_group(
    "store",
    "List, verify and clean up the entries of a store.",
    machine.ls,
    machine.verify,
    machine.gc,
    machine.rm,
)
_add_group(
    "host",
    "Set up what this machine lacks, or stop it.",
    machine.up,
    machine.down,
    machine.env,
    machine.dagger_env,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"kiln {metadata.version('kiln')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Builds and releases the wheels and images of a GPU inference engine, in containers.

    Exit codes: 0 done, 1 a build or check failed, 2 bad input, 75 a service failed and a retry may
    help. KILN_TRACEBACK=1 shows where an error arose.
    """


def _leave_soon(code: int) -> None:
    """Exits in three seconds at most. Python would wait for a thread stuck on a server."""
    sys.stdout.flush()
    timer = threading.Timer(3, os._exit, [code])
    timer.daemon = True
    timer.start()


def main() -> None:
    # Imports make many objects and no garbage, and collecting among them slows a short command.
    gc.set_threshold(50_000)
    # pydantic would search every installed package for plugins, and httpx load a command line.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        app(prog_name="kiln")
    except SystemExit as end:
        if isinstance(end.code, int) and end.code > 128:
            _leave_soon(end.code)
        raise
    except Exception as raised:
        error = first_leaf(raised)
        error = disk_full(error) or error
        if isinstance(error, OSError) and error.strerror:
            subject = f"{error.filename}: " if error.filename else ""
            error = KilnError(subject + error.strerror, "Check permissions and free space.")
        if os.environ.get("KILN_TRACEBACK") or not isinstance(error, KilnError):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    finally:
        gc.freeze()
