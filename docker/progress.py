"""Prints how far a step is, in lines that kiln finds in the builder's output."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import launcher
from console import Console, show

Counts = Mapping[str, Mapping[str, int]]
# Its folder in /proc, its command, and its age in seconds.
_Process = tuple[Path, list[str], float]

# ninja's [12/345], and the [ 45%] of CMake's makefiles.
_COUNT = re.compile(rb"\s*\[ *(\d{1,9})(?:/(\d{1,9})|%)\] ")
# One slow file says little about the others.
_LEAST_SECONDS_FOR_A_RATE, _LEAST_LINES_FOR_A_RATE = 5, 3
# In a line of ninja's, or in one of its commands. Such a file takes many times as long as others.
_GPU_FILE = re.compile(rb"\.(hip|cu)\b")
_FEWEST_PLANNED = 20
_LONG_SECONDS = 120


class _Mark(NamedTuple):
    """A line with a count: when it came, and the share of the work that was done by then."""

    time: float
    share: float
    is_gpu: bool


class Tally:
    """Follows the count of the build tool that printed last."""

    def __init__(self, gpu_files: Callable[[], int] = int) -> None:
        """`gpu_files` counts those that the running ninja has to compile in all."""
        self._text, self._total = "", 0
        self._marks: list[_Mark] = []
        self._gpu_files = gpu_files
        self._planned: int | None = None

    def note(self, line: bytes, now: float) -> None:
        if found := _COUNT.match(line):
            done, total = int(found[1]), int(found[2] or 100)
            share = min(1, done / max(1, total))
            # A count that falls far is that of another run. Parallel make's wavers a little.
            if self._marks and share < self._marks[-1].share - 0.1:
                self._marks, self._planned = [], None
            self._marks.append(_Mark(now, share, bool(found[2] and _GPU_FILE.search(line))))
            self._text = f"{done}/{total}" if found[2] else f"{done}%"
            self._total = total if found[2] else 0

    def describe(self, counts: Counts, now: float) -> str:
        words = [self._text] if self._text else []
        hits, misses = (sum(each[key] for each in counts.values()) for key in ("hits", "misses"))
        if hits or misses:
            words.append(f"sccache hits {hits}/{hits + misses}")
        return ", ".join(filter(None, [*words, self._time_left(list(self._marks), now)]))

    def _time_left(self, marks: list[_Mark], now: float) -> str:
        """GPU files and others have a rate each, as a build often takes one kind at a time."""
        middle = (marks[0].time + now) / 2 if marks else now
        recent = sum(mark.time >= middle for mark in marks)
        if recent < _LEAST_LINES_FOR_A_RATE or now - middle < _LEAST_SECONDS_FOR_A_RATE:
            return ""
        if self._planned is None:
            self._planned = self._gpu_files() if self._total >= _FEWEST_PLANNED else 0
        rest = 1 - marks[-1].share
        gpu = (self._planned - sum(mark.is_gpu for mark in marks)) / max(1, self._total)
        gpu = min(rest, max(0, gpu))
        kinds = [mark.is_gpu and bool(self._planned) for mark in marks]
        other_rate, gpu_rate = (_rate(marks, kinds, kind) for kind in (False, True))
        if not (rest and (rate := other_rate or gpu_rate)):
            return ""
        minutes = round(((rest - gpu) * rate + gpu * (gpu_rate or rate)) / 60)
        if gpu and not gpu_rate:
            return f"over {_rough(minutes)} left" if minutes else ""
        return f"about {_rough(minutes)} left" if minutes else "under a minute left"


def _rate(marks: list[_Mark], kinds: list[bool], kind: bool) -> float | None:
    """The seconds for a share of 1, in the later half of the time that one kind of file took.

    A resumed build starts with quick hits.
    """
    steps = [
        (after.time - before.time, after.share - before.share)
        for (before, after), its_kind in zip(pairwise(marks), kinds[1:], strict=True)
        if its_kind == kind
    ]
    half, seconds, share = sum(took for took, _ in steps) / 2, 0.0, 0.0
    for count, (took, gained) in enumerate(reversed(steps), 1):
        seconds, share = seconds + took, share + gained
        if seconds >= half and count >= _LEAST_LINES_FOR_A_RATE and share > 0:
            return seconds / share
    return None


def _rough(minutes: int) -> str:
    return f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m"


def _processes() -> Iterator[_Process]:
    now, ticks = time.clock_gettime(time.CLOCK_BOOTTIME), os.sysconf("SC_CLK_TCK")
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            started = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[19]) / ticks
            yield (
                folder,
                os.fsdecode((folder / "cmdline").read_bytes()).split("\0")[:-1],
                now - started,
            )


def planned_gpu_files() -> int:
    """Of the ninja that started last, whose count is the one on show."""
    ninjas = [
        (age, f, words)
        for f, words, age in _processes()
        if words and "ninja" in Path(words[0]).name
    ]
    with suppress(ValueError, OSError, subprocess.SubprocessError):
        _, folder, words = min(ninjas)
        targets = launcher.without(words[1:], {"-C", "-j", "-k", "-l", "-d", "-w", "-f"}, "-.*")
        command = [str(folder / "exe"), "-t", "commands", *targets]
        listed = subprocess.run(command, cwd=folder / "cwd", capture_output=True, timeout=60)
        return sum(1 for line in listed.stdout.splitlines() if _GPU_FILE.search(line))
    return 0


def slowest_file(processes: Iterable[_Process]) -> str:
    """Names the file whose compiler has run longest, if that is long."""
    compiles = [
        (age, Path(word).name)
        for _, words, age in processes
        if age >= _LONG_SECONDS and any(map(launcher.COMPILES.fullmatch, words))
        for word in filter(launcher.SOURCE.fullmatch, words)
    ]
    if not compiles:
        return ""
    age, name = max(compiles)
    return f"{name} has compiled for {_rough(int(age // 60))}"


@contextmanager
def reported(console: Console, step: str, counts: Callable[[], Counts]) -> Iterator[None]:
    tally, ended, started = Tally(planned_gpu_files), threading.Event(), time.monotonic()
    console.on_line = lambda line: tally.note(line, time.monotonic())

    def report() -> None:
        last = ""
        # The pauses grow, so that a day of these lines fits into what a builder keeps.
        while not ended.wait(min(30, 2 + (time.monotonic() - started) / 100)):
            parts = (tally.describe(counts(), time.monotonic()), slowest_file(_processes()))
            if (text := ", ".join(filter(None, parts))) not in ("", last):
                show(f"kiln-progress {step}: {(last := text)}\n".encode())

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(10)
