"""kiln manifest"""

from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError


def manifest(
    variants: common.Variants = None,
    commit: common.Commit = None,
    if_ready: Annotated[
        bool, typer.Option("--if-ready", help="Pass over a variant that lacks a platform.")
    ] = False,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="IMAGE", help="First stage this image, as one from plain Bake."),
    ] = None,
    add_base: Annotated[
        list[str] | None, typer.Option(metavar="IMAGE", help="The same, for a base image.")
    ] = None,
    version: common.Version = None,
    stack: common.Stack = None,
    source: common.Source = Path(),
    staging: common.Staging = None,
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Join a commit's staged platforms under one tag for each variant."""
    from kiln.images.reference import Reference
    from kiln.machine import checkout, wiring
    from kiln.release.joining import join
    from kiln.release.layout import layouts
    from kiln.release.report import Report
    from kiln.release.staging import stage
    from kiln.stack.load import load

    loaded = load(stack, source)
    chosen = layouts(loaded, variants or (), staging)
    sha = checkout.commit_of(checkout.home_of(loaded), commit)
    added = [
        (kind, Reference.to_read(text, "--add"))
        for kind, texts in (("base", add_base), ("runtime", add))
        for text in texts or ()
    ]
    if added and (len(chosen) != 1 or dry_run):
        raise InputError("--add takes one variant, and no --dry-run", "Name the images' variant.")
    if added:
        revision = checkout.revision_of(loaded, version, with_changes=False)
        version = revision.version if version or revision.commit == sha else None
        if version is None:
            raise InputError("git does not say which version these images hold", "Pass --version.")

    async def job() -> Report:
        async with wiring.host_registries() as registries:
            for kind, image in added:
                await stage(registries, chosen[0], image, kind, sha, str(version))
            return await join(registries, chosen, sha, if_ready=if_ready, dry_run=dry_run)

    common.show(common.run(job, common.RESUME), as_json)
