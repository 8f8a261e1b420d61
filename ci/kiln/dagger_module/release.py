"""The release functions' work, inside a module."""

import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import dagger
from anyio import to_thread

from kiln import process
from kiln.dagger_module import attesting
from kiln.dagger_module.commands import SCRATCH
from kiln.dagger_module.inputs import ModuleInputs
from kiln.dagger_module.signing import Signing
from kiln.errors import InputError, ServiceError
from kiln.oci.catalogue import Catalogue
from kiln.release.channel import Channel, commit_id, retention_of, whole_commit_id
from kiln.release.images import promotion
from kiln.release.images.layout import layouts
from kiln.release.images.prune import prune_images
from kiln.release.images.staging import join
from kiln.release.index.prune import prune_wheels
from kiln.release.index.publish import PublishOptions, publish
from kiln.release.index.rehearsal import Rehearsal
from kiln.release.index.s3 import S3Storage
from kiln.release.index.wheel_set import WheelSet
from kiln.release.kernel_loss import AllowedKernelLoss
from kiln.release.pypi import Pypi
from kiln.s3.location import S3Location
from kiln.sources.index import Index, find_uv


def channel_of(text: str) -> Channel:
    if text not in list(Channel):
        raise InputError(f'there is no channel "{text}"', "Choose nightly or release.")
    return Channel(text)


async def publish_wheels(
    output: ModuleInputs, to: str, options: PublishOptions, *, rehearse: bool
) -> str:
    wheel_set, settings = WheelSet.read(await output.export()), await output.settings()
    storage = S3Storage(await output.caches.reach(to))
    # The command is printed for the caller, who does not go through the engine's tunnel.
    shown = replace(options, url=options.url or S3Storage(S3Location.parse(to)).url)
    rehearsal = Rehearsal(settings, options.url or storage.url) if rehearse else None
    return str(await to_thread.run_sync(publish, storage, wheel_set, shown, rehearsal))


async def manifest(
    inputs: ModuleInputs, commit: str, variants: Sequence[str], staging: str, *, dry_run: bool
) -> str:
    loaded, context = await inputs.open()
    chosen = layouts(loaded, variants, staging)
    async with context.registries as registries:
        return str(await join(registries, chosen, whole_commit_id(commit), dry_run=dry_run))


async def promote(
    inputs: ModuleInputs,
    channel: str,
    commit: str,
    tag: str,
    variants: Sequence[str],
    *,
    dry_run: bool,
    signing: Signing | None = None,
    allow_dropped_kernels: bool = False,
) -> str:
    loaded, context = await inputs.open()
    chosen, tags = layouts(loaded, variants), [tag] if tag else []
    if allow_dropped_kernels:
        chosen = [
            replace(each, dropped_kernels=AllowedKernelLoss(everything=True)) for each in chosen
        ]
    sign = await attesting.signer(signing, context) if signing else None
    async with context.registries as registries:
        report = await promotion.promote(
            Catalogue(registries),
            chosen,
            channel_of(channel),
            whole_commit_id(commit),
            tags,
            dry_run=dry_run,
            sign=sign,
        )
    return str(report)


async def roll_back(
    inputs: ModuleInputs,
    channel: str,
    commit: str,
    tag: str,
    variants: Sequence[str],
    *,
    dry_run: bool,
) -> str:
    loaded, context = await inputs.open()
    chosen, back = layouts(loaded, variants), whole_commit_id(commit) if commit else None
    async with context.registries as registries:
        report = await promotion.roll_back(
            Catalogue(registries), chosen, channel_of(channel), back, tag or None, dry_run=dry_run
        )
    return str(report)


async def prune(
    inputs: ModuleInputs, variants: Sequence[str], keep: int, pins: Sequence[str], *, dry_run: bool
) -> str:
    if keep < 0:
        raise InputError(f"--keep {keep} is not a number of nightlies", "Pass 1 or more.")
    loaded, context = await inputs.open()
    retention = partial(retention_of, loaded, keep, [commit_id(each, "--pin") for each in pins])
    chosen = [each for each in layouts(loaded, variants) if each.slots]
    indices = {name: loaded.select(name, None).index for name in variants or loaded.stack.variants}
    if not (chosen or any(indices.values())):
        raise InputError(
            "there is nothing to prune", "Set release.repositories or release.index in the stack."
        )
    async with context.registries as registries:
        gone = await prune_images(Catalogue(registries), chosen, retention, dry_run=dry_run)
    for address in filter(None, dict.fromkeys(indices.values())):
        storage = S3Storage(await inputs.caches.reach(address))
        names = [name for name in indices if indices[name] == address]
        gone += await to_thread.run_sync(
            partial(prune_wheels, storage, retention, names, dry_run=dry_run)
        )
    verb = "would delete" if dry_run else "deleted"
    return "\n".join(f"{verb} {name}" for name in gone) or "Nothing to delete."


async def publish_pypi(
    inputs: ModuleInputs,
    dists: Sequence[dagger.Directory],
    tag: str,
    login: tuple[str, dagger.Secret | None],
    urls: tuple[str, str],
    *,
    dry_run: bool,
) -> str:
    """`urls` are those of the upload and of the index."""
    folders = [await dist.export(str(SCRATCH / f"dist-{n}")) for n, dist in enumerate(dists)]
    wheel_sets = [WheelSet.read(Path(folder)) for folder in folders]
    if len({each.commit for each in wheel_sets}) != 1:
        raise InputError("--dists must name builds of one commit", "Build them from one.")
    settings = await inputs.settings()
    # Few calls need twine, so the module installs it only here.
    with Index(settings).variables() as env:
        command = [find_uv(), "pip", "install", f"--python={sys.executable}", "twine>=6"]
        if not (done := process.run(command, env=env)).ok:
            raise ServiceError(f"twine cannot be installed: {done.complaint}", "Check --mirrors.")
    importlib.invalidate_caches()
    if login[1]:
        os.environ.update(TWINE_USERNAME=login[0], TWINE_PASSWORD=await login[1].plaintext())
    target = Pypi(settings, urls[0] or None, urls[1] or None)
    return str(
        await to_thread.run_sync(partial(target.publish, wheel_sets, [tag], dry_run=dry_run))
    )
