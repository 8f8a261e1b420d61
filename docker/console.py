"""A step's output: printed and logged, with secrets masked."""

import os
import re
import select
import shlex
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from masking import Mask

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
        """Say something that kiln repeats to the user."""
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


def show(line: bytes) -> None:
    """Print a line without logging it."""
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def _lines(child: "subprocess.Popen[bytes]") -> Iterator[bytes]:
    """Its output up to its own end, though a process that it left behind may hold the pipe."""
    assert child.stdout is not None
    pipe, rest, is_last = child.stdout.fileno(), b"", False
    while not is_last:
        # Once it has ended, one read takes all that the pipe holds.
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
