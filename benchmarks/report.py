"""The runs as Markdown: medians, and how they compare with the aims."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.measure import Run

MONOLITH, TUNED = "monolith", "tuned Bake"
# The most that kiln should take, as a share of the monolith's time and of tuned Bake's.
_AIMS = {
    "cold": (1.1, 1.1),
    "nothing": (1.1, 1.1),
    "pin": (0.5, 1.0),
    "python": (0.2, 0.5),
    "kernel": (1.0, 1.0),
}
_COLUMNS: dict[str, Callable[[Run], float]] = {
    "Moved, MB": lambda run: round(run.bytes_moved / 1e6, 1),
    "Compiler runs": lambda run: run.compiler_runs,
    "Layers pulled": lambda run: run.layers_pulled,
    "Users pull, MB": lambda run: round(run.new_bytes / 1e6, 1),
    "Check, s": lambda run: round(run.check_seconds, 1),
}


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def comparison(runs: Sequence[Run]) -> str:
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault((run.row, run.contender), []).append(run)
    seconds = {key: median(run.seconds for run in group) for key, group in groups.items()}
    figures = [
        [*key, f"{seconds[key]:.1f}", _spread(group)]
        + [f"{median(map(column, group)):g}" for column in _COLUMNS.values()]
        for key, group in groups.items()
    ]
    shares = [
        [row, name]
        + [
            _share(taken / seconds[row, baseline], aim)
            for baseline, aim in zip((MONOLITH, TUNED), _AIMS[row], strict=True)
        ]
        for (row, name), taken in seconds.items()
        if name not in (MONOLITH, TUNED)
    ]
    return (
        table(["Change", "Built by", "Time, s", "Range", *_COLUMNS], figures)
        + "\n"
        + table(["Change", "Built by", "Of the monolith's time", "Of tuned Bake's"], shares)
    )


def _spread(group: Sequence[Run]) -> str:
    return f"{min(run.seconds for run in group):.1f}-{max(run.seconds for run in group):.1f}"


def _share(share: float, aim: float) -> str:
    return f"{share:.2f}" if share <= aim else f"**{share:.2f}, aim {aim:g}**"
