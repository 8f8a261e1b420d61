"""Compares a build's files with its commit: what is missing, uncommitted or edited.

Files are compared by content and mode. `git status` goes by size and time, and by settings that
hide a change, and a Dagger module has no git.
"""

import hashlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError, KilnError
from kiln.files import sha256_file
from kiln.plan.steps import AssemblyStep, Copy, Plan
from kiln.sources import checkout
from kiln.sources.kinds import FolderSource
from kiln.sources.tree import Gap, describe_gaps, gaps_named, unexpected_gaps
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack, is_shipped

# The gaps that one git command fills. Any other gap is in the commit itself, and gets a warning.
_COMMANDS = {
    Gap.EMPTY_SUBMODULE: "git submodule update --init --recursive",
    Gap.LFS_POINTER: "git lfs pull",
    Gap.SPARSE: "git sparse-checkout disable",
}

_SUBMODULE = 0o160000
_CONVERTED = re.compile(
    r"(?m)^([^#\s]\S*)\s.*\b(?:filter=(?!lfs\b)|ident\b|working-tree-encoding=)"
)


@dataclass(frozen=True)
class IndexEntry:
    mode: int
    blob: str
    # Whether git was told to assume that the file is unchanged, and whether to skip it.
    assumed: bool
    skipped: bool
    # The size that the file had when git wrote it. It is read only where there is no git.
    size: int | None = None


def source_warnings(plan: Plan) -> list[str]:
    """Returns the plan's warnings, and one for each gap in its folders."""
    found = (describe_gaps(step, gap, names) for step, _, gap, names in _gaps(plan))
    return [*plan.warnings, *found]


def require_whole(plan: Plan) -> None:
    """Refuses a checkout that lacks part of its commit."""
    for step, source, gap, names in _gaps(plan):
        # Outside a checkout, no command of git would help.
        if gap in _COMMANDS and (gap is not Gap.LFS_POINTER or source.tree.tracked & {*names}):
            raise InputError(
                describe_gaps(step, gap, names),
                f"Run `{_COMMANDS[gap]}` in {shown(source.tree.folder)}. If the build can do "
                f"without, write `unchecked: [/{names[0]}]` beside its `source`.",
            )


def with_changes(loaded: LoadedStack, plan: Plan) -> Plan:
    """Adds to the plan's revision each hashed file that differs from the commit."""
    revision, loaded = plan.revision, loaded.seen_by(plan.variant, plan.platform)
    if plan.release:
        _require_committed(loaded, plan)
    if revision.changes:
        return plan
    trees = [source.tree for _, source in _folder_sources(plan)]
    trees += [copy.tree for copy in _copies(plan)]
    # The build itself may have completed the lock.
    own = _stack_files(loaded, plan) - {loaded.lock_file.resolve()}
    found = [*edited([*own, *(f"{tree.folder}/{name}" for tree in trees for name in tree.files)])]
    if revision.changes is not None and (tops := _checkout_tops(loaded, plan)):
        found += own.intersection(_uncommitted_stack_files(loaded, plan, tops))
        found += [
            source.tree.folder / name
            for _, source, names in _uncommitted_sources(plan)
            for name in names
        ]
    if not found:
        return plan
    names = tuple(dict.fromkeys(os.path.relpath(path, loaded.project) for path in found))
    plan = replace(plan, revision=revision.with_changes(names))
    if plan.release:
        plan.revision.require_clean()
    if resolved := plan.resolved_stack:
        commits = {c.commit for c in revision.clones if any(c.folder in p.parents for p in found)}
        checkouts = {
            name: origin.model_copy(update={"dirty": True}) if origin.commit in commits else origin
            for name, origin in resolved.checkouts.items()
        }
        plan = replace(plan, resolved_stack=resolved.model_copy(update={"checkouts": checkouts}))
    return plan


def edited(paths: Iterable[Path | str]) -> Iterator[Path]:
    """Yields the tracked paths whose content or mode differs from git's index."""
    # These are as many as the sources' files, and pathlib would take longer than hashing them.
    top_of, by_top = cache(lambda folder: checkout.top_of(Path(folder or "/"))), defaultdict(list)
    for path in map(str, paths):
        by_top[top_of(path.rpartition("/")[0])].append(path)
    for top, own in by_top.items():
        if top and (entries := _index_of(top)):
            for path in own:
                name = path.removeprefix(str(top)).lstrip("/")
                if name in entries and differs(top, name, entries[name]):
                    yield Path(path)


def checkouts_in(top: Path) -> Iterator[tuple[Path, dict[str, IndexEntry] | None]]:
    """Yields a checkout and its submodules at any depth, each with its index."""
    yield top, (entries := _index_of(top))
    for name, entry in (entries or {}).items():
        if entry.mode != _SUBMODULE or not os.path.lexists(top / name / ".git"):
            continue
        if (top / name).resolve() == top.resolve() / name:
            yield from checkouts_in(top / name)


def differs(top: Path, name: str, entry: IndexEntry) -> bool:
    """Whether a file differs from its index entry. A submodule or a sparse file never does."""
    path = top / name
    if stat.S_ISDIR(entry.mode) or entry.mode == _SUBMODULE:
        return False
    try:
        found = path.lstat()
    except PermissionError:
        raise
    except OSError:
        return not entry.skipped
    if stat.S_ISLNK(found.st_mode):
        target = os.fsencode(path.readlink())
        return not (stat.S_ISLNK(entry.mode) and _is_blob(target, entry))
    if not stat.S_ISREG(found.st_mode):
        return not entry.skipped
    if not stat.S_ISREG(entry.mode) or (found.st_mode ^ entry.mode) & stat.S_IXUSR:
        return True
    digest = _blob_hash(found.st_size, entry)
    with path.open("rb", buffering=0) as file:
        while piece := file.read(1 << 16):
            digest.update(piece)
    if digest.hexdigest() == entry.blob:
        return False
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    if _is_blob(f"{pointer}oid sha256:{sha256_file(path)}\nsize {found.st_size}\n".encode(), entry):
        return False
    # git may have converted the file as it wrote it.
    if entry.size is None:
        return checkout.git_answer(top, "hash-object", "--", name) != entry.blob
    return entry.size != found.st_size % 2**32 or not (
        _is_converted(top, name) or _is_blob(path.read_bytes().replace(b"\r\n", b"\n"), entry)
    )


def without_history(
    top: Path, own_files: Collection[Path], absent: Sequence[str], *, is_described: bool
) -> list[str]:
    """Returns a checkout's changes from its files and indexes alone, where git cannot be asked.

    `absent` matches the files that were not copied. With `is_described`, `git describe --dirty` has
    already answered what the indexes leave open.
    """
    found, left_out = [], GitIgnoreSpec.from_lines(absent)
    for inner, entries in checkouts_in(top):
        where = os.path.relpath(inner / ".git", top)
        if entries is None:
            found += [] if is_described else [f"a checkout without a readable index ({where})"]
            continue
        for name, entry in entries.items():
            shown = os.path.relpath(inner / name, top)
            is_left_out = not os.path.lexists(inner / name) and left_out.match_file(shown)
            found += [shown] if not is_left_out and differs(inner, name, entry) else []
        is_committed = _is_index_committed(inner) if entries else True
        if is_committed is False or (is_committed is None and not is_described):
            found.append(f"the index in {where} (`git reset` renews it)")
    for file in sorted(file for file in own_files if file.is_file() and top in file.parents):
        known = checkout.tracked_files(checkout.top_of(file.parent) or top, file)
        found += [os.path.relpath(file, top)] if known is not None and not known else []
    return found


def _require_committed(loaded: LoadedStack, plan: Plan) -> None:
    """Refuses a release with files outside its commit, which git may ignore and call clean."""
    tops = _checkout_tops(loaded, plan)
    for file in _uncommitted_stack_files(loaded, plan, tops):
        raise KilnError(
            f"a release is built from its commit, which does not hold {shown(file)}",
            f"Run `git add --force {shown(file)}`, and commit it.",
        )
    for step, _, names in _uncommitted_sources(plan) if tops else ():
        raise KilnError(
            f"a release is built from its commit, which does not hold these files of {step}: "
            f"{gaps_named(names)}",
            "Commit them, or leave them out with `exclude`. To release them all the same, "
            "list them in `unchecked` beside its `source`.",
        )


def _uncommitted_stack_files(loaded: LoadedStack, plan: Plan, tops: set[Path]) -> Iterator[Path]:
    for file in sorted(_stack_files(loaded, plan)):
        if (
            (top := checkout.top_of(file.parent)) in tops
            and top
            and not checkout.tracked_files(top, file)
        ):
            yield file


def _uncommitted_sources(plan: Plan) -> Iterator[tuple[str, FolderSource, list[str]]]:
    """Yields the files that a step gets and git does not track, also outside any checkout."""
    for step, source in _folder_sources(plan):
        tree, spec = source.tree, GitIgnoreSpec.from_lines(source.unchecked)
        if names := sorted(n for n in tree.files.keys() - tree.tracked if not spec.match_file(n)):
            yield step, source, names


def _checkout_tops(loaded: LoadedStack, plan: Plan) -> set[Path]:
    """Returns the checkouts that track the project or a source. Lying inside one is not enough."""
    tops: set[Path] = set()
    for each in {loaded.project, *(source.tree.folder for _, source in _folder_sources(plan))}:
        if (top := checkout.top_of(each)) and top not in tops and checkout.tracked_files(top, each):
            tops.add(top)
    return tops


def _stack_files(loaded: LoadedStack, plan: Plan) -> set[Path]:
    """Returns the stack's files, their locks, the patches and the files that images copy."""
    patches = {
        part.node.find("patches", index).file.parent / name
        for part in loaded.parts()
        if part.name in plan.steps and not part.spec.source.wheel
        for index, name in enumerate(part.spec.patches)
    }
    trees = (copy.tree for copy in _copies(plan))
    copied = {tree.folder / name for tree in trees for name in tree.files.keys() - tree.tracked}
    files = (file.resolve() for file in loaded.own_files | patches | copied if file.is_file())
    return {file for file in files if not is_shipped(file)}


def _copies(plan: Plan) -> Iterator[Copy]:
    """Yields each entry of `runtime.files` and `early_files`."""
    for step in plan.steps.values():
        if isinstance(step, AssemblyStep):
            yield from step.copies
        else:
            yield from (copy for layer in step.image.layers for copy in layer.early_files)


def _folder_sources(plan: Plan) -> Iterator[tuple[str, FolderSource]]:
    """Yields each folder source, with its name for messages."""
    for step in plan.build_steps:
        name = f'the source of "{step.name}"'
        yield from ((name, s) for s in step.sources.values() if isinstance(s, FolderSource))


def _gaps(plan: Plan) -> Iterator[tuple[str, FolderSource, Gap, list[str]]]:
    for step, source in _folder_sources(plan):
        found = unexpected_gaps(source.tree.gaps, source.submodules, source.unchecked)
        yield from ((step, source, gap, names) for gap, names in found.items())


def _index_of(top: Path) -> dict[str, IndexEntry] | None:
    """Returns a checkout's index, or None if it cannot be read."""
    if not os.path.lexists(top / ".git"):
        return None
    only = {"GIT_CEILING_DIRECTORIES": str(top.parent)}
    if (listed := checkout.run_git(top, "ls-files", "-z", "-v", "--stage", env=only)).ok:
        rows = re.findall(r"(\w) (\d+) (\w+) \d\t([^\0]*)\0", listed.output)
        return {
            name: IndexEntry(int(mode, 8), blob, flag.islower(), flag in "Ss")
            for flag, mode, blob, name in rows
        }
    if not (readable := checkout.read_git_index(top)):
        return None if readable is None else {}
    from dulwich.index import read_index

    with (checkout.git_dir(top) / "index").open("rb") as stream:
        pairs = zip(readable, read_index(stream), strict=True)
        return {
            name: IndexEntry(mode, entry.sha.decode(), False, skipped, entry.size)
            for (name, mode, skipped), entry in pairs
        }


def _blob_hash(size: int, entry: IndexEntry) -> "hashlib._Hash":
    return hashlib.new("sha1" if len(entry.blob) == 40 else "sha256", b"blob %d\0" % size)


def _is_blob(content: bytes, entry: IndexEntry) -> bool:
    (digest := _blob_hash(len(content), entry)).update(content)
    return digest.hexdigest() == entry.blob


def _is_converted(top: Path, name: str) -> bool:
    """Whether an attribute names a conversion that only git can undo."""
    for folder in Path(name).parents:
        if (file := top / folder / ".gitattributes").is_file():
            patterns = _CONVERTED.findall(file.read_text("utf-8", "replace"))
            if GitIgnoreSpec.from_lines(patterns).match_file(Path(name).relative_to(folder)):
                return True
    return False


def _is_index_committed(top: Path) -> bool | None:
    """Whether nothing was staged since the last commit or checkout. None if that is unknown.

    A commit or checkout records the tree's id in the index, and `git add` voids that record.
    """
    from dulwich.index import read_index

    with (checkout.git_dir(top) / "index").open("rb") as stream:
        list(read_index(stream))
        while len(header := stream.read(8)) == 8:
            if header[:4] == b"TREE":
                return stream.read(2) != b"\0-"
            stream.seek(int.from_bytes(header[4:]), os.SEEK_CUR)
    return None
