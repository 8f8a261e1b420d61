"""`kiln prune`: finds the repositories and indices to prune, in the stack or the options."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from anyio import to_thread

from kiln.errors import InputError
from kiln.host.environment import host_registries
from kiln.oci.catalogue import Catalogue
from kiln.release.channel import commit_id, refuse_pull_request, retention_of
from kiln.release.images.layout import layouts
from kiln.release.images.prune import prune_images
from kiln.release.index import open_storage
from kiln.release.index.prune import prune_wheels
from kiln.stack.load import DEFAULT_STACK, load


async def prune(
    stack: str | None,
    source: Path,
    variants: Sequence[str],
    *,
    keep: int | None,
    pin: Sequence[str],
    index: str | None,
    to: Sequence[str],
    staging: str | None,
    dry_run: bool,
) -> tuple[list[str], list[str]]:
    """Returns the images and the folders of wheels that were deleted."""
    if not dry_run:
        refuse_pull_request(os.environ, "prune")
    # An index can be pruned without a stack.
    has_stack = stack or to or not index or (source / DEFAULT_STACK).is_file()
    loaded = load(stack, source) if has_stack else None
    pins = [commit_id(each, "--pin") for each in pin]

    retention = partial(retention_of, loaded, keep, pins)

    # Where places are named, the stack's own are left alone.
    chosen = layouts(loaded, variants, staging, to) if loaded and (to or not index) else []
    chosen = [
        replace(c, given_staging=None) if to and not staging else c for c in chosen if c.slots
    ]
    indices: dict[str, list[str]] = {index: list(variants)} if index else {}
    if loaded and not (index or to):
        for name in variants or loaded.stack.variants:
            if address := loaded.select(name, None).index:
                indices.setdefault(address, []).append(name)
    if not (chosen or indices):
        raise InputError(
            "there is nothing to prune",
            "Set release.repositories or release.index in the stack, or pass --to or --index.",
        )

    async with host_registries() as registries:
        images = await prune_images(Catalogue(registries), chosen, retention, dry_run=dry_run)
    wheels: list[str] = []
    for address, names in indices.items():
        work = partial(prune_wheels, open_storage(address), retention, names, dry_run=dry_run)
        wheels += await to_thread.run_sync(work)
    return images, wheels
