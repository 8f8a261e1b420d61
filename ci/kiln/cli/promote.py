"""kiln promote"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError
from kiln.release.channel import Channel


def promote(
    channel: Annotated[
        Channel, typer.Option(metavar="nightly|release", help="Which names the images get.")
    ],
    variants: common.Variants = None,
    commit: common.Commit = None,
    tag: common.GitTag = None,
    rollback: Annotated[
        bool,
        typer.Option("--rollback", help="Move the aliases back: to --commit or --tag, or by one."),
    ] = False,
    stack: common.Stack = None,
    source: common.Source = Path(),
    staging: common.Staging = None,
    to: common.Repositories = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
    sign: common.Sign = None,
) -> None:
    """Give a commit's staged images their public names, and move the aliases forward."""
    import os

    from kiln.images.catalogue import Catalogue
    from kiln.machine import attesting, checkout, wiring
    from kiln.release import promotion
    from kiln.release.channel import refuse_pull_request
    from kiln.release.layout import layouts
    from kiln.release.report import Report
    from kiln.stack.load import load

    refuse_pull_request(os.environ, "be promoted")
    if tag and channel is not Channel.release:
        raise InputError("a nightly has no git tag", "Pass --channel release, or --commit.")
    loaded = load(stack, source)
    chosen, home = layouts(loaded, variants or (), staging, to or ()), checkout.home_of(loaded)

    signer = attesting.Signer.of(sign).sign if sign else None

    async def job() -> Report:
        async with wiring.host_registries() as registries:
            catalogue = Catalogue(registries)
            if rollback:
                back = commit and checkout.commit_of(home, commit)
                return await promotion.roll_back(
                    catalogue, chosen, channel, back, tag, dry_run=dry_run
                )
            sha = checkout.commit_of(home, commit or tag)
            tags = checkout.tags_of(home, sha, tag)
            return await promotion.promote(
                catalogue, chosen, channel, sha, tags, dry_run=dry_run, sign=signer
            )

    common.show(common.run(job, common.RESUME), as_json)
