"""The release functions' work, inside a module."""

from collections.abc import Sequence
from dataclasses import replace

from anyio import to_thread

from kiln.dagger_module.inputs import ModuleInputs
from kiln.errors import InputError
from kiln.oci.catalogue import Catalogue
from kiln.release.channel import Channel, whole_commit_id
from kiln.release.images import joining, promotion
from kiln.release.images.layout import layouts
from kiln.release.index.publishing import PublishOptions, publish
from kiln.release.index.rehearsal import Rehearsal
from kiln.release.index.s3 import S3Storage
from kiln.release.index.wheel_set import WheelSet
from kiln.store.location import S3Location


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
        return str(await joining.join(registries, chosen, whole_commit_id(commit), dry_run=dry_run))


async def promote(
    inputs: ModuleInputs,
    channel: str,
    commit: str,
    tag: str,
    variants: Sequence[str],
    *,
    dry_run: bool,
) -> str:
    loaded, context = await inputs.open()
    chosen, tags = layouts(loaded, variants), [tag] if tag else []
    async with context.registries as registries:
        report = await promotion.promote(
            Catalogue(registries),
            chosen,
            channel_of(channel),
            whole_commit_id(commit),
            tags,
            dry_run=dry_run,
        )
    return str(report)
