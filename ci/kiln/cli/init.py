"""kiln init and kiln schema"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def init(
    backends: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[rocm|cuda|cpu]...",
            help="The variants to write.  [default: detected from the sources]",
        ),
    ] = None,
    gpu_archs: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help='The GPU architectures to build for, such as "gfx942 9.0".'
        ),
    ] = None,
    source: common.Source = Path(),
    pythons: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            show_default=False,
            help='Build manylinux_2_28 wheels for these Pythons, such as "3.12 3.13".',
        ),
    ] = "",
) -> None:
    """Write a kiln.yaml for the Python project in this folder."""
    from kiln.commands.init import write_stack

    file, chosen = write_stack(source, backends or (), gpu_archs, common.say, pythons)
    where = f" --source {source}" if source != Path() else ""
    print(f"Wrote {file}. Check its GPUs, and then:")
    print(f"  kiln lock{where}\n  kiln build {chosen[0]}{where}")


def schema() -> None:
    """Print the JSON Schema of a stack file, for editors."""
    from kiln.stack.schema import render

    print(render(), end="")
