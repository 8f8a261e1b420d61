"""The command line. Commands import the core when they run, which keeps --help quick."""

import gc
import os
import sys
import threading
from typing import Annotated

import typer

from kiln.cli import (
    bake,
    build,
    diff,
    doctor,
    host,
    init,
    inspect,
    lock,
    manifest,
    parsing,
    pin,
    pipeline,
    plan,
    promote,
    prune,
    publish,
    reproduce,
    shell,
    store,
    test,
)
from kiln.errors import KilnError, first_leaf
from kiln.files import disk_full
from kiln.host import dagger_sdk

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    init.init,
    build.build,
    plan.plan,
    lock.lock,
    bake.bake,
    inspect.inspect,
    pin.pin,
    manifest.manifest,
    promote.promote,
    prune.prune,
    reproduce.reproduce,
    diff.diff,
    shell.shell,
    doctor.doctor,
    init.schema,
):
    app.command(cls=parsing.WithBareUpdate if command is lock.lock else None)(command)
app.command("test", cls=parsing.WithArguments)(test.run_tests)
app.add_typer(pipeline.app, name="pipeline")
app.add_typer(publish.app, name="publish")
app.add_typer(store.app, name="store")
app.add_typer(host.app, name="host")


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
    """At its exit, Python waits for threads. After Ctrl-C, one may wait for a silent server."""
    sys.stdout.flush()
    timer = threading.Timer(3, os._exit, [code])
    timer.daemon = True
    timer.start()


def main() -> None:
    # Imports make many objects and no garbage, and collecting among them slows a short command.
    gc.set_threshold(50_000)
    dagger_sdk.checks_types = False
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
