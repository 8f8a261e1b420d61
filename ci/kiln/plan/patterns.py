"""Reads a part's patches, and finds the patterns in a stack that match nothing.

Such a pattern is mostly a typing mistake. Shipped recipes serve many versions of their projects, so
their patterns are not checked.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from kiln.binaries.archs import hardware, is_amd
from kiln.sources import checkout
from kiln.sources.kinds import FolderSource, PinnedSource
from kiln.sources.tree import Gap, Tree, describe_gaps, gaps_named, unexpected_gaps
from kiln.stack.document import Node, shown
from kiln.stack.loaded import LoadedStack, Part, is_shipped

_IN_WHEEL = ("missing_gpu_archs", "optional_libraries", "external_libraries")


@dataclass(frozen=True)
class Pattern:
    key: str
    text: str
    place: str
    # Whether it is a toolchain's, and so applies to every step.
    is_shared: bool = False

    def unmatched(self, what: str) -> str:
        return f'{self.place}: "{self.text}" in {self.key} matches {what}'


def read_patches(part: Part) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each patch. A prebuilt wheel takes none."""
    for index, name in enumerate(() if part.spec.source.wheel else part.spec.patches):
        node = part.node.find("patches", index)
        file = node.file.parent / name
        try:
            yield file.name, file.read_bytes()
        except OSError as error:
            raise node.error(
                f"the patch {shown(file)} cannot be read: {error.strerror}",
                "Correct the path. It is relative to the file that names it.",
            ) from None


def patched_files(patches: Iterable[tuple[str, bytes]]) -> list[str]:
    text = "\n".join(content.decode(errors="replace") for _, content in patches)
    return sorted(set(re.findall(r"(?m)^--- [^/\s]+/([^\t\r\n]+)", text)))


def own(node: Node, *keys: str) -> Iterator[Pattern]:
    """Yields the user's own patterns at these keys: a text, a list, or the keys of a mapping."""
    for key in keys:
        node = node.entries.get(key) or Node(None, node.file, 0)
    items = node.value if isinstance(node.value, list) else [node]
    for text, item in node.entries.items() or ((each.value, each) for each in items):
        if isinstance(text, str) and text.strip() and item.line and not is_shipped(item.file):
            yield Pattern(keys[-1], text, f"{shown(item.file)}:{item.line}")


def of_output(part: Part) -> tuple[Pattern, ...]:
    """Returns the patterns that can only be checked against the step's output."""
    return tuple(pattern for key in _IN_WHEEL for pattern in own(part.node, key))


def of_toolchain(loaded: LoadedStack) -> Iterator[Pattern]:
    """Yields the `external_libraries` that the stack writes into its variant's toolchain."""
    node: Node | None = loaded.root.find("variants", loaded.variant, "toolchain")
    while node:
        yield from (replace(each, is_shared=True) for each in own(node, "external_libraries"))
        node = node.entries.get("parent")


def left_out(
    key: str, place: Node, folder: Path, held: Tree, named: Collection[Path]
) -> Iterator[str]:
    """Yields a warning for what a folder that `key` names has, and its copy would lack.

    `named` are the paths of all entries, which are copied even if git ignores them.
    """
    subject = f"{shown(place.file)}:{place.line}: {shown(folder)} in {key}"
    ignored = []
    for parent, folders, files in os.walk(folder) if folder.is_dir() else ():
        outputs = checkout.outputs_in(Path(parent))
        paths = (Path(parent, name) for name in (*folders, *files))
        kept = [p for p in paths if str(p) not in outputs and not checkout.is_generated(p)]
        kept = [path for path in kept if path not in named]
        folders[:] = sorted({*folders} & {path.name for path in kept})
        names = (p.relative_to(folder).as_posix() for p in kept if p.name in files)
        ignored += [name for name in names if name not in held.files]
    if ignored:
        yield (
            f"{subject} has files that git ignores, which the image does not get: "
            f"{gaps_named(ignored)}. Commit them, or give each an entry of its own"
        )
    # A link may well lead to another part of the image.
    for gap, names_of_gap in unexpected_gaps(held.gaps, None, ()).items():
        if gap is not Gap.LINK:
            yield describe_gaps(subject, gap, names_of_gap)


def in_stack(loaded: LoadedStack) -> Iterator[str]:
    """Yields a warning for each unmatched pattern outside the parts."""
    for key in ("checks", "shared_files"), ("release", "dropped_kernels"):
        yield from (p.unmatched(why) for p in own(loaded.root, *key) if (why := _in_wheel(p.text)))
    for each in own(loaded.root, "checks", "foreign_binaries"):
        if each.text.startswith("./") or each.text.endswith("/") or "\\" in each.text:
            yield each.unmatched("no file: write a whole path, or end it with *")
    tests = loaded.root.entries.get("tests", Node(None, loaded.root.file, 0))
    listed = [*own(tests, "run_all")]
    areas = tests.entries["areas"].entries.values() if "areas" in tests.entries else ()
    listed += [pattern for area in areas for pattern in own(area, "paths")]
    top = checkout.top_of(loaded.project) if listed else None
    if top and (held := checkout.tracked_files(top, top)):
        # The files of a submodule are not in this list.
        files = [*held.files, *(f"{name}/" for name in held.submodules)]
        listed = [e for e in listed if not e.text.lstrip("!/").startswith(tuple(held.submodules))]
        for each in (each for each in listed if not _matches(each.text, files)):
            yield each.unmatched("no file that git tracks. It starts at the repository's top")


def in_part(part: Part, source: PinnedSource) -> Iterator[str]:
    """Yields a warning for each unmatched pattern of a part."""
    for each in own(part.node, "supported_gpu_archs"):
        names = [n for gpu in hardware().products.values() for n in _spellings(gpu)]
        is_plain = re.fullmatch(r"gfx[\w:+-]+|[0-9]+\.[0-9][af]?(\+PTX)?", each.text)
        if not (is_plain or any(fnmatchcase(n, w) for n in names for w in each.text.split())):
            yield each.unmatched("no GPU: write it as gfx9*, 9.0a or 10.*")
    for each in of_output(part):
        if why := _in_wheel(each.text):
            yield each.unmatched(why)
    if not isinstance(source, FolderSource):
        return
    files = source.tree.files
    for holder in ("source", "checkout"):
        for each in own(part.node, holder, "verbatim"):
            if not _matches(each.text, files):
                yield each.unmatched(f"no file of {source.path}. It starts at that folder")
        # An excluded file need not exist today, so only a well-known mistake is reported.
        for each in own(part.node, holder, "exclude"):
            if (better := _corrected(each.text, source)) and not _exists(each.text, source):
                yield each.unmatched(f'nothing in {source.path}: write "{better}"')
    for each in own(part.node, "unchecked"):
        if not _matches(
            each.text, [*files, *source.tree.gaps, *(f"{g}/" for g in source.tree.gaps)]
        ):
            yield each.unmatched(f"no file of {source.path}. It starts at that folder")


def _spellings(gpu: str) -> list[str]:
    number = f"{gpu[3:-1]}.{gpu[-1]}"
    return [gpu] if is_amd(gpu) else [number, f"{number}a", f"{number}f", f"{number}+PTX"]


def _in_wheel(text: str) -> str | None:
    is_wrong = text.removeprefix("!").startswith(("/", "./")) or text.endswith("/") or "\\" in text
    return "no file: a path in a wheel is written as PACKAGE/lib/*.so" if is_wrong else None


def _matches(text: str, files: Collection[str]) -> bool:
    return any(map(GitIgnoreSpec.from_lines([text.removeprefix("!")]).match_file, files))


def _exists(text: str, source: FolderSource) -> bool:
    """Whether the pattern's first folder exists, as it does with engine/engine."""
    first = text.lstrip("!/").partition("/")[0]
    return first not in (".", "..") and "\\" not in text and (source.tree.folder / first).exists()


def _corrected(text: str, source: FolderSource) -> str | None:
    """Returns the pattern that was probably meant, if this one has a well-known mistake."""
    sign, rest = ("!", text[1:]) if text.startswith("!") else ("", text)
    folder = re.escape(source.path.removeprefix("./").strip("/"))
    words, lower = rest.replace(",", " ").split(), rest.lower()
    for better in (
        re.sub(rf"^(\./|/?{folder}/)+(?=.)", "/", re.sub(r"\\(?=\w)", "/", rest)),
        lower if lower != rest and _matches(lower, source.tree.files) else rest,
        f"[{', '.join(words)}]" if re.search(r", | \S*\*", rest) else rest,
    ):
        if better != rest:
            return sign + better
    return f"{sign}/PATH" if rest.startswith("../") else None
