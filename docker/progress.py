"""Prints how far a step is, in lines that kiln finds in the builder's output."""

import re
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from console import Console, show

Counts = Mapping[str, Mapping[str, int]]

# ninja's [12/345], and the [ 45%] of CMake's makefiles.
_COUNT = re.compile(rb"\s*\[ *(\d{1,9})(?:/(\d{1,9})|%)\] ")
# One slow file says little about the others.
_LEAST_SECONDS_FOR_A_RATE, _LEAST_LINES_FOR_A_RATE = 5, 3


class Tally:
    """Follows the count of the build tool that printed last."""

    def __init__(self) -> None:
        self._text = ""
        # When each line came, and the share of the work that was done by then.
        self._marks: list[tuple[float, float]] = []

    def note(self, line: bytes, now: float) -> None:
        if found := _COUNT.match(line):
            done, total = int(found[1]), int(found[2] or 100)
            share = min(1, done / max(1, total))
            # A count that falls far is that of another run. Parallel make's wavers a little.
            if self._marks and share < self._marks[-1][1] - 0.1:
                self._marks = []
            self._marks.append((now, share))
            self._text = f"{done}/{total}" if found[2] else f"{done}%"

    def describe(self, counts: Counts, now: float) -> str:
        words = [self._text] if self._text else []
        hits, misses = (sum(each[key] for each in counts.values()) for key in ("hits", "misses"))
        if hits or misses:
            words.append(f"sccache hits {hits}/{hits + misses}")
        if (left := self._seconds_left(now)) is not None:
            minutes = round(left / 60)
            rough = f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m"
            words.append(f"about {rough} left" if minutes else "under a minute left")
        return ", ".join(words)

    def _seconds_left(self, now: float) -> float | None:
        """At the rate of the later half of the run, as a resumed build starts with quick hits."""
        if not (marks := self._marks):
            return None
        middle = (marks[0][0] + now) / 2
        first = bisect_left(marks, (middle, 0))
        before, share = marks[max(0, first - 1)][1], marks[-1][1]
        if len(marks) - first < _LEAST_LINES_FOR_A_RATE:
            return None
        if now - middle < _LEAST_SECONDS_FOR_A_RATE or not before < share < 1:
            return None
        return (1 - share) * (now - middle) / (share - before)


@contextmanager
def reported(console: Console, step: str, counts: Callable[[], Counts]) -> Iterator[None]:
    tally, ended, started = Tally(), threading.Event(), time.monotonic()
    console.on_line = lambda line: tally.note(line, time.monotonic())

    def report() -> None:
        last = ""
        # The pauses grow, so that a day of these lines fits into what a builder keeps.
        while not ended.wait(min(30, 2 + (time.monotonic() - started) / 100)):
            if (text := tally.describe(counts(), time.monotonic())) not in ("", last):
                show(f"kiln-progress {step}: {(last := text)}\n".encode())

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(10)
