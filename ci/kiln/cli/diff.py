"""kiln diff"""

from typing import Annotated

import typer

from kiln.cli import common


def diff(
    old: Annotated[str, typer.Argument(metavar="A", help="An image, or a receipt.json.")],
    new: Annotated[
        str, typer.Argument(metavar="B", help="The image or receipt.json to compare with A.")
    ],
    platform: common.ImagePlatform = None,
    as_json: common.Json = False,
) -> None:
    """Show what changed between two builds, and which layers users must pull."""
    from kiln.host.environment import host_registries
    from kiln.reproduce import diff as diffing
    from kiln.reproduce.original import find

    async def job() -> diffing.Diff:
        async with host_registries() as registries:
            return diffing.diff(*[await find(name, registries, platform) for name in (old, new)])

    common.show(common.run(job, ""), as_json)
