"""kiln inspect"""

import json
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError, KilnError


def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A wheel, a library, a code object or a folder.")
    ],
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Fail unless it runs on h100, mi300x, gfx1151, sm_120..."
        ),
    ] = None,
    require_archs: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="Fail unless each library was compiled for all of these."
        ),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Show the GPU code and the ABI needs of any wheel or library."""
    from kiln.binaries import contents, coverage, targets
    from kiln.report import inspection
    from kiln.stack import archs

    try:
        device = None if gpu is None else targets.gpu_named(gpu)
    except ValueError as error:
        raise InputError.of_value("--gpu", error) from None
    try:
        asked = archs.normalise(require_archs or "")
    except ValueError as error:
        raise InputError.of_value("--require-archs", error) from None
    if require_archs is not None and not asked:
        raise InputError("--require-archs is empty", 'Write it as "gfx90a;gfx942" or "8.0 9.0a".')

    libraries = contents.of_path(path)
    found = inspection.Inspection(libraries, device, list(coverage.gaps(libraries, asked, {})))
    print(json.dumps(found.document(), indent=2) if as_json else found.text())
    vendors = set(map(targets.is_amd, asked))
    held = {targets.is_amd(target) for each in libraries for target in each.gpu_code}
    if held and vendors - held and not found.gaps:
        raise KilnError(f"{path.name} holds code for another vendor only", "Build it again.")
    if (asked or device) and not held:
        raise KilnError(
            f"{path.name} holds no GPU code",
            "It was built for the CPU alone, or it compiles its kernels when it runs.",
        )
    if found.gaps:
        raise KilnError("\n".join(found.gaps), "Build it again for the whole list.")
    if device and not found.runs:
        raise KilnError(
            f"{path.name} will not run on {gpu}", f"Build it again with {device} in its GPU list."
        )
