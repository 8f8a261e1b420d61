"""Publishes a build's wheels: the files, the commit's view, a rehearsal, and then the channel."""

import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from packaging.version import Version

from kiln.binaries import library
from kiln.errors import InputError, ServiceError
from kiln.release import kernel_loss
from kiln.release.channel import Channel, commit_id, require_tag
from kiln.release.index import pages, prune
from kiln.release.index.rehearsal import Rehearsal, installs
from kiln.release.index.storage import IndexStorage
from kiln.release.index.view import (
    NIGHTLY,
    RECORD,
    IndexBuild,
    IndexFile,
    Place,
    View,
    as_version,
    build_in,
    check_same,
    forward,
    with_build,
    with_claims,
)
from kiln.release.index.wheel_set import Wheel, WheelSet, unsupported_systems
from kiln.release.kernel_loss import AllowedKernelLoss
from kiln.stack.fields import NAME, PLATFORMS, index_url

_TRIES = 10


class _PrunedError(ServiceError):
    def __init__(self) -> None:
        super().__init__("a prune keeps deleting the wheels of this build", "Try again.")


@dataclass(frozen=True)
class PublishOptions:
    """The options of a publication. Those that are left out come from the build's receipt."""

    variant: str | None = None
    commit: str | None = None
    channel: Channel | None = None
    # The commit's git tags.
    tags: Sequence[str] = ()
    platforms: Sequence[str] = ()
    is_default: bool = False
    url: str | None = None
    dry_run: bool = False
    allow_older: bool = False
    dropped_kernels: AllowedKernelLoss = field(default_factory=AllowedKernelLoss)


@dataclass
class Published:
    dry_run: bool
    # The views that show this build.
    views: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Python and machine -> the command.
    commands: dict[str, str] = field(default_factory=dict)
    rehearsed: bool = False
    # Where the wheels will not install.
    limits: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        verb = "would publish" if self.dry_run else "published"
        proof = "rehearsed with pip and uv" if self.rehearsed else "not rehearsed"
        lines = [*(f"{verb} {view}" for view in self.views), *self.notes, *self.limits]
        lines += [f"# {target}, {proof}\n{command}" for target, command in self.commands.items()]
        return "".join(f"{line}\n" for line in lines)


def publish(
    storage: IndexStorage, wheel_set: WheelSet, options: PublishOptions, rehearsal: Rehearsal | None
) -> Published:
    own, build = _identify(wheel_set, options)
    try:
        url = index_url(options.url).removesuffix("/") + "/" if options.url else storage.url
    except ValueError as error:
        raise InputError.of_value("--url", error) from None
    channel = _places(own, build, options)
    known = own.read(storage)
    view = with_build(None if known and known.pruned else known, build, nightly=False)
    _check(storage, own, channel, _whole(view, build))
    if wheel_set.is_guess:
        _check_engine(storage, own, build)
    if options.channel is Channel.release:
        _require_kernels(storage, own.variant, build, wheel_set, options.dropped_kernels)
    elif options.channel and not options.allow_older:
        _require_newer(storage, own.variant, build)
    for attempt in count(1):
        try:
            if not options.dry_run:
                view = _add(storage, own, build, wheel_set.wheels, options.channel, channel)
            whole = _whole(view, build)
            done = _described(storage, own, whole, url, options, rehearsal)
            if not options.dry_run:
                ships = options.channel is Channel.nightly and not whole.missing
                own.change(storage, partial(_confirmed, whole, ships=ships))
            break
        except _PrunedError:
            if attempt == _TRIES:
                raise
    build = whole
    done.limits = unsupported_systems(wheel.path.name for wheel in wheel_set.wheels)
    if channel and build.missing:
        done.notes.append(f"{url}{channel[0].folder} waits for {', '.join(build.missing)}.")
        return done
    for place in channel:
        shown = _move(storage, place, build, dry_run=options.dry_run)
        if shown.top_level == build.top_level and (
            place.name != NIGHTLY or shown.commit == build.commit
        ):
            done.views.append(url + place.folder)
            # The root follows the version's view, which may be an earlier commit's.
            build = shown
        else:
            versions = ", ".join(shown.top_level.values())
            done.notes.append(f"{url}{place.folder} stays at {versions}, which is newer.")
    return done


def _identify(wheel_set: WheelSet, options: PublishOptions) -> tuple[Place, IndexBuild]:
    receipt = wheel_set.receipt
    variant, commit = options.variant or wheel_set.variant, options.commit or wheel_set.commit
    if commit and not options.commit and len(commit) < 40:
        raise InputError(f"the receipt has only the start of commit {commit}", "Pass --commit.")
    if not (variant and commit):
        missing = "commit" if variant else "variant"
        raise InputError(f"no receipt names the {missing} of these wheels", f"Pass --{missing}.")
    if not re.fullmatch(NAME, variant) or variant == NIGHTLY:
        raise InputError(f"{variant!r} cannot name a variant's folder", "Use one such as rocm.")
    if unknown := set(options.platforms) - PLATFORMS.keys():
        raise InputError(f"{min(unknown)} is no platform", f"Choose from: {', '.join(PLATFORMS)}.")
    wheel_set.check_is_of(variant, commit_id(commit))
    wheel_set.require_clean()
    build = IndexBuild(
        commit=commit,
        top_level=wheel_set.top_level,
        pinned=wheel_set.pinned,
        declared=tuple(sorted({*(options.platforms or (receipt.platforms if receipt else ()))})),
        is_default=options.is_default or bool(receipt and receipt.is_default),
        pythons=tuple(receipt.pythons if receipt else ()),
        platforms={
            name: tuple(_file(wheel, wheel_set, commit) for wheel in wheels)
            for name, wheels in wheel_set.platforms.items()
        },
    )
    return Place(commit, variant), build


def _file(wheel: Wheel, wheel_set: WheelSet, commit: str) -> IndexFile:
    return wheel.under(commit if wheel.project in wheel_set.top_level else wheel.sha256)


def _places(own: Place, build: IndexBuild, options: PublishOptions) -> list[Place]:
    if options.channel is not Channel.release:
        return [Place(NIGHTLY, own.variant)] if options.channel else []
    version = require_tag(options.tags, build.top_level.values(), build.commit)
    names = [version] if Version(version).is_prerelease else [version, ""]
    return [Place(name, own.variant) for name in names]


def _whole(view: View, build: IndexBuild) -> IndexBuild:
    """This build, with the platforms that others have published."""
    return build_in(view, build) or build


def _check(storage: IndexStorage, own: Place, channel: Sequence[Place], build: IndexBuild) -> None:
    installs(build)
    for place in (own, *channel):
        if place.name in build.top_level.values() and (released := place.read(storage)):
            check_same(released.builds[0], build)
        pages.check_free(storage, place, View(serial=0, builds=(build,)))
        # At the top of a view, projects and variants are folders side by side.
        clashes = {
            name
            for name in ({file.project for file in build.files} if build.is_default else ())
            if name in (NIGHTLY, own.variant) or storage.read(f"{place.top}{name}/{RECORD}")
        }
        if not place.read(storage) and (page := storage.read(f"{place.folder}index.json")):
            clashes |= {own.variant} if b'"versions"' in page.content else set()
        if clashes:
            raise InputError(
                f'"{min(clashes)}" would be both a project of the default variant and a folder',
                "Rename the variant.",
            )


def _check_engine(storage: IndexStorage, own: Place, build: IndexBuild) -> None:
    """Refuses wheels without the index's engine. With no receipt, only earlier builds name it."""
    for name in (NIGHTLY, ""):
        view = Place(name, own.variant).read(storage)
        if view and not view.builds[0].top_level.keys() & {file.project for file in build.files}:
            raise InputError(
                f"there is no wheel of {min(view.builds[0].top_level)}, the engine of this index",
                "Add it, or name the project that takes its place with --engine.",
            )


def _require_newer(storage: IndexStorage, variant: str, build: IndexBuild) -> None:
    """Refuses a nightly below the index's release. pip would never choose it."""
    released, nightly = Place("", variant).read(storage), Place(NIGHTLY, variant).read(storage)
    if not released or not _is_before(build, released.builds[0]):
        return
    # The nightly channel skips a build that is no newer than its current one anyway.
    if nightly and not _is_before(nightly.builds[0], build):
        return
    raise InputError(
        f"this nightly's version, {_versions(build)}, sorts below the release "
        f"{_versions(released.builds[0])} in the same index",
        "Merge the release's tag into this branch, or build with a higher --version. To publish "
        "it all the same, set release.older_nightlies or pass --allow-older.",
    )


def _require_kernels(
    storage: IndexStorage,
    variant: str,
    build: IndexBuild,
    wheels: WheelSet,
    allowed: kernel_loss.AllowedKernelLoss,
) -> None:
    """Refuses a release with fewer kernels than the index's newest release.

    A patch to an older series is not compared, as a later release may have added kernels.
    """
    view = Place("", variant).read(storage)
    if allowed.everything or not view or not _is_before(released := view.builds[0], build):
        return
    for platform in build.platforms.keys() & released.platforms.keys():
        old, new = released.platforms[platform], wheels.platforms[platform]
        same = {file.sha256 for file in old} & {wheel.sha256 for wheel in new}
        before: dict[str, dict[str, int]] = {}
        for file in (file for file in old if file.sha256 not in same):
            with tempfile.TemporaryDirectory() as scratch:
                before |= _counts([storage.fetch(file.path, Path(scratch, file.name))])
        if before:
            after = _counts(wheel.path for wheel in new if wheel.sha256 not in same)
            kernel_loss.check(before, after, f"{variant} {_versions(released)}", allowed)


def _counts(wheels: Iterable[Path]) -> dict[str, dict[str, int]]:
    each = (library.gpu_code_by_library(library.of_wheel(wheel)) for wheel in wheels)
    return {path: counts for found in each for path, counts in found.items()}


def _is_before(one: IndexBuild, other: IndexBuild) -> bool:
    return one.versions_beside(other) < other.versions_beside(one)


def _versions(build: IndexBuild) -> str:
    return ", ".join(build.top_level.values())


def _add(
    storage: IndexStorage,
    own: Place,
    build: IndexBuild,
    wheels: Sequence[Wheel],
    channel: Channel | None,
    targets: Sequence[Place],
) -> View:
    """Adds a build to its commit's view. The module `prune` explains the order of the steps."""
    if (known := own.read(storage)) and known.pruned:
        prune.reopen(storage, own, known)
        known = None
    build = _placed(build, known, prune.Retired(storage))
    # Until the version's view shows the commit, only this flag protects it from a prune.
    releasing = {"released": True} if channel is Channel.release else {}
    releasing = {} if releasing and targets[0].read(storage) else releasing

    def claimed(view: View | None) -> View:
        if view and view.pruned:
            raise _PrunedError
        view = with_claims(view or View(serial=0, builds=()), build.files)
        return view.model_copy(update=releasing)

    def grown(view: View | None) -> View:
        view = _holding(view, build)
        return with_build(view, build, nightly=channel is Channel.nightly)

    view, retired = own.change(storage, claimed), prune.Retired(storage)
    if any(file.path in retired for file in build.files - view.files):
        raise _PrunedError
    _upload(storage, wheels, build.files)
    view = own.change(storage, grown)
    pages.write_pages(storage, own, view)
    return view


def _placed(build: IndexBuild, view: View | None, retired: prune.Retired) -> IndexBuild:
    """The build with each wheel where the view has it already, or else at a path that is free."""
    known = {(file.name, file.sha256): file for file in (view.files if view else ())}

    def place(file: IndexFile) -> IndexFile:
        copies = (file.model_copy(update={"generation": number}) for number in count())
        free = next(each for each in copies if each.path not in retired)
        return known.get((file.name, file.sha256), free)

    platforms = {name: tuple(map(place, files)) for name, files in build.platforms.items()}
    return build.model_copy(update={"platforms": platforms})


def _holding(view: View | None, build: IndexBuild) -> View:
    if view is None or view.pruned or not {file.path for file in build.files} <= view.paths:
        raise _PrunedError
    return view


def _confirmed(build: IndexBuild, view: View | None, *, ships: bool) -> View:
    """Marks a nightly as `shipped`, so no prune deletes it while the channel can move to it."""
    view = _holding(view, build)
    return view.model_copy(update={"shipped": view.shipped or ships})


def _described(
    storage: IndexStorage,
    own: Place,
    build: IndexBuild,
    url: str,
    options: PublishOptions,
    rehearsal: Rehearsal | None,
) -> Published:
    """The commands that install the commit's view, after their rehearsal."""
    done, flat = Published(options.dry_run, [url + own.folder]), False
    if rehearsal and not options.dry_run:
        flat = rehearsal.needs_flat_page(own, min(build.files, key=lambda file: file.name))
        for install in installs(build):
            rehearsal.run(install, own, flat=flat)
        done.rehearsed = True
    elif url == storage.url and url.startswith("http") and not options.dry_run:
        flat = not storage.needs_folder_pages
    done.commands = {
        str(each.target): each.command(url, own, flat=flat) for each in installs(build)
    }
    return done


def _upload(storage: IndexStorage, wheels: Sequence[Wheel], files: Collection[IndexFile]) -> None:
    """Uploads one wheel at a time, so that Ctrl-C works. A large one's parts go in parallel."""
    for wheel in wheels:
        for file in files:
            if (file.name, file.sha256) == (wheel.path.name, wheel.sha256):
                storage.add(file.path, wheel.path)
                storage.add(f"{file.path}.metadata", wheel.metadata)


def _move(storage: IndexStorage, place: Place, build: IndexBuild, *, dry_run: bool) -> IndexBuild:
    """Moves a channel's view to a build, and returns the build that it then shows.

    A view that does not move is rendered too, in case a kill cut its pages short.
    """
    move = forward if place.name in (NIGHTLY, "") else as_version
    if dry_run:
        return move(place.read(storage), build).builds[0]
    view = place.change(storage, lambda view: move(view, build))
    pages.write_pages(storage, place, view)
    return view.builds[0]
