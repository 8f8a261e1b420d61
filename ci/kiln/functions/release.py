"""The release functions' work, inside a module."""

from collections.abc import Sequence
from dataclasses import replace

from anyio import to_thread

from kiln.errors import InputError
from kiln.functions.surroundings import Surroundings
from kiln.images.catalogue import Catalogue
from kiln.index.offer import Offer
from kiln.index.publishing import Order, publish
from kiln.index.rehearsal import Rehearsal
from kiln.index.s3 import S3Shelf
from kiln.release import joining, promotion
from kiln.release.channel import Channel, whole_commit_id
from kiln.release.layout import layouts
from kiln.store.location import S3Location


def channel_of(text: str) -> Channel:
    if text not in list(Channel):
        raise InputError(f'there is no channel "{text}"', "Choose nightly or release.")
    return Channel(text)


async def publish_wheels(output: Surroundings, to: str, order: Order, *, rehearse: bool) -> str:
    offer, settings = Offer.read(await output.export()), await output.settings()
    shelf = S3Shelf(await output.caches.reach(to))
    # The command is printed for the caller, who does not go through the engine's tunnel.
    shown = replace(order, url=order.url or S3Shelf(S3Location.parse(to)).url)
    rehearsal = Rehearsal(settings, order.url or shelf.url) if rehearse else None
    return str(await to_thread.run_sync(publish, shelf, offer, shown, rehearsal))


async def manifest(
    surroundings: Surroundings, commit: str, variants: Sequence[str], staging: str, *, dry_run: bool
) -> str:
    loaded, context = await surroundings.open()
    chosen = layouts(loaded, variants, staging)
    async with context.registries as registries:
        return str(await joining.join(registries, chosen, whole_commit_id(commit), dry_run=dry_run))


async def promote(
    surroundings: Surroundings,
    channel: str,
    commit: str,
    tag: str,
    variants: Sequence[str],
    *,
    dry_run: bool,
) -> str:
    loaded, context = await surroundings.open()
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
