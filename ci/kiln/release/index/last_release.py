"""Compares a build with the newest release in its index."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from kiln.binaries import contents, coverage
from kiln.errors import InputError
from kiln.release import kernel_loss
from kiln.release.index.storage import IndexStorage
from kiln.release.index.view import NIGHTLY, Build, Place
from kiln.release.index.wheel_set import WheelSet


def require_newer(storage: IndexStorage, variant: str, build: Build) -> None:
    """pip takes the highest version, so it would never choose a nightly below the release."""
    released, nightly = Place("", variant).read(storage), Place(NIGHTLY, variant).read(storage)
    if not released or not _is_before(build, released.builds[0]):
        return
    # The nightly channel itself passes over a build that is no newer than the one that it shows.
    if nightly and not _is_before(nightly.builds[0], build):
        return
    raise InputError(
        f"this nightly's version, {_versions(build)}, sorts below the release "
        f"{_versions(released.builds[0])} in the same index",
        "Merge the release's tag into this branch, or build with a higher --version. To publish "
        "it all the same, set release.older_nightlies or pass --allow-older.",
    )


def require_kernels(
    storage: IndexStorage, variant: str, build: Build, wheels: WheelSet, meant: kernel_loss.Meant
) -> None:
    """A patch to an older series is not compared, as a later release may have added kernels."""
    view = Place("", variant).read(storage)
    if meant.everything or not view or not _is_before(released := view.builds[0], build):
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
            kernel_loss.check(before, after, f"{variant} {_versions(released)}", meant)


def _counts(wheels: Iterable[Path]) -> dict[str, dict[str, int]]:
    each = (coverage.counts_by_library(contents.of_wheel(wheel)) for wheel in wheels)
    return {path: counts for found in each for path, counts in found.items()}


def _is_before(one: Build, other: Build) -> bool:
    return one.versions_beside(other) < other.versions_beside(one)


def _versions(build: Build) -> str:
    return ", ".join(build.top_level.values())
