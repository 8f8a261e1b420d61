"""kiln prune"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def prune(
    variants: common.Variants = None,
    keep: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How many nightlies of each variant to keep.  "
            "[default: the stack's release.keep, or 14]",
        ),
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="SHA", help="Also keep this commit's nightly.")
    ] = None,
    index: Annotated[
        str | None,
        typer.Option(metavar="DIR_OR_S3", help="Prune this wheel index instead of the stack's."),
    ] = None,
    to: common.Repositories = None,
    staging: common.Staging = None,
    stack: common.Stack = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Delete the images and wheels of old nightlies."""
    from kiln.commands import prune as pruning

    job = partial(
        pruning.prune,
        stack,
        source,
        variants or (),
        keep=keep,
        pin=pin or (),
        index=index,
        to=to or (),
        staging=staging,
        dry_run=dry_run,
    )
    images, wheels = common.run(job, common.RESUME)
    if as_json:
        print(json.dumps({"dry_run": dry_run, "images": images, "wheels": wheels}, indent=2))
    else:
        verb = "would delete" if dry_run else "deleted"
        print("\n".join(f"{verb} {name}" for name in (*images, *wheels)) or "Nothing to delete.")
