"""kiln promote"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.release.channel import Channel


def promote(
    channel: Annotated[
        Channel,
        typer.Option(metavar="nightly|release", help="The channel whose tags the images get."),
    ],
    variants: common.Variants = None,
    commit: common.Commit = None,
    tag: common.GitTag = None,
    rollback: Annotated[
        bool,
        typer.Option(
            "--rollback",
            help="Move the aliases back to --commit or --tag, or else to the previous build.",
        ),
    ] = False,
    stack: common.Stack = None,
    source: common.Source = Path(),
    staging: common.Staging = None,
    to: common.Repositories = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
    sign: common.Sign = None,
    allow_dropped_kernels: common.AllowDroppedKernels = False,
) -> None:
    """Give a commit's staged images their public names, and move the aliases forward."""
    from kiln.commands import promotion
    from kiln.stack.load import load

    job = partial(
        promotion.promote,
        load(stack, source),
        variants or (),
        channel,
        commit=commit,
        tag=tag,
        rollback=rollback,
        staging=staging,
        to=to or (),
        sign=sign,
        dry_run=dry_run,
        allow_dropped_kernels=allow_dropped_kernels,
    )
    common.show(common.run(job, common.RESUME), as_json)
