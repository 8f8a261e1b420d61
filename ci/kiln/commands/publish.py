"""`kiln publish`, with this checkout's stack and tags."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kiln.errors import InputError
from kiln.host.checkout import home_in, tags_of
from kiln.host.mirrors import host_settings
from kiln.release.channel import Channel, refuse_pull_request
from kiln.release.index import open_storage
from kiln.release.index.publish import Published, PublishOptions, publish
from kiln.release.index.rehearsal import Rehearsal
from kiln.release.index.wheel_set import WheelSet
from kiln.release.pypi import Pypi, Uploaded
from kiln.stack.load import load


def publish_wheels(
    folder: Path,
    to: str | None,
    options: PublishOptions,
    *,
    stack: str | None,
    source: Path,
    tag: str | None,
    engine: str | None,
    rehearse: bool,
) -> Published:
    """The stack and git fill in what `to` and `options` leave out."""
    if channel := options.channel:
        refuse_pull_request(os.environ, f"move the {channel} channel")
    wheel_set = WheelSet.read(folder, engine)
    if stack or not to:
        loaded = load(stack, source, (), options.variant or wheel_set.variant)
        if not to:
            to = loaded.index
            options = replace(options, url=options.url or loaded.stack.release.index_url)
        if not wheel_set.receipt:
            options = replace(
                options,
                platforms=options.platforms or loaded.stack.variants[loaded.variant].platforms,
                is_default=options.is_default or loaded.variant == loaded.stack.default_variant,
            )
    if channel:
        options = _with_exceptions(options, stack, source, options.variant or wheel_set.variant)
    if not to:
        raise InputError("there is no index", "Pass --to, or set release.index in the stack.")
    if channel is Channel.release:
        tags = tags_of(home_in(source, stack), options.commit or wheel_set.commit, tag)
        options = replace(options, tags=tags)
    storage = open_storage(to)
    rehearsal = Rehearsal(host_settings(), options.url or storage.url) if rehearse else None
    return publish(storage, wheel_set, options, rehearsal)


def _with_exceptions(
    options: PublishOptions, stack: str | None, source: Path, variant: str | None
) -> PublishOptions:
    """Wheels can be published without a stack, and then only the options make exceptions."""
    try:
        release = load(stack, source, (), variant).stack.release
    except InputError:
        return options
    return replace(
        options,
        allow_older=options.allow_older or release.older_nightlies,
        dropped_kernels=replace(options.dropped_kernels, patterns=release.dropped_kernels),
    )


def publish_pypi(
    folders: Sequence[Path],
    *,
    source: Path,
    tag: str | None,
    engine: str | None,
    repository_url: str | None,
    index_url: str | None,
    dry_run: bool,
) -> Uploaded:
    refuse_pull_request(os.environ, "upload to PyPI")
    wheel_sets = [WheelSet.read(folder, engine) for folder in folders]
    commits = {wheel_set.commit for wheel_set in wheel_sets}
    if len(commits) > 1:
        raise InputError("these outputs were built from different commits", "Build them from one.")
    tags = tags_of(home_in(source), commits.pop(), tag)
    target = Pypi(host_settings(), repository_url, index_url)
    return target.publish(wheel_sets, tags, dry_run=dry_run)
