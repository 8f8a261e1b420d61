"""The runs as Markdown: medians, and how they compare with the aims."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.measure import Run

MONOLITH, TUNED = "monolith", "tuned Bake"
KILN, CALL, TENTH = "kiln", "dagger call", "kiln, a tenth of the base"
# The most that kiln should take, as a share of the monolith's time and of tuned Bake's.
_AIMS = {
    "cold": (1.1, 1.1),
    "nothing": (1.1, 1.1),
    "pin": (0.5, 0.8),
    "python": (0.2, 0.5),
    "kernel": (0.8, 0.8),
    "large-cold": (1.05, 1.05),
    "large-python": (1.0, 0.1),
    "warm-nothing": (1.0, 1.0),
    "warm-python": (1.0, 1.0),
    "hip-ninth": (0.33, 0.33),
    "hip-one": (0.5, 0.5),
    "hip-cold": (1.1, 1.1),
}
_COLUMNS: dict[str, Callable[[Run], float]] = {
    "Moved, MB": lambda run: round(run.bytes_moved / 1e6, 1),
    "Compiler runs": lambda run: run.compiler_runs,
    "Layers pulled": lambda run: run.layers_pulled,
    "Users pull, MB": lambda run: round(run.new_bytes / 1e6, 1),
    "Read and written, MB": lambda run: round(run.traffic / 1e6),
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
        [*key, len(group), f"{seconds[key]:.1f}", _spread(group)]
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
        if name in (KILN, CALL) and (row, MONOLITH) in seconds and (row, TUNED) in seconds
    ]
    return (
        table(["Change", "Built by", "Runs", "Time, s", "Range", *_COLUMNS], figures)
        + "\n"
        + table(["Change", "Built by", "Of the monolith's time", "Of tuned Bake's"], shares)
    )


def in_proportion(runs: Sequence[Run]) -> list[str]:
    """The rows in which a base of ten times the size costs more than 1.2 times the bytes."""

    def traffic(row: str, name: str) -> float:
        return median(run.traffic for run in runs if (run.row, run.contender) == (row, name))

    rows = dict.fromkeys(run.row for run in runs if run.contender == TENTH)
    return [row for row in rows if traffic(row, KILN) > 1.2 * traffic(row, TENTH)]


def _spread(group: Sequence[Run]) -> str:
    return f"{min(run.seconds for run in group):.1f}-{max(run.seconds for run in group):.1f}"


def _share(share: float, aim: float) -> str:
    return f"{share:.2f}" if share <= aim else f"**{share:.2f}, aim {aim:g}**"
