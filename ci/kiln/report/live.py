"""Finds the latest line in which a running step says how far it is: see docker/progress.py."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_LONGEST_LINE = 400


class LiveStatus:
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
                # A line may have been cut by the last read, and a flood is not read whole.
                stream.seek(max(0, position - _LONGEST_LINE, log.stat().st_size - (4 << 20)))
                if found := self._pattern.findall(stream.read()):
                    self._text = found[-1].decode()
                self._read[log] = stream.tell()
        return self._text
