"""Where a build's time went: its critical path, and the time and outcome of each compile.

Code wraps what it does in `timed`, which records a tree of activities. `Profile.of` walks that tree
back from its end, always into what finished last, and so gives every moment to exactly one row.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

from kiln.report.text import duration

# A shorter activity beside the critical path gets no row.
_WORTH_A_ROW = 0.5
_IN_A_LINE = 3


@dataclass(frozen=True)
class Compiled:
    """One run of a compiler, as its step's container reported it."""

    step: str
    source: str
    # For a hit, the time of the compile that filled the cache.
    seconds: float
    # "hit", "miss" or "uncached".
    outcome: str
    cause: str

    @property
    def why(self) -> str:
        if self.outcome == "uncached":
            return f"not cacheable: {self.cause}" if self.cause else "not cacheable"
        return self.cause or ("cause unknown" if self.outcome == "miss" else "")


@dataclass(eq=False)
class Activity:
    """Something that a build did, with its times on the monotonic clock."""

    step: str
    what: str
    start: float
    end: float | None = None
    parent: "Activity | None" = None
    # Those that have ended.
    children: list["Activity"] = field(default_factory=list)
    # The step that it waited for, if it is a wait.
    awaited: str = ""
    has_failed: bool = False
    compiles: Sequence[Compiled] = ()

    def add_container(self, seconds: float, compiles: Iterable[Sequence[Any]]) -> None:
        """Add what a container reported to the builder's call that ran it.

        The container's clock may be another machine's, so its time is put at the call's end. If it
        is longer than the call, the builder answered from its cache, and nothing was compiled.
        """
        assert self.end is not None
        self.what = "pull or install its image, and move files to and from the builder"
        if seconds <= self.end - self.start:
            inside = Activity(self.step, "build", self.end - seconds, self.end, self)
            inside.compiles = [Compiled(self.step, *each) for each in compiles]
            self.children.append(inside)

    def descendants(self) -> Iterator["Activity"]:
        for child in self.children:
            yield child
            yield from child.descendants()


_current = ContextVar[Activity | None]("activity", default=None)
_recording = ContextVar[Activity | None]("recording", default=None)


@contextmanager
def timed(what: str, step: str | None = None, *, awaited: str = "") -> Iterator[Activity]:
    """Record the block as an activity. By default it belongs to the step of the one around it."""
    parent = _current.get()
    if step is None:
        step = parent.step if parent else ""
    activity = Activity(step, what, time.monotonic(), parent=parent, awaited=awaited)
    token = _current.set(activity)
    try:
        yield activity
    except Exception:
        activity.has_failed = True
        raise
    finally:
        _current.reset(token)
        activity.end = time.monotonic()
        # A task can outlast the activity that started it.
        while activity.parent and activity.parent.end is not None:
            activity.parent = activity.parent.parent
        if activity.parent:
            activity.parent.children.append(activity)


@contextmanager
def recording(started: float | None = None, *, anew: bool = False) -> Iterator[Activity]:
    """Yields the activity that a profile covers: the one under way, unless `anew`.

    `started` is when the process began, if all since then was its start-up.
    """
    if (whole := _recording.get()) and not anew:
        yield whole
        return
    with timed("prepare and finish", "") as whole:
        if started is not None:
            whole.children.append(Activity("", "start-up", started, whole.start, whole))
            whole.start = started
        token = _recording.set(whole)
        try:
            yield whole
        finally:
            _recording.reset(token)


def began() -> float:
    """When the recording that is under way began. Without one, now."""
    whole = _recording.get()
    return whole.start if whole else time.monotonic()


@dataclass(frozen=True)
class Row:
    # Empty for what belongs to the whole build.
    step: str
    what: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.step}: {self.what}" if self.step else self.what


@dataclass(frozen=True)
class Profile:
    """The content of profile.json. Its times are in hundredths of a second."""

    seconds: float
    # The critical path, in order. These rows add up to `seconds`.
    rows: Sequence[Row]
    # The steps of those rows.
    critical_path: Sequence[str]
    # What ran at the same time as the critical path, the longest first.
    beside: Sequence[Row]
    # This build's compiles, the slowest first.
    compiles: Sequence[Compiled]

    @classmethod
    def of(cls, whole: Activity) -> "Profile":
        """The profile of a recording, up to now if it is still under way."""
        every = list(whole.descendants())
        path = list(_critical_path(whole, every))[::-1]
        sums = defaultdict[tuple[str, str], float](float)
        for activity, seconds in path:
            sums[activity.step, activity.what] += seconds
        # The running total is what is rounded, so that the rows still add up.
        rows, total, shown = [], 0.0, 0
        for (step, what), seconds in sums.items():
            total += seconds
            if hundredths := round(total * 100) - shown:
                rows.append(Row(step, what, hundredths / 100))
                shown += hundredths
        on_path = {activity for activity, _ in path}
        others = [_alone(each) for each in every if each not in on_path and not each.awaited]
        compiles = [compiled for each in every for compiled in each.compiles]
        return cls(
            shown / 100,
            rows,
            list(dict.fromkeys(step for step, _ in sums if step)),
            sorted((r for r in others if r.seconds >= _WORTH_A_ROW), key=lambda r: -r.seconds),
            sorted(compiles, key=lambda each: (-each.seconds, each.step, each.source)),
        )

    @property
    def main_rows(self) -> list[Row]:
        """The rows for a reader. Those below a second and below 1% are summed up in the last."""
        least = min(1, self.seconds / 100)
        short = [row.seconds for row in self.rows if row.seconds < least]
        rest = [Row("", f"shorter activities ({len(short)})", sum(short))] if short else []
        return [row for row in self.rows if row.seconds >= least] + rest

    @property
    def misses(self) -> list[Compiled]:
        """The files that a compiler really ran on."""
        return [each for each in self.compiles if each.outcome != "hit"]

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Each cause of a miss and its count, the commonest first."""
        return Counter(each.why for each in self.misses).most_common()

    def document(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self)}

    def lines(self) -> list[tuple[str, str]]:
        """The short form, for a terminal: each line's title and text."""
        rows = sorted(self.rows, key=lambda row: -row.seconds)
        parts = [f"{row} {duration(row.seconds)}" for row in rows[:_IN_A_LINE]]
        if rest := rows[_IN_A_LINE:]:
            parts.append(f"the rest {duration(sum(row.seconds for row in rest))}")
        lines = [("time", f"{duration(self.seconds)} = {' + '.join(parts)}")]
        if misses := self.misses:
            slowest = (f"{each.source} {duration(each.seconds)}" for each in misses[:_IN_A_LINE])
            causes = [f"{why} ({count})" for why, count in self.causes]
            causes[_IN_A_LINE:] = ["..."] if causes[_IN_A_LINE:] else []
            lines.append(("slowest", ", ".join(slowest)))
            lines.append(("misses", f"{len(misses)} of {len(self.compiles)}: {', '.join(causes)}"))
        return lines


def _critical_path(whole: Activity, every: Sequence[Activity]) -> Iterator[tuple[Activity, float]]:
    """Each stretch of the critical path and its seconds, the last one first."""
    at, now = whole, whole.end or time.monotonic()
    seen = set[Activity]()
    while True:
        candidates = [e for e in every if e.step == at.awaited] if at.awaited else at.children
        ended = [e for e in candidates if e not in seen and at.start <= (e.end or 0) <= now]
        # After a failure, what was only stopped ends later than what failed.
        failed = [each for each in ended if each.has_failed and at.has_failed]
        if last := max(failed or ended, key=lambda each: each.end or 0, default=None):
            assert last.end is not None
            yield at, now - last.end
            seen.add(last)
            at, now = last, last.end
            continue
        yield at, max(0, now - at.start)
        if at is whole or at.parent is None:
            return
        at, now = at.parent, min(now, at.start)


def _alone(activity: Activity) -> Row:
    """An activity's row, without the time of its children."""
    spans = [(each.end or each.start) - each.start for each in (activity, *activity.children)]
    return Row(activity.step, activity.what, round(spans[0] - sum(spans[1:]), 2))
