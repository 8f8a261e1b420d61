"""The table for the docs: medians, and how they compare with the aims."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from benchmarks.measure import Run
from benchmarks.suites import CALL, KILN, MONOLITH, ROWS, TENTH, TUNED, Row

_HEAD = ("Row", "Change", "Runs", "Kiln", "Monolith", "Tuned Bake", "Ratio", "Aim", "Kiln's MB")
_MOST_MEGABYTES = 200
# How much longer an edit may take among ten times the files.
_AMONG_TEN_TIMES = 1.5


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def comparison(runs: Iterable[Run]) -> str:
    whole = [run for run in runs if not (run.shard or run.error)]
    return table(_HEAD, (line for row in ROWS.values() for line in _lines(row, whole)))


def problems(runs: Iterable[Run]) -> Iterator[str]:
    for run in runs:
        where = f"{run.row}, {run.contender}, round {run.round + 1}"
        yield from (f"{where}: this did not hold: {fault}" for fault in run.faults)
        yield from [f"{where}: {run.error}"] if run.error else []


def _lines(row: Row, runs: Sequence[Run]) -> Iterator[list[object]]:
    def of(contender: str, name: str = row.name) -> list[Run]:
        return [run for run in runs if (run.row, run.contender) == (name, contender)]

    def line(title: str, own: list[Run], *rest: str) -> list[object]:
        peak = max((run.peak or 0 for run in own), default=0) / 1e6
        memory = _judged(peak, _MOST_MEGABYTES, ".0f") if peak else ""
        return [f"`{row.name}`", title, len(own), _shown(own), *rest, memory]

    baselines = [of(name, row.against or row.name) for name in (MONOLITH, TUNED)]
    best = min(map(_seconds, filter(None, baselines)), default=0)
    for own, title in ((of(KILN), row.title), (of(CALL), f"{row.title}, by `{CALL}`")):
        if own:
            ratio = _judged(_seconds(own) / best, row.aim) if best else ""
            yield line(title, own, *map(_shown, baselines), ratio, f"{row.aim or ''}")
    if (tenth := of(TENTH)) and of(KILN):
        ratio = _judged(_seconds(of(KILN)) / _seconds(tenth), _AMONG_TEN_TIMES)
        title = "The same among a tenth of the files. The ratio is the row above over this one"
        yield line(title, tenth, "", "", ratio, str(_AMONG_TEN_TIMES))


def _seconds(runs: Sequence[Run]) -> float:
    return median(run.seconds for run in runs)


def _shown(runs: Sequence[Run]) -> str:
    return f"{_seconds(runs):.1f}" if runs else ""


def _judged(value: float, aim: float | None, form: str = ".2f") -> str:
    return f"**{value:{form}}**" if aim and value > aim else f"{value:{form}}"
