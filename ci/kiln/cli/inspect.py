"""kiln inspect"""

import json
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A wheel, a library, a code object or a folder.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Fail unless each library has code for this GPU, such as h100, mi300x or sm_120.",
        ),
    ] = None,
    require_archs: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Fail unless each library was compiled for all of these GPU architectures.",
        ),
    ] = None,
    as_json: common.Json = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the files show that a library cannot load.")
    ] = False,
) -> None:
    """Show the GPU code and the ABI needs of any wheel or library, and what cannot load."""
    from kiln.report.inspection import Inspection

    found = Inspection.of(path, gpu, require_archs)
    print(json.dumps(found.document(), indent=2) if as_json else found.text())
    found.require_fit(path.name, gpu)
    if strict:
        found.require_loadable()
