"""Each step's state and time: a live table on a terminal, and plain lines in a log."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kiln.masking import hide_login
from kiln.report import profile
from kiln.report.text import duration

# rich takes long to import, and a log needs none of it.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_LONGEST_LINE = 400
# With one of these, rich may take a pipe for a terminal.
_TERMINAL_VARIABLES = {"FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"}

State = Literal[
    "waiting", "running", "done", "stored", "not needed", "skipped", "failed", "stopped", "blocked"
]

HEARTBEAT_SECONDS = 60.0

_STYLES = {"running": "bold yellow", "done": "green", "stored": "cyan", "failed": "bold red"}


@dataclass(frozen=True)
class Span:
    """A step's state and times, in seconds since the build began."""

    name: str
    state: State
    reasons: Sequence[str]
    start: float | None
    end: float | None

    @property
    def seconds(self) -> float:
        return (self.end or 0) - (self.start or 0)


@dataclass
class _Row:
    state: State = "waiting"
    detail: str = ""
    started: float | None = None
    ended: float | None = None
    # Returns the step's progress while it runs.
    status: Callable[[], str] = str

    @property
    def waits(self) -> bool:
        return self.state == "waiting" and bool(self.detail)

    @property
    def text(self) -> str:
        return (self.state == "running" and self.status()) or self.detail

    @property
    def time(self) -> str:
        return (
            ""
            if self.started is None or self.state == "waiting"
            else duration((self.ended or time.monotonic()) - self.started)
        )


class Progress:
    """Tracks the state of a build's steps, and prints it."""

    def __init__(self, console: "Console | None" = None) -> None:
        if console is None and (sys.stderr.isatty() or _TERMINAL_VARIABLES & os.environ.keys()):
            from rich.console import Console

            console = Console(stderr=True)
        self._console = console
        self._is_live = bool(console and console.is_interactive)
        self._rows: dict[str, _Row] = {}
        self._began = profile.began()
        # Why each step runs.
        self.reasons: Mapping[str, Sequence[str]] = {}

    def spans(self) -> list[Span]:
        return [
            Span(
                name,
                row.state,
                self.reasons.get(name, ()),
                row.started and row.started - self._began,
                row.ended and row.ended - self._began,
            )
            for name, row in self._rows.items()
        ]

    def say(self, text: str) -> None:
        """Print a message. A change of a step's state is not one: see `mark`."""
        self._print(text)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    @contextmanager
    def showing(self, steps: Iterable[str]) -> Iterator[None]:
        self._rows = {name: _Row() for name in steps}
        if not self._is_live:
            with self._heartbeat():
                yield
            return
        from rich.live import Live

        with Live(console=self._console, get_renderable=self._table, redirect_stdout=False):
            yield

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Print the running steps every minute, so that CI does not end the job as silent."""
        ended = threading.Event()

        def beat() -> None:
            said = list[str]()
            while not ended.wait(HEARTBEAT_SECONDS):
                for name, row in list(self._rows.items()):
                    if row.state == "running":
                        status = row.status()
                        self.say(f"[{name}] running for {row.time}" + (status and f": {status}"))
                waits = [f"{n} {r.detail}" for n, r in list(self._rows.items()) if r.waits]
                if waits and waits != said:
                    self.say(f"Waiting: {'; '.join(said := waits)}")

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextmanager
    def running(self, step: str) -> Iterator[None]:
        self._rows[step] = _Row(started=time.monotonic())
        self.mark(step, "running")
        state: State = "stopped"
        try:
            yield
            state = "done"
        except Exception:
            state = "failed"
            raise
        finally:
            self._rows[step].ended = time.monotonic()
            self.mark(step, state)

    def is_running(self, step: str) -> bool:
        return self._rows[step].state == "running"

    @contextmanager
    def paused(self, step: str) -> Iterator[None]:
        """Mark a running step as waiting for another. The wait is left out of its time."""
        row, since = self._rows[step], time.monotonic()
        row.state = "waiting"
        try:
            yield
        finally:
            row.started = row.started and row.started + time.monotonic() - since
            row.state = "running"

    def describe(self, step: str, detail: str) -> None:
        self._rows[step].detail = detail

    def follow(self, step: str, status: Callable[[], str]) -> None:
        """Show `status()` as a running step's progress. It is called from another thread."""
        self._rows[step].status = status

    def mark(self, step: str, state: State) -> None:
        row = self._rows.setdefault(step, _Row())
        if row.state == state:
            return
        row.state = state
        if not self._is_live:
            took = f" in {row.time}" if row.ended else ""
            self._print(f"[{step}] {state}{took}" + (f": {row.detail}" if row.detail else ""))

    def _print(self, text: str) -> None:
        if self._console is None:
            print(f"{hide_login(text)}\n", end="", file=sys.stderr, flush=True)
            return
        from rich.text import Text

        self._console.print(Text(hide_login(text)), soft_wrap=True)

    def _table(self) -> "Table":
        from rich.table import Table
        from rich.text import Text

        table = Table.grid(padding=(0, 2))
        for justify in ("left", "left", "right"):
            table.add_column(justify=justify, no_wrap=True)
        table.add_column(overflow="fold")
        for name, row in list(self._rows.items()):
            state = Text(row.state, style=_STYLES.get(row.state, "dim"))
            table.add_row(Text(name), state, row.time, Text(row.text, style="dim"))
        return table


class LiveStatus:
    """Finds the latest progress line of a running step: see docker/console.py."""

    def __init__(self, step: str, logs: Sequence[Path]) -> None:
        """The builder writes the step's output to one of these `logs`."""
        self._pattern = re.compile(
            rb"kiln-progress %b: ([ -~]{1,200})[\r\n\x1b]" % re.escape(step.encode())
        )
        self._read = dict.fromkeys(logs, 0)
        self._text = ""

    def latest(self) -> str:
        for log, position in self._read.items():
            with suppress(OSError), log.open("rb") as stream:
                # Go back for a line that the last read cut, but read only the last 4 MiB.
                stream.seek(max(0, position - _LONGEST_LINE, log.stat().st_size - (4 << 20)))
                if found := self._pattern.findall(stream.read()):
                    self._text = found[-1].decode()
                self._read[log] = stream.tell()
        return self._text
