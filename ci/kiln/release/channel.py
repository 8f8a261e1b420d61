"""The nightly and release channels: what a build needs to enter one, and what is pruned."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from kiln.errors import InputError, KilnError, hints

if TYPE_CHECKING:
    from kiln.stack.loaded import LoadedStack


class Channel(StrEnum):
    nightly = "nightly"
    release = "release"


@dataclass(frozen=True)
class Retention:
    keep: int
    pinned: Collection[str] = ()

    def old(self, oldest_first: Sequence[str], unfinished: Collection[str] = ()) -> list[str]:
        """The nightlies to prune. An unfinished one does not count towards `keep`."""
        counted = [index for index, each in enumerate(oldest_first) if each not in unfinished]
        before = counted[-self.keep] if len(counted) >= self.keep else 0
        return [each for each in oldest_first[:before] if not is_among(each, self.pinned)]


# Gives a variant's retention.
Retentions = Callable[[str], Retention]


def commit_id(text: str, option: str = "--commit") -> str:
    if not re.fullmatch("[0-9a-f]{4,64}", text):
        raise InputError(
            f"{option} {text!r} is not a commit's id", "Pass what `git rev-parse HEAD` prints."
        )
    return text


def whole_commit_id(text: str) -> str:
    """A full commit ID, for where git cannot complete one and all jobs must spell it alike."""
    if len(commit_id(text)) < 40:
        raise InputError(f"--commit {text} is shortened", "Pass what `git rev-parse HEAD` prints.")
    return text


def is_among(commit: str, others: Iterable[str]) -> bool:
    """Whether `commit` is one of `others`. Any of the IDs may be shortened."""
    return any(commit.startswith(other) or other.startswith(commit) for other in others)


def require_tag(tags: Sequence[str], versions: Iterable[str], commit: str | None) -> str:
    """The one of these versions that a git tag of the commit names."""
    from kiln.plan.revision import version_of_ref

    versions, subject = list(versions), f"commit {commit[:12]}" if commit else "this commit"
    if not tags:
        raise KilnError(*hints().untagged(subject, versions[0]))
    for tag in tags:
        if (version := version_of_ref(tag)) in versions:
            return str(version)
    raise KilnError(
        f"{subject} is tagged {', '.join(tags)}, but was built as version {', '.join(versions)}",
        f"Build it again from the tag, with {hints().option('--release')}.",
    )


def refuse_pull_request(env: Mapping[str, str], action: str) -> None:
    if (
        env.get("BUILDKITE_PULL_REQUEST", "") not in ("", "false")
        or env.get("GITHUB_EVENT_NAME", "").startswith(("pull_request", "merge_group"))
        or env.get("CI_MERGE_REQUEST_IID")
    ):
        raise InputError(
            f"a pull request's build may not {action}",
            "Publish it under its commit alone, and run this step on the main branch.",
        )


def retention_of(
    loaded: "LoadedStack | None", keep: int | None, pins: Sequence[str], variant: str
) -> Retention:
    """A variant's retention from the stack. `keep` overrides the stack's number."""
    # The command line imports this module when it starts, and the model is slow to load.
    from kiln.stack.model import Release

    spec = loaded.stack.release if loaded else Release()
    if loaded and variant in loaded.stack.variants:
        spec = loaded.select(variant, None).stack.release
    return Retention(keep or spec.keep, (*spec.pinned, *pins))
