"""Pieces of Markdown in which any text stays text."""

import re
from collections.abc import Iterable, Sequence

_LONGEST_CELL = 300


def text(value: object) -> str:
    """Entities, because Buildkite and GitHub both read some marks after a backslash."""
    line = " ".join(str(value).split())
    marks = r"[\\`*\[\]<>|&~#!$@:]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(marks, lambda found: f"&#{ord(found[0])};", line)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[text(str(cell)[:_LONGEST_CELL]) for cell in row] for row in (head, *rows)]
    cells.insert(1, ["---"] * len(head))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def code(content: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", content)))
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def document(*blocks: str | None) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"
