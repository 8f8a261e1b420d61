"""kiln manifest"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common


def manifest(
    variants: common.Variants = None,
    commit: common.Commit = None,
    if_ready: Annotated[
        bool,
        typer.Option(
            "--if-ready", help="Skip a variant that lacks a platform, instead of failing."
        ),
    ] = False,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IMAGE",
            help="First stage this runtime image, such as one that plain Bake pushed.",
        ),
    ] = None,
    add_base: Annotated[
        list[str] | None, typer.Option(metavar="IMAGE", help="First stage this base image.")
    ] = None,
    version: common.Version = None,
    stack: common.Stack = None,
    source: common.Source = Path(),
    staging: common.Staging = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Join a commit's staged platforms under one tag for each variant."""
    from kiln.commands.promotion import join_platforms
    from kiln.stack.load import load

    job = partial(
        join_platforms,
        load(stack, source),
        variants or (),
        commit=commit,
        staging=staging,
        add=add or (),
        add_base=add_base or (),
        version=version,
        if_ready=if_ready,
        dry_run=dry_run,
    )
    common.show(common.run(job, common.RESUME), as_json)
