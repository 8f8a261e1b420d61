"""`manifest`, `promote`, `prune` and `publish`: give builds public names, and remove old ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from anyio import to_thread

from kiln.commands.environment import Environment
from kiln.errors import InputError
from kiln.oci.catalogue import Catalogue
from kiln.oci.reference import Reference
from kiln.release.channel import Channel, commit_id, refuse_pull_request, retention_of
from kiln.release.images import promotion
from kiln.release.images.layout import Report, layouts
from kiln.release.images.prune import prune_images
from kiln.release.images.staging import join, stage
from kiln.release.index.prune import prune_wheels
from kiln.release.index.publish import Published, PublishOptions, publish
from kiln.release.index.rehearsal import Rehearsal
from kiln.release.index.wheel_set import WheelSet
from kiln.release.kernel_loss import AllowedKernelLoss
from kiln.release.pypi import Pypi, Uploaded, is_sdist_output
from kiln.resources import DEFAULT_STACK
from kiln.stack.loaded import LoadedStack


@dataclass(frozen=True)
class Pruned:
    """The images, and the index's folders of wheels, that `prune` deleted."""

    dry_run: bool
    images: list[str]
    wheels: list[str]

    def __str__(self) -> str:
        verb = "would delete" if self.dry_run else "deleted"
        lines = [f"{verb} {name}\n" for name in (*self.images, *self.wheels)]
        return "".join(lines) or "Nothing to delete.\n"


async def manifest(
    env: Environment,
    variants: Sequence[str],
    *,
    commit: str | None,
    staging: str | None = None,
    add: Sequence[str] = (),
    add_base: Sequence[str] = (),
    version: str | None = None,
    if_ready: bool = False,
    dry_run: bool = False,
) -> Report:
    """Joins a commit's staged platforms. `add` and `add_base` are images to stage first."""
    loaded = env.load_stack()
    chosen, sha = layouts(loaded, variants, staging), env.commit_of(loaded, commit)
    added = [
        (kind, Reference.to_read(text, "--add"))
        for kind, texts in (("base", add_base), ("runtime", add))
        for text in texts
    ]
    if added and (len(chosen) != 1 or dry_run):
        raise InputError("--add takes one variant, and no --dry-run", "Name the images' variant.")
    if added:
        revision = env.revision(loaded, version, with_changes=False)
        version = revision.version if version or revision.commit == sha else None
        if version is None:
            raise InputError("git does not say which version these images hold", "Pass --version.")
    async with env.registries(env.settings()) as registries:
        for kind, image in added:
            await stage(registries, chosen[0], image, kind, sha, str(version))
        return await join(registries, chosen, sha, if_ready=if_ready, dry_run=dry_run)


async def promote(
    env: Environment,
    variants: Sequence[str],
    channel: Channel,
    *,
    commit: str | None,
    tag: str | None,
    rollback: bool = False,
    staging: str | None = None,
    to: Sequence[str] = (),
    sign: str | None = None,
    dry_run: bool = False,
    allow_dropped_kernels: bool = False,
) -> Report:
    """Moves a channel to a commit's staged images or, with `rollback`, back to earlier ones."""
    loaded = env.load_stack()
    refuse_pull_request(env.ci_variables, "be promoted")
    if tag and channel is not Channel.release:
        raise InputError("a nightly has no git tag", "Pass --channel release, or --commit.")
    chosen = layouts(loaded, variants, staging, to)
    if allow_dropped_kernels:
        any_loss = AllowedKernelLoss(everything=True)
        chosen = [replace(each, dropped_kernels=any_loss) for each in chosen]
    signer = await env.signer(sign) if sign else None
    async with env.registries(env.settings()) as registries:
        catalogue = Catalogue(registries)
        if rollback:
            back = env.commit_of(loaded, commit) if commit else None
            return await promotion.roll_back(catalogue, chosen, channel, back, tag, dry_run=dry_run)
        sha = env.commit_of(loaded, commit or tag)
        tags = env.tags_of(loaded, sha, tag)
        return await promotion.promote(
            catalogue, chosen, channel, sha, tags, dry_run=dry_run, sign=signer
        )


async def prune(
    env: Environment,
    variants: Sequence[str],
    *,
    keep: int | None,
    pin: Sequence[str] = (),
    index: str | None = None,
    to: Sequence[str] = (),
    staging: str | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Deletes old nightlies. If `index` or `to` names a place, the stack's own are left alone."""
    if keep is not None and keep < 1:
        raise InputError(f"--keep {keep} is not a number of nightlies", "Pass 1 or more.")
    if not dry_run:
        refuse_pull_request(env.ci_variables, "prune")
    # An index can be pruned without a stack.
    has_stack = env.stack or to or not index or (env.source / DEFAULT_STACK).is_file()
    loaded = env.load_stack() if has_stack else None
    retention = partial(retention_of, loaded, keep, [commit_id(each, "--pin") for each in pin])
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
            "Set release.repositories or release.index in the stack. The kiln command also takes "
            "--to and --index.",
        )
    # A wrong address is found before any image is deleted.
    storages = [await to_thread.run_sync(env.index_storage, address) for address in indices]
    async with env.registries(env.settings()) as registries:
        images = await prune_images(Catalogue(registries), chosen, retention, dry_run=dry_run)
    wheels: list[str] = []
    for storage, names in zip(storages, indices.values(), strict=True):
        wheels += await to_thread.run_sync(
            partial(prune_wheels, storage, retention, names, dry_run=dry_run)
        )
    return Pruned(dry_run, images, wheels)


def publish_wheels(
    env: Environment,
    folder: Path,
    to: str | None,
    options: PublishOptions,
    *,
    tag: str | None,
    engine: str | None = None,
    rehearse: bool = True,
) -> Published:
    """Adds wheels to an index. The stack and git fill in what `to` and `options` leave out.

    This blocks, so async code calls it in a thread.
    """
    if channel := options.channel:
        refuse_pull_request(env.ci_variables, f"move the {channel} channel")
    wheel_set = WheelSet.read(folder, engine)
    variant = options.variant or wheel_set.variant
    if env.stack or not to:
        loaded = env.load_stack(variant)
        if not to:
            to = loaded.index
            options = replace(options, url=options.url or loaded.stack.release.index_url)
        if not wheel_set.receipt:
            options = replace(
                options,
                platforms=options.platforms or loaded.stack.variants[loaded.variant].platforms,
                is_default=options.is_default or loaded.variant == loaded.stack.default_variant,
            )
    if channel and (found := _stack_if_any(env, variant)):
        release = found.stack.release
        options = replace(
            options,
            allow_older=options.allow_older or release.older_nightlies,
            dropped_kernels=replace(options.dropped_kernels, patterns=release.dropped_kernels),
        )
    if not to:
        raise InputError("there is no index", "Pass --to, or set release.index in the stack.")
    if channel is Channel.release:
        tags = env.tags_of(_stack_if_any(env), options.commit or wheel_set.commit, tag)
        options = replace(options, tags=tags)
    storage = env.index_storage(to)
    rehearsal = Rehearsal(env.settings(), options.url or storage.url) if rehearse else None
    options = replace(options, url=options.url or env.index_url(to))
    return publish(storage, wheel_set, options, rehearsal)


def publish_pypi(
    env: Environment,
    folders: Sequence[Path],
    *,
    tag: str | None,
    engine: str | None = None,
    repository_url: str | None = None,
    index_url: str | None = None,
    dry_run: bool = False,
) -> Uploaded:
    """Uploads the engine's wheels and sdist. This blocks, so async code calls it in a thread."""
    refuse_pull_request(env.ci_variables, "upload to PyPI")
    wheel_sets = [WheelSet.read(f, engine) for f in folders if not is_sdist_output(f)]
    if not wheel_sets:
        raise InputError("there is no wheel to upload", "Name the output of a build of the wheels.")
    commits = {wheel_set.commit for wheel_set in wheel_sets}
    if len(commits) > 1:
        raise InputError("these outputs were built from different commits", "Build them from one.")
    tags = env.tags_of(_stack_if_any(env), commits.pop(), tag)
    target = Pypi(env.settings(), repository_url, index_url, env.ci_variables)
    return target.publish(wheel_sets, folders, tags, dry_run=dry_run)


def _stack_if_any(env: Environment, variant: str | None = None) -> LoadedStack | None:
    """Wheels can be published without a stack."""
    try:
        return env.load_stack(variant)
    except InputError:
        return None
