"""Times and sizes as a person reads them, and pieces of Markdown in which any text stays text."""

import re
from collections.abc import Iterable, Sequence

_LONGEST_CELL = 300


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{seconds:.1f}s"


def size(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"


def markdown_text(value: object) -> str:
    """Escape with entities, as Buildkite and GitHub both interpret some marks after a backslash."""
    line = " ".join(str(value).split())
    marks = r"[\\`*\[\]<>|&~#!$@:]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(marks, lambda found: f"&#{ord(found[0])};", line)


def markdown_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[markdown_text(str(cell)[:_LONGEST_CELL]) for cell in row] for row in (head, *rows)]
    cells.insert(1, ["---"] * len(head))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def markdown_code(content: str, language: str = "text") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", content)))
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def markdown_document(*blocks: str | None) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"
