"""A step's output: its log, the masking of secrets, and the lines that report its progress.

Kiln finds the progress lines in the builder's output: see kiln/report/progress.py.
"""

import os
import re
import select
import shlex
import subprocess
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import launcher
from masking import Mask

# The step's cache mount, which all builds on one builder share. It holds the logs and sccache.
CACHE = Path("/cache")
_LOG_SECONDS = 2 * 86400

# How compilers, sccache, make and the shell report the signal that the kernel's OOM killer sends.
_KILLED = re.compile(
    rb"Killed signal terminated|execute command: Killed|(killed by|due to|terminated by) signal 9\b"
    rb"|\] (Killed|Error 137)$|^Killed$",
    re.IGNORECASE,
)
# BuildKit drops all that a step prints after 2 MiB, which would hide its progress and its end.
_PRINTED_BYTES = 1 << 20
_LAST_LINES = 40
_LONGEST_LINE = 1 << 16

_Counts = Mapping[str, Mapping[str, int]]
# A process's folder in /proc, its command, and its age in seconds.
_Process = tuple[Path, list[str], float]

# ninja's [12/345], and the [ 45%] of CMake's makefiles.
_PROGRESS = re.compile(rb"\s*\[ *(\d{1,9})(?:/(\d{1,9})|%)\] ")
# An estimate needs this much data, as one slow file says little about the others.
_LEAST_SECONDS_FOR_A_RATE, _LEAST_LINES_FOR_A_RATE = 5, 3
# A GPU source in ninja's output or commands. It takes many times as long as other files.
_GPU_FILE = re.compile(rb"\.(hip|cu)\b")
# With fewer jobs than this, ninja is not asked how many of them are GPU files.
_FEWEST_PLANNED = 20
# A compile that runs this long is named in the progress line.
_LONG_SECONDS = 120


class StepError(Exception):
    """A step failed. `kind` and `fields` are those of StepFailure in kiln/report/failure.py."""

    def __init__(self, message: str, kind: str = "other", **fields: object) -> None:
        super().__init__(message)
        self.kind, self.fields = kind, fields


class Console:
    def __init__(self, log: Path, secrets: Iterable[str], *, clip: bool = False) -> None:
        """With `clip`, commands print only their first and last lines. The log gets them all."""
        self.path = log
        self._log = log.open("wb", buffering=0)
        self._mask = Mask(secrets)
        self._room = _PRINTED_BYTES if clip else sys.maxsize
        self._held = deque[bytes](maxlen=_LAST_LINES)
        self.on_line: Callable[[bytes], None] = lambda line: None
        self.saw_kill = False
        self.warnings: list[str] = []

    def warn(self, text: str) -> None:
        """Log a warning, which kiln also shows to the user."""
        self.warnings.append(self.masked(text))
        self.say(f"warning: {text}")

    def masked(self, text: str) -> str:
        return self._mask(text.encode(errors="replace")).decode()

    def say(self, text: str) -> None:
        while self._held:
            show(self._held.popleft())
        show(self._logged(f"{text}\n".encode()))

    def run(
        self, command: Sequence[str], cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self.say(f"+ {shlex.join(command)}")
        try:
            child = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except FileNotFoundError as error:
            raise StepError(f"the toolchain has no {command[0]}: add it to packages") from error
        with child:
            try:
                for line in _lines(child):
                    self._note(line)
                child.wait()
            finally:
                child.kill()
        if child.returncode:
            self.saw_kill |= child.returncode in (-9, 137)
            message = f"{Path(command[0]).name} ended with exit code {child.returncode}"
            raise StepError(message, "command_failed")

    def _note(self, line: bytes) -> None:
        self.saw_kill |= bool(_KILLED.search(line.rstrip()))
        self.on_line(line := self._logged(line))
        if self._room < 0:
            self._held.append(line[:2000].rstrip(b"\n") + b"\n")
            return
        self._room -= len(line)
        show(line if self._room >= 0 else b"[the rest of this output is in the step's log]\n")

    def _logged(self, line: bytes) -> bytes:
        self._log.write(line := self._mask(line))
        return line


class _Mark(NamedTuple):
    """A build tool's progress line: its time, and the share of the work that was done by then."""

    time: float
    share: float
    is_gpu: bool


class Tally:
    """Follows the progress of the build tool that printed last, and estimates the time left."""

    def __init__(self, gpu_files: Callable[[], int] = int) -> None:
        """`gpu_files` returns how many GPU files the running ninja compiles in all."""
        self._text, self._total = "", 0
        self._marks: list[_Mark] = []
        self._gpu_files = gpu_files
        self._planned: int | None = None

    def note(self, line: bytes, now: float) -> None:
        if found := _PROGRESS.match(line):
            done, total = int(found[1]), int(found[2] or 100)
            share = min(1, done / max(1, total))
            # A large drop means that a new run has begun. Parallel make's count drops a little.
            if self._marks and share < self._marks[-1].share - 0.1:
                self._marks, self._planned = [], None
            self._marks.append(_Mark(now, share, bool(found[2] and _GPU_FILE.search(line))))
            self._text = f"{done}/{total}" if found[2] else f"{done}%"
            self._total = total if found[2] else 0

    def describe(self, counts: _Counts, now: float) -> str:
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


def new_log(key: str = "") -> Path:
    """Create this run's log, and link it as build.log and logs/KEY. Old logs are deleted."""
    (CACHE / "logs").mkdir(exist_ok=True)
    for old in (CACHE / "logs").iterdir():
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _LOG_SECONDS:
                old.unlink()
    log = CACHE / "logs" / uuid.uuid4().hex
    log.touch()
    for name in ["build.log", f"logs/{key}"] if key else ["build.log"]:
        log.with_suffix(".link").hardlink_to(log)
        log.with_suffix(".link").replace(CACHE / name)
    return log


def show(line: bytes) -> None:
    """Print a line without logging it."""
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def show_progress(step: str, text: str) -> None:
    show(f"kiln-progress {step}: {text}\n".encode())


@contextmanager
def reporting_progress(
    console: Console, step: str, counts: Callable[[], _Counts]
) -> Iterator[None]:
    tally, ended, started = Tally(planned_gpu_files), threading.Event(), time.monotonic()
    console.on_line = lambda line: tally.note(line, time.monotonic())

    def report() -> None:
        last = ""
        # The interval grows, so that a day of these lines fits into a builder's limit.
        while not ended.wait(min(30, 2 + (time.monotonic() - started) / 100)):
            parts = (tally.describe(counts(), time.monotonic()), slowest_file(_processes()))
            if (text := ", ".join(filter(None, parts))) not in ("", last):
                show_progress(step, last := text)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(10)


def planned_gpu_files() -> int:
    """How many GPU files the newest ninja compiles. Its progress is the one that is shown."""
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


def _lines(child: "subprocess.Popen[bytes]") -> Iterator[bytes]:
    """The child's output until it exits, even if a process that it started still holds the pipe."""
    assert child.stdout is not None
    pipe, rest, is_last = child.stdout.fileno(), b"", False
    while not is_last:
        # Once the child has exited, one read takes all that the pipe holds.
        is_last = child.poll() is not None
        if select.select([pipe], [], [], 0 if is_last else 0.5)[0]:
            is_last |= not (chunk := os.read(pipe, 1 << 20))
            *lines, rest = (rest + chunk).split(b"\n")
            yield from (line + b"\n" for line in lines)
            # A progress bar rewrites one line for as long as it runs.
            if len(rest) > _LONGEST_LINE:
                *lines, rest = rest.split(b"\r")
                yield from (line + b"\n" for line in lines)
    if rest:
        yield rest + b"\n"


def _rate(marks: list[_Mark], kinds: list[bool], kind: bool) -> float | None:
    """The seconds that the whole build would take at the recent rate of one kind of file.

    Only the later half of the time counts, as a resumed build starts with quick cache hits.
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
