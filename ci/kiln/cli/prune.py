"""kiln prune"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kiln.cli import common
from kiln.errors import InputError


def prune(
    variants: common.Variants = None,
    keep: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Nightlies of each variant.  [default: the stack's, or 14]"
        ),
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="SHA", help="Keep this commit's as well.")
    ] = None,
    index: Annotated[
        str | None, typer.Option(metavar="DIR_OR_S3", help="Prune this index, and not the stack's.")
    ] = None,
    to: common.Repositories = None,
    staging: common.Staging = None,
    stack: common.Stack = None,
    source: common.Source = Path(),
    dry_run: common.DryRun = False,
    as_json: common.Json = False,
) -> None:
    """Delete the images and wheels of old nightlies."""
    import os

    from kiln.images.catalogue import Catalogue
    from kiln.index.pruning import prune_wheels
    from kiln.index.shelf import open_shelf
    from kiln.machine import wiring
    from kiln.release.channel import commit_id, refuse_pull_request
    from kiln.release.layout import layouts
    from kiln.release.pruning import prune_images
    from kiln.release.retention import Retention
    from kiln.stack.load import DEFAULT_STACK, load
    from kiln.stack.model import Release

    if not dry_run:
        refuse_pull_request(os.environ, "prune")
    # An index can be pruned without a stack.
    has_stack = stack or to or not index or (source / DEFAULT_STACK).is_file()
    loaded = load(stack, source) if has_stack else None
    pins = [commit_id(each, "--pin") for each in pin or ()]

    def retention(variant: str) -> Retention:
        spec = loaded.stack.release if loaded else Release()
        if loaded and variant in loaded.stack.variants:
            spec = loaded.select(variant, None).stack.release
        return Retention(keep or spec.keep, (*spec.pinned, *pins))

    # Where places are named, the stack's own are left alone.
    chosen = (
        layouts(loaded, variants or (), staging, to or ()) if loaded and (to or not index) else []
    )
    chosen = [
        replace(c, given_staging=None) if to and not staging else c for c in chosen if c.slots
    ]
    indices: dict[str, list[str]] = {index: variants or []} if index else {}
    if loaded and not (index or to):
        for name in variants or loaded.stack.variants:
            if address := loaded.select(name, None).index:
                indices.setdefault(address, []).append(name)
    if not (chosen or indices):
        raise InputError(
            "there is nothing to prune",
            "Set release.repositories or release.index in the stack, or pass --to or --index.",
        )

    async def job() -> list[str]:
        async with wiring.host_registries() as registries:
            return await prune_images(Catalogue(registries), chosen, retention, dry_run=dry_run)

    images = common.run(job, common.RESUME) if chosen else []
    wheels = [
        folder
        for address, names in indices.items()
        for folder in prune_wheels(open_shelf(address), retention, names, dry_run=dry_run)
    ]
    if as_json:
        print(json.dumps({"dry_run": dry_run, "images": images, "wheels": wheels}, indent=2))
    else:
        verb = "would delete" if dry_run else "deleted"
        print("\n".join(f"{verb} {name}" for name in (*images, *wheels)) or "Nothing to delete.")
