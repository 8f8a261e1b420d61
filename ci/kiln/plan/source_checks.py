"""Refuses a checkout that lacks part of its commit, and a release that adds to it."""

from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.errors import InputError, KilnError
from kiln.plan.steps import AssemblyStep, Plan
from kiln.sources import gaps, tracked
from kiln.sources.gaps import Gap
from kiln.sources.kinds import FolderSource
from kiln.stack.document import shown
from kiln.stack.loaded import LoadedStack, is_shipped

# What one command of git mends. Anything else is as the commit has it, and gets a warning.
_COMMANDS = {
    Gap.EMPTY_SUBMODULE: "git submodule update --init --recursive",
    Gap.LFS_POINTER: "git lfs pull",
    Gap.SPARSE: "git sparse-checkout disable",
}


def warnings(plan: Plan) -> list[str]:
    """The plan's own, and every gap in its folders."""
    found = (gaps.describe(step, gap, names) for step, _, gap, names in _gaps(plan))
    return [*plan.warnings, *found]


def require_whole(plan: Plan) -> None:
    for step, source, gap, names in _gaps(plan):
        # Outside a checkout, no command of git would help.
        if gap in _COMMANDS and (gap is not Gap.LFS_POINTER or source.tree.tracked & {*names}):
            raise InputError(
                gaps.describe(step, gap, names),
                f"Run `{_COMMANDS[gap]}` in {shown(source.tree.folder)}. If the build can do "
                f"without, write `unchecked: [/{names[0]}]` beside its `source`.",
            )


def require_committed(loaded: LoadedStack, plan: Plan) -> None:
    """git calls a tree clean whatever it ignores, but a release must come from its commit alone."""
    for file in uncommitted_stack_files(loaded, plan):
        raise KilnError(
            f"a release is built from its commit, which does not hold {shown(file)}",
            f"Run `git add --force {shown(file)}`, and commit it.",
        )
    for step, _, names in uncommitted_sources(loaded, plan):
        raise KilnError(
            f"a release is built from its commit, which does not hold these files of {step}: "
            f"{gaps.named(names)}",
            "Commit them, or leave them out with `exclude`. To release them all the same, "
            "list them in `unchecked` beside its `source`.",
        )


def uncommitted_stack_files(loaded: LoadedStack, plan: Plan) -> Iterator[Path]:
    tops = _tops(loaded, plan)
    for file in sorted(stack_files(loaded, plan)):
        if (top := tracked.top_of(file.parent)) in tops and top and not tracked.read(top, file):
            yield file


def uncommitted_sources(
    loaded: LoadedStack, plan: Plan
) -> Iterator[tuple[str, FolderSource, list[str]]]:
    """The files that a step sees and git does not track, also in a folder outside any checkout."""
    for step, source in folders(plan) if _tops(loaded, plan) else ():
        tree, spec = source.tree, GitIgnoreSpec.from_lines(source.unchecked)
        if names := sorted(n for n in tree.files.keys() - tree.tracked if not spec.match_file(n)):
            yield step, source, names


def _tops(loaded: LoadedStack, plan: Plan) -> set[Path]:
    """A project that merely lies inside another's checkout has no commit there."""
    own = {loaded.project, *(source.tree.folder for _, source in folders(plan))}
    return {top for each in own if (top := tracked.top_of(each)) and tracked.read(top, each)}


def stack_files(loaded: LoadedStack, plan: Plan) -> set[Path]:
    """The stack's files, their locks, the patches and what `runtime.files` names."""
    patches = {
        part.node.find("patches", index).file.parent / name
        for part in loaded.parts()
        if part.name in plan.steps and not part.spec.source.wheel
        for index, name in enumerate(part.spec.patches)
    }
    copies = [c for s in plan.steps.values() if isinstance(s, AssemblyStep) for c in s.copies]
    copied = {c.tree.folder / name for c in copies for name in c.tree.files.keys() - c.tree.tracked}
    files = (file.resolve() for file in loaded.own_files | patches | copied if file.is_file())
    return {file for file in files if not is_shipped(file)}


def folders(plan: Plan) -> Iterator[tuple[str, FolderSource]]:
    """Each with what to call it."""
    for step in plan.build_steps:
        name = f'the source of "{step.name}"'
        yield from ((name, s) for s in step.sources.values() if isinstance(s, FolderSource))


def _gaps(plan: Plan) -> Iterator[tuple[str, FolderSource, Gap, list[str]]]:
    for step, source in folders(plan):
        found = gaps.unexpected(source.tree.gaps, source.submodules, source.unchecked)
        yield from ((step, source, gap, names) for gap, names in found.items())
