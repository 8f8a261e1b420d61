"""kiln host"""

import shlex
from typing import Annotated

import typer

from kiln.cli import common

app = typer.Typer(no_args_is_help=True, help="Set up what this machine lacks, or stop it.")


@app.command()
def up(
    platforms: Annotated[
        list[str] | None,
        typer.Option("--platform", metavar="OS/ARCH", help="Set up emulation of this platform."),
    ] = None,
) -> None:
    """Start a local registry. Also start Docker and bootstrap a base image, if they are missing."""
    from kiln.host import setup

    setup.up(common.say, platforms or ())


@app.command()
def down() -> None:
    """Stop everything that `up` started. Images and caches stay on disk."""
    from kiln.host import setup

    setup.down(common.say)


@app.command()
def env() -> None:
    """Print the variables that point docker to kiln's private engine: eval "$(kiln host env)"."""
    from kiln.host import setup

    for name, value in setup.shell_env().items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def dagger_env() -> None:
    """Print this machine's mirrors as defaults for `dagger call`: kiln host dagger-env > .env"""
    from kiln.host import setup

    for name, value in setup.dagger_defaults().items():
        print(f"{name}={shlex.quote(value)}")
