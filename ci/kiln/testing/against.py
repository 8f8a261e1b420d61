"""Runs the same tests and benchmarks in two images, and finds what differs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kiln.stack.automation import Benchmark
from kiln.testing import figures
from kiln.testing.areas import Outcome
from kiln.testing.figures import Figure
from kiln.testing.sandbox import Sandbox


@dataclass(frozen=True)
class Change:
    area: str
    test: str
    # A result, or "missing".
    here: str
    there: str
    soft: bool

    @property
    def is_broken(self) -> bool:
        """A failure is inherited only if the other image shows it too."""
        is_lost = (self.there, self.here) == ("passed", "missing")
        return (self.here == "failed" or is_lost) and not self.soft


@dataclass
class Comparison:
    image: str
    max_broken: int
    changes: list[Change] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    # What fails the run beside those, and what only deserves a word.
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
            # Only a command that leaves no other result has one of its own.
            if key[1] == "command":
                now, before = (each.replace("missing", "passed") for each in (now, before))
            if now != before:
                self.changes.append(Change(*key, now, before, soft[key[0]]))
        if theirs and "passed" not in theirs.values():
            self.faults.append("no test passes in the other image, so nothing was compared")

    async def add_benchmarks(
        self,
        sandboxes: tuple[Sandbox, Sandbox],
        benchmarks: Mapping[str, Benchmark],
        folder: Path,
        say: Callable[[str], None],
    ) -> None:
        for name, spec in benchmarks.items():
            runs: dict[str, list[dict[str, float]]] = {"here": [], "there": []}
            failed: dict[str, str] = {}
            sides = list(zip(runs, sandboxes, strict=True))
            for turn in range(spec.runs):
                # In turns, and each first as often, so that a machine's drift falls on both.
                for side, sandbox in sides[:: -1 if turn % 2 else 1]:
                    if side in failed:
                        continue
                    say(f"Measuring {name} {side}, run {turn + 1} of {spec.runs}")
                    ended = await sandbox.run(spec, {}, folder / side / f"{name}--run-{turn + 1}")
                    if ended.code != 0:
                        failed[side] = f"ended with {ended.code}" if ended.code else "timed out"
                    elif found := figures.numbers(ended.stdout, spec):
                        runs[side].append(found)
                    else:
                        failed[side] = "printed no JSON with a number that it names"
            if "here" in failed:
                self.faults.append(f"{name} {failed['here']}")
                continue
            if "there" in failed:
                self.notes.append(f"In the other image, {name} {failed['there']}.")
            self.figures += figures.compare(name, spec, runs["here"], runs["there"])


def _results(outcomes: Sequence[Outcome]) -> dict[tuple[str, str], str]:
    """A test that ran twice counts by its worse result."""
    results: dict[tuple[str, str], str] = {}
    for outcome in outcomes:
        for case in outcome.cases:
            if results.get(key := (outcome.shard.area, case.name)) != "failed":
                results[key] = case.result
    return results
