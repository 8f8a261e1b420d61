"""`kiln test --against`: compares the test results and benchmark figures of two images."""

import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from kiln.stack.model import Benchmark
from kiln.testing.areas import AreaRunner, Outcome

FigureVerdict = Literal["within noise", "better", "worse", "too much worse", "missing", "new"]


@dataclass(frozen=True)
class Figure:
    """One number of a benchmark, compared between the two images."""

    benchmark: str
    name: str
    # The medians, here and in the other image.
    here: float | None
    there: float | None
    noise: float
    verdict: FigureVerdict

    @property
    def fails(self) -> bool:
        return self.verdict in ("too much worse", "missing")

    @property
    def change(self) -> str:
        if self.here is None or not self.there:
            return ""
        return f"{(self.here - self.there) / abs(self.there):+.1%}"


@dataclass(frozen=True)
class ResultChange:
    area: str
    test: str
    # A result, or "missing".
    here: str
    there: str
    soft: bool

    @property
    def is_broken(self) -> bool:
        """Whether the test fails or is missing only in the image under test."""
        is_lost = (self.there, self.here) == ("passed", "missing")
        return (self.here == "failed" or is_lost) and not self.soft


@dataclass
class ImageComparison:
    image: str
    max_broken: int
    changes: list[ResultChange] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # Other reasons to fail the run, and remarks that do not fail it.
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        broken = sum(change.is_broken for change in self.changes)
        counted = f"tests that are broken only here: {broken}"
        return [
            *([f"{counted}, and {self.max_broken} may"] if broken > self.max_broken else []),
            *(f"{f.benchmark}: {f.name} is {f.verdict}" for f in self.figures if f.fails),
            *self.faults,
        ]

    def add_tests(self, here: Sequence[Outcome], there: Sequence[Outcome]) -> None:
        ours, theirs = _results(here), _results(there)
        soft = {outcome.shard.area: outcome.shard.spec.soft_fail for outcome in here}
        for key in ours | theirs:
            now, before = ours.get(key, "missing"), theirs.get(key, "missing")
            # A `command` case exists only where no test explains the result, so a missing one
            # passed.
            if key[1] == "command":
                now, before = (each.replace("missing", "passed") for each in (now, before))
            if now != before:
                self.changes.append(ResultChange(*key, now, before, soft[key[0]]))
        if theirs and "passed" not in theirs.values():
            self.faults.append("no test passes in the other image, so nothing was compared")

    async def add_benchmarks(
        self,
        sandboxes: tuple[AreaRunner, AreaRunner],
        benchmarks: Mapping[str, Benchmark],
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        for name, spec in benchmarks.items():
            runs: dict[str, list[dict[str, float]]] = {"here": [], "there": []}
            failed: dict[str, str] = {}
            sides = list(zip(runs, sandboxes, strict=True))
            for turn in range(spec.runs):
                # The sides alternate, and go first equally often, so that the machine's drift
                # affects both.
                for side, sandbox in sides[:: -1 if turn % 2 else 1]:
                    if side in failed:
                        continue
                    say(f"Measuring {name} {side}, run {turn + 1} of {spec.runs}")
                    ended = await sandbox.run(spec, {}, folder / side / f"{name}--run-{turn + 1}")
                    if ended.code != 0:
                        failed[side] = f"ended with {ended.code}" if ended.code else "timed out"
                    elif found := read_figures(ended.stdout, spec):
                        runs[side].append(found)
                    else:
                        failed[side] = "printed no JSON with a number that it names"
            if "here" in failed:
                self.faults.append(f"{name} {failed['here']}")
                continue
            if "there" in failed:
                self.notes.append(f"In the other image, {name} {failed['there']}.")
            self.figures += compare_figures(name, spec, runs["here"], runs["there"])


def read_figures(stdout: bytes, spec: Benchmark) -> dict[str, float] | None:
    """The numbers that a benchmark names, from the last JSON document that starts a line."""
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


def compare_figures(
    benchmark: str,
    spec: Benchmark,
    here: Sequence[dict[str, float]],
    there: Sequence[dict[str, float]],
) -> list[Figure]:
    """Compares the numbers of each side's runs, and tells a change from noise."""

    def figure(name: str) -> Figure:
        ours, theirs = ([run[name] for run in runs if name in run] for runs in (here, there))
        if len(ours) < len(here) or not ours:
            return Figure(benchmark, name, None, _median(theirs), 0, "missing")
        if not theirs:
            return Figure(benchmark, name, _median(ours), None, 0, "new")
        now, before = statistics.median(ours), statistics.median(theirs)
        noise, gain = 2 * (_spread(ours) + _spread(theirs)), (now - before) * _direction(name, spec)
        verdict: FigureVerdict = (
            "too much worse" if -gain > spec.threshold * abs(before) else "worse"
        )
        if gain > 0 or abs(gain) <= noise:
            verdict = "better" if gain > noise else "within noise"
        return Figure(benchmark, name, now, before, noise, verdict)

    return list(map(figure, dict.fromkeys(name for run in (*here, *there) for name in run)))


def _median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def _spread(values: Sequence[float]) -> float:
    """The interquartile range, which one slow run does not widen."""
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
    """Names for a list's rows: the fewest leading strings that are unique, or else positions."""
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


def _results(outcomes: Sequence[Outcome]) -> dict[tuple[str, str], str]:
    """Each test's result by area and name. A test that ran twice counts by its worse result."""
    results: dict[tuple[str, str], str] = {}
    for outcome in outcomes:
        for case in outcome.cases:
            if results.get(key := (outcome.shard.area, case.name)) != "failed":
                results[key] = case.result
    return results
