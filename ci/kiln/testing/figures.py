"""Reads a benchmark's numbers, and tells a change in them from noise."""

import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from kiln.stack.automation import Benchmark

Verdict = Literal["within noise", "better", "worse", "too much worse", "missing", "new"]


@dataclass(frozen=True)
class Figure:
    benchmark: str
    name: str
    # The medians, here and in the other image.
    here: float | None
    there: float | None
    noise: float
    verdict: Verdict

    @property
    def fails(self) -> bool:
        return self.verdict in ("too much worse", "missing")

    @property
    def change(self) -> str:
        if self.here is None or not self.there:
            return ""
        return f"{(self.here - self.there) / abs(self.there):+.1%}"


def numbers(stdout: bytes, spec: Benchmark) -> dict[str, float] | None:
    """Those that the benchmark names, from the last JSON document that starts a line."""
    text, decoder, document, end = stdout.decode(errors="replace"), json.JSONDecoder(), None, 0
    for start in re.finditer(r"^[{\[]", text, re.MULTILINE):
        try:
            found, stop = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            continue
        # A log line such as "[1] done" starts like a document.
        if start.start() >= end and not text[stop:].partition("\n")[0].strip():
            document, end = found, stop
    if document is None:
        return None
    return {name: value for name, value in _flat(document, ()) if _direction(name, spec)}


def compare(
    benchmark: str,
    spec: Benchmark,
    here: Sequence[dict[str, float]],
    there: Sequence[dict[str, float]],
) -> list[Figure]:
    """From each run's numbers."""

    def figure(name: str) -> Figure:
        ours, theirs = ([run[name] for run in runs if name in run] for runs in (here, there))
        if len(ours) < len(here) or not ours:
            return Figure(benchmark, name, None, _median(theirs), 0, "missing")
        if not theirs:
            return Figure(benchmark, name, _median(ours), None, 0, "new")
        now, before = statistics.median(ours), statistics.median(theirs)
        noise, gain = 2 * (_spread(ours) + _spread(theirs)), (now - before) * _direction(name, spec)
        verdict: Verdict = "too much worse" if -gain > spec.threshold * abs(before) else "worse"
        if gain > 0 or abs(gain) <= noise:
            verdict = "better" if gain > noise else "within noise"
        return Figure(benchmark, name, now, before, noise, verdict)

    return list(map(figure, dict.fromkeys(name for run in (*here, *there) for name in run)))


def _median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _spread(values: Sequence[float]) -> float:
    """The range of the middle half, which one slow run does not widen."""
    if len(values) < 2:
        return 0
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return high - low


def _direction(name: str, spec: Benchmark) -> int:
    for sign, patterns in ((-1, spec.lower), (1, spec.higher)):
        if any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns):
            return sign
    return 0


def _names(rows: Sequence[object]) -> list[str]:
    """As many of each row's first texts as tell the rows apart, or else their positions."""
    fields = [row.values() if isinstance(row, dict) else () for row in rows]
    texts = [[each for each in row if isinstance(each, str)] for row in fields]
    for count in range(1, min(map(len, texts), default=0) + 1):
        names = [" ".join(row[:count]) for row in texts]
        if len(set(names)) == len(rows):
            return names
    return [str(index) for index in range(len(rows))]


def _flat(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flat(each, (*path, key))
    elif isinstance(value, list):
        for name, each in zip(_names(value), value, strict=True):
            yield from _flat(each, (*path, name))
    elif isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        yield ".".join(path), float(value)
