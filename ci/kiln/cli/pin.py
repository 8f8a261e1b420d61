"""kiln pin"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def pin(
    file: Annotated[Path, typer.Argument(metavar="REQUIREMENTS", help="A requirements file.")],
    wheels: Annotated[
        Path, typer.Option(metavar="DIR", help="A build's output folder, or any folder of wheels.")
    ],
    public: Annotated[
        bool, typer.Option("--public", help="Pin the public versions, without their local parts.")
    ] = False,
    release: Annotated[
        bool, typer.Option("--release", help="Fail if a requirement on a direct URL remains.")
    ] = False,
) -> None:
    """Print a requirements file with these wheels pinned, adding any that it lacks."""
    from kiln.wheels import folder, requirements
    from kiln.wheels.pins import Pinner

    pinner = Pinner.of_wheels(
        folder.base_wheels(wheels), lambda text: common.say(f"warning: {text}"), public=public
    )
    print(requirements.pin_with_includes(file, pinner, release=release), end="")
