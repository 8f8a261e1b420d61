"""Asks git about a project's checkout: its commit, version, tags and changes."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from packaging.version import Version

from kiln.errors import InputError
from kiln.host.ci import Event
from kiln.plan.changes import checkouts_in, differs, without_history
from kiln.plan.revision import NO_REVISION, Clone, Revision, version_after, version_of_ref
from kiln.release.channel import commit_id
from kiln.sources import checkout
from kiln.sources.checkout import OUTPUT_MARKER, written_by_kiln
from kiln.sources.timeouts import NoAnswerError
from kiln.stack.loaded import LoadedStack, is_shipped

if TYPE_CHECKING:
    from kiln.testing.areas import Changes

_TAG = re.compile(r"v[0-9].*|[0-9].*\..*")


def revision_of(loaded: LoadedStack, given: str | None, *, with_changes: bool = True) -> Revision:
    """The version and commit of the engine's checkout, and the changes in every source's."""
    folders = [
        loaded.path_of(node.find("source", "path"))
        for part in loaded.parts()
        for spec, node in part.sources()
        if spec.source.path
    ]
    folder, engine = home_of(loaded), loaded.stack.engine
    told = Revision.parse(given) if given is not None else NO_REVISION
    # `HEAD:./` fails for an untracked folder inside another project's checkout.
    head = checkout.run_git(folder, "rev-parse", "HEAD", "HEAD:./")
    revision = told
    if head.ok:
        is_ours = bool(engine and engine.source.path)
        version = told.version or (version_at_head(folder) if is_ours else None)
        is_cut_off = is_ours and not version and is_shallow(folder)
        revision = Revision(version, head.output.split()[0], tags_cut_off=is_cut_off)
    elif given is None and "safe.directory" in head.errors:
        revision = Revision(distrusted=checkout.top_of(folder.resolve()))
    if not with_changes:
        return revision
    if not head.ok:
        return _without_head(loaded, {loaded.project, *folders}, revision)
    own = [file.resolve() for file in loaded.own_files if file.is_file() and not is_shipped(file)]
    places = {loaded.project, *folders, *(file.parent for file in own)}
    # git is asked once for all the places below one .git.
    asked = {checkout.top_of(each.resolve()): each for each in places if each.is_dir()}
    tops = {top for each in asked.values() if (top := top_of(each))}
    changes = {top: _changes(top, own) for top in sorted(tops)}
    return replace(
        revision,
        changes=(*(name for names in changes.values() for name in names), *(told.changes or ())),
        clones=tuple(
            Clone(top, _remote(top), resolved(top, "HEAD") or None, bool(names))
            for top, names in changes.items()
        ),
    )


def home_of(loaded: LoadedStack) -> Path:
    """The folder whose checkout a build is named after."""
    engine = (part for part in loaded.parts() if part.name == "engine" and part.spec.source.path)
    return next(map(loaded.source_folder, engine), loaded.project)


def commit_of(folder: Path, name: str | None) -> str:
    """The whole id of a ref, by default of HEAD. An id that git lacks is returned unchanged."""
    if found := resolved(folder, name or "HEAD"):
        return found
    if name is None:
        raise InputError(f"{folder} is not in a git checkout", "Pass --commit.")
    return commit_id(name)


def tags_of(folder: Path, commit: str | None, given: str | None) -> list[str]:
    """A commit's tags. The `given` tag is checked, unless git does not know the commit."""
    if not (known := resolved(folder, commit or "HEAD")):
        return [given] if given else []
    tags = checkout.git_answer(folder, "tag", "--points-at", known).split()
    if given and given not in tags:
        raise InputError(
            f"{given} is not a tag of commit {known[:12]}", "Fetch the tags, or correct --tag."
        )
    return [given] if given else tags


def fetch_tags(folder: Path) -> None:
    """Fetches tags that are newer than a CI agent's clone. A failure is ignored."""
    fetch = ("fetch", "--progress", "--tags", "origin")
    with suppress(NoAnswerError):
        anyio.run(checkout.run_git_remote, folder.resolve(), '"origin"', *fetch)


def branch_of(folder: Path) -> str:
    return checkout.git_answer(folder, "branch", "--show-current")


def top_of(folder: Path) -> Path | None:
    return (
        Path(top) if (top := checkout.git_answer(folder, "rev-parse", "--show-toplevel")) else None
    )


def changed_since(top: Path, base: str) -> list[str] | None:
    """What differs from the merge base with a ref, committed or not. None if git cannot tell."""
    start = resolved(top, base) and checkout.git_answer(
        top, "merge-base", "HEAD", resolved(top, base)
    )
    listed = checkout.run_git(top, "diff", "--name-only", "--no-renames", "-z", start, "--")
    if not (start and listed.ok):
        return None
    paths = {*filter(None, listed.output.split("\0")), *_changes(top)}
    # A submodule is listed by its name alone, and any file in it may have changed.
    for name in [name.rstrip("/") for name in paths if (top / name).is_dir()]:
        inside = checkout.git_answer(top / name, "ls-files", "-z", "--recurse-submodules").split(
            "\0"
        )
        paths |= {f"{name}/{file}" for file in ("", *inside)}
    return sorted(paths)


def resolved(folder: Path, name: str) -> str:
    """The id of the commit that `name` stands for, or an empty string."""
    return checkout.git_answer(
        folder, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
    )


def changes_of(loaded: LoadedStack, base: str | None, warn: Callable[[str], None]) -> "Changes":
    """What this checkout has changed since the merge base, for choosing test areas.

    If git cannot tell, every area runs: a missed test costs more than a needless one.
    """
    from kiln.testing.areas import Changes

    event, main = Event.of(os.environ), loaded.stack.ci.main_branch
    if (
        not base
        and not event.pull_request
        and (event.tag or event.scheduled or event.branch == main)
    ):
        return Changes(everything="this is a build of the main branch or of a tag")
    top = top_of(loaded.project)
    if base and not (top and resolved(top, base)):
        raise InputError(f"--base: git knows no commit {base}", "Fetch it, or pass --all.")
    branch = (event.pull_request and event.branch) or main
    for ref in [base] if base else [f"refs/remotes/origin/{branch}", f"refs/heads/{branch}"]:
        if top and (paths := changed_since(top, ref)) is not None:
            own = [file for file in loaded.own_files if file.is_relative_to(top)]
            names = [file.relative_to(top).as_posix() for file in own]
            return Changes(paths, "the merge base", own=names)
    warn("git finds no merge base, so every area runs. Fetch the history, or pass --base")
    return Changes(everything="there is no merge base")


def version_at_head(folder: Path) -> str | None:
    """The highest tag of HEAD, or else a version between the last release and the next."""
    if own := _tags(folder, "--points-at=HEAD"):
        return str(max(own))
    earlier = _tags(folder, "--merged=HEAD")
    if not earlier:
        return None
    # An old tag with a higher number, from another scheme, loses to the tags that follow it.
    latest = checkout.git_answer(
        folder, "merge-base", "--independent", *set(earlier.values())
    ).split()
    tag = max(version for version, commit in earlier.items() if commit in latest)
    distance = int(checkout.git_answer(folder, "rev-list", "--count", f"{earlier[tag]}..HEAD"))
    # A release of the same series on a side branch counts as an earlier release too.
    aside = _tags(folder, "--no-merged=HEAD", "--no-contains=HEAD")
    series = [each for each in aside if _series(each) == _series(tag)]
    return max((version_after(each, distance) for each in (tag, *series)), key=Version)


def is_shallow(folder: Path) -> bool:
    return checkout.git_answer(folder, "rev-parse", "--is-shallow-repository") == "true"


def _series(version: Version) -> tuple[int, int, int]:
    return version.epoch, version.major, version.minor


def _tags(folder: Path, *filters: str) -> dict[Version, str]:
    """Maps each version to its commit."""
    names = checkout.git_answer(
        folder, "for-each-ref", "--format=%(refname:strip=2)", *filters, "refs/tags"
    )
    found = {n: v for n in names.split() if _TAG.fullmatch(n) and (v := version_of_ref(n))}
    if not found:
        return {}
    commits = checkout.git_answer(
        folder, "rev-parse", *(f"refs/tags/{name}^{{commit}}" for name in found)
    )
    return dict(zip(map(Version, found.values()), commits.split(), strict=False))


def _without_head(loaded: LoadedStack, folders: Collection[Path], told: Revision) -> Revision:
    """Finds edits through git's index, as git itself refuses to read another user's checkout."""
    tops = {
        top
        for each in folders
        if (top := checkout.top_of(each)) and checkout.tracked_files(top, each)
    }
    for top in sorted(top for top in tops if os.path.lexists(top / ".git")):
        told = told.with_changes(
            without_history(top, loaded.own_files, (), is_described=bool(told.commit))
        )
    return told


def _remote(top: Path) -> str:
    """The remote's URL as it is configured, without this machine's `insteadOf` rules."""
    listed = checkout.git_answer(top, "config", "--get-regexp", r"^remote\..*\.url$").splitlines()
    urls = dict(line.partition(" ")[::2] for line in listed)
    return urls.get("remote.origin.url") or next(iter(urls.values()), "")


def _changes(top: Path, own_files: Collection[Path] = ()) -> list[str]:
    """The files that git calls changed. The sources' content is compared later, with the plan."""
    options = [
        "--porcelain",
        "-z",
        "--no-renames",
        "--untracked-files=all",
        "--ignore-submodules=none",
    ]
    settings = ["--no-optional-locks", "-c", "core.fsmonitor=false"]
    status = checkout.run_git(top, "status", *options, settings=settings)
    if not status.ok:
        return [f"a checkout that git cannot read ({status.complaint})"]
    names = [entry[3:] for entry in status.output.split("\0") if entry]
    outputs = {
        (marker.parent / name).as_posix()
        for marker in map(Path, names)
        if marker.name == OUTPUT_MARKER
        for name in (OUTPUT_MARKER, *written_by_kiln(top / marker.parent))
    }
    hidden = (
        os.path.relpath(inner / name, top)
        for inner, entries in checkouts_in(top)
        for name, entry in (entries or {}).items()
        if (entry.assumed or entry.skipped or inner / name in own_files)
        and differs(inner, name, entry)
    )
    return list(dict.fromkeys([*(name for name in names if name not in outputs), *hidden]))
