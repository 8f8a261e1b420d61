"""`kiln manifest` and `kiln promote`, with this checkout's commits and tags."""

import os
from collections.abc import Sequence
from dataclasses import replace

from kiln.errors import InputError
from kiln.host import checkout, logins
from kiln.host.environment import host_registries
from kiln.oci.catalogue import Catalogue
from kiln.oci.reference import Reference
from kiln.release.channel import Channel, refuse_pull_request
from kiln.release.images import promotion
from kiln.release.images.layout import Report, layouts
from kiln.release.images.staging import join, stage
from kiln.release.kernel_loss import AllowedKernelLoss
from kiln.stack.loaded import LoadedStack


async def join_platforms(
    loaded: LoadedStack,
    variants: Sequence[str],
    *,
    commit: str | None,
    staging: str | None,
    add: Sequence[str],
    add_base: Sequence[str],
    version: str | None,
    if_ready: bool,
    dry_run: bool,
) -> Report:
    chosen = layouts(loaded, variants, staging)
    sha = checkout.commit_of(checkout.home_of(loaded), commit)
    added = [
        (kind, Reference.to_read(text, "--add"))
        for kind, texts in (("base", add_base), ("runtime", add))
        for text in texts
    ]
    if added and (len(chosen) != 1 or dry_run):
        raise InputError("--add takes one variant, and no --dry-run", "Name the images' variant.")
    if added:
        revision = checkout.revision_of(loaded, version, with_changes=False)
        version = revision.version if version or revision.commit == sha else None
        if version is None:
            raise InputError("git does not say which version these images hold", "Pass --version.")

    async with host_registries() as registries:
        for kind, image in added:
            await stage(registries, chosen[0], image, kind, sha, str(version))
        return await join(registries, chosen, sha, if_ready=if_ready, dry_run=dry_run)


async def promote(
    loaded: LoadedStack,
    variants: Sequence[str],
    channel: Channel,
    *,
    commit: str | None,
    tag: str | None,
    rollback: bool,
    staging: str | None,
    to: Sequence[str],
    sign: str | None,
    dry_run: bool,
    allow_dropped_kernels: bool = False,
) -> Report:
    refuse_pull_request(os.environ, "be promoted")
    if tag and channel is not Channel.release:
        raise InputError("a nightly has no git tag", "Pass --channel release, or --commit.")
    chosen, home = layouts(loaded, variants, staging, to), checkout.home_of(loaded)
    if allow_dropped_kernels:
        chosen = [
            replace(each, dropped_kernels=AllowedKernelLoss(everything=True)) for each in chosen
        ]
    signer = logins.Signer.of(sign).sign if sign else None

    async with host_registries() as registries:
        catalogue = Catalogue(registries)
        if rollback:
            back = commit and checkout.commit_of(home, commit)
            return await promotion.roll_back(catalogue, chosen, channel, back, tag, dry_run=dry_run)
        sha = checkout.commit_of(home, commit or tag)
        tags = checkout.tags_of(home, sha, tag)
        return await promotion.promote(
            catalogue, chosen, channel, sha, tags, dry_run=dry_run, sign=signer
        )
