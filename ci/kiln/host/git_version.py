"""Works out a commit's version from the tags of its checkout."""

import re
from pathlib import Path

from packaging.version import Version

from kiln.plan.revision import version_after, version_of_ref
from kiln.sources import git_command

_TAG = re.compile(r"v[0-9].*|[0-9].*\..*")


def version_at_head(folder: Path) -> str | None:
    """The highest tag of HEAD, or else a version between the last release and the next."""
    if own := _tags(folder, "--points-at=HEAD"):
        return str(max(own))
    earlier = _tags(folder, "--merged=HEAD")
    if not earlier:
        return None
    # An old tag with a higher number, from another scheme, loses to the tags that follow it.
    latest = git_command.answer(
        folder, "merge-base", "--independent", *set(earlier.values())
    ).split()
    tag = max(version for version, commit in earlier.items() if commit in latest)
    distance = int(git_command.answer(folder, "rev-list", "--count", f"{earlier[tag]}..HEAD"))
    # A release that was tagged on a side branch is as much in the past as one on this branch.
    aside = _tags(folder, "--no-merged=HEAD", "--no-contains=HEAD")
    series = [each for each in aside if _series(each) == _series(tag)]
    return max((version_after(each, distance) for each in (tag, *series)), key=Version)


def is_shallow(folder: Path) -> bool:
    return git_command.answer(folder, "rev-parse", "--is-shallow-repository") == "true"


def _series(version: Version) -> tuple[int, int, int]:
    return version.epoch, version.major, version.minor


def _tags(folder: Path, *filters: str) -> dict[Version, str]:
    """Maps each version to its commit."""
    names = git_command.answer(
        folder, "for-each-ref", "--format=%(refname:strip=2)", *filters, "refs/tags"
    )
    found = {n: v for n in names.split() if _TAG.fullmatch(n) and (v := version_of_ref(n))}
    if not found:
        return {}
    commits = git_command.answer(
        folder, "rev-parse", *(f"refs/tags/{name}^{{commit}}" for name in found)
    )
    return dict(zip(map(Version, found.values()), commits.split(), strict=False))
