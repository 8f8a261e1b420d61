"""What a test run found, as text, Markdown, JSON and JUnit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kiln.report import text
from kiln.report.text import duration
from kiln.testing.against import ImageComparison
from kiln.testing.areas import Choice, Outcome, render_junit

_MOST_ROWS = 100

Table = tuple[Sequence[str], list[Sequence[str]]]


@dataclass(frozen=True)
class Verdict:
    title: str
    choices: Sequence[Choice]
    outcomes: Sequence[Outcome] = ()
    comparison: ImageComparison | None = None

    @property
    def problems(self) -> list[str]:
        """Why the run fails. With `--against` only differences count: a fork inherits failures."""
        if self.comparison:
            return self.comparison.problems
        return [f"{each.shard.name} {each.status}" for each in self.outcomes if each.fails_the_run]

    @property
    def status(self) -> str:
        if self.problems:
            return "failed"
        if self.comparison:
            return "compared"
        if not self.outcomes:
            return "not run"
        return "passed" if all(o.status == "passed" for o in self.outcomes) else "failed softly"

    def text(self) -> str:
        lines = []
        for head, rows in self._tables():
            widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]
            lines.append("")
        return "\n".join([*lines, *self._notes(), f"Tests {self.status}: {self.title}\n"])

    def markdown(self) -> str:
        return text.markdown_document(
            f"### Tests {self.status}: {text.markdown_text(self.title)}",
            text.markdown_code("\n".join(self.problems[:_MOST_ROWS])) if self.problems else None,
            *(text.markdown_table(*table) for table in self._tables()),
            *map(text.markdown_text, self._notes()),
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "problems": self.problems,
            "areas": [asdict(choice) for choice in self.choices],
            "runs": [outcome.as_json() for outcome in self.outcomes],
            "against": asdict(self.comparison) if self.comparison else None,
        }

    def junit(self) -> str:
        return render_junit({o.shard.name: (o.cases, o.seconds) for o in self.outcomes})

    def _notes(self) -> list[str]:
        if not (compared := self.comparison):
            return []
        quiet = sum(figure.verdict == "within noise" for figure in compared.figures)
        return [
            *compared.notes,
            f"Against {compared.image}: tests with another result: {len(compared.changes)}. "
            f"Numbers within their noise: {quiet} of {len(compared.figures)}.",
        ]

    def _tables(self) -> list[Table]:
        why = {choice.area: choice.why for choice in self.choices}
        areas: list[Sequence[str]] = [
            (
                each.shard.name,
                each.state,
                duration(each.seconds),
                ", ".join(f"{count} {result}" for result, count in each.counts.items()),
                why[each.shard.area],
            )
            for each in self.outcomes
        ]
        areas += [
            (each.area, "not run", "", "", each.why) for each in self.choices if not each.runs
        ]
        tables: list[Table] = [
            (("Area", "Result", "Time", "Tests", "Why"), areas),
            (
                ("Area", "Failed"),
                [(o.shard.name, name) for o in self.outcomes for name in o.failed],
            ),
        ]
        if compared := self.comparison:
            changes = sorted(compared.changes, key=lambda change: not change.is_broken)
            moved = [figure for figure in compared.figures if figure.verdict != "within noise"]
            tables += [
                (
                    ("Area", "Test", "There", "Here"),
                    [(each.area, each.test, each.there, each.here) for each in changes],
                ),
                (
                    ("Benchmark", "Number", "There", "Here", "Noise", "Change", "Verdict"),
                    [
                        (
                            f.benchmark,
                            f.name,
                            *map(_number, (f.there, f.here, f.noise)),
                            f.change,
                            f.verdict,
                        )
                        for f in sorted(moved, key=lambda figure: not figure.fails)
                    ],
                ),
            ]
        return [(head, _shortened(rows)) for head, rows in tables if rows]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _shortened(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    if len(rows) <= _MOST_ROWS:
        return rows
    return [*rows[:_MOST_ROWS], (f"{len(rows) - _MOST_ROWS} more", *[""] * (len(rows[0]) - 1))]
