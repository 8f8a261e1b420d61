"""Finds the lines of a log that say why a step failed. It reads a log of any size once."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

# The most telling kind first. Within a kind the first match counts, as later ones follow from it.
_KINDS = [
    re.compile(pattern)
    for pattern in (
        r":\d+: (fatal )?error\b|\(\d+\): (catastrophic )?error\b|undefined reference to "
        r"|multiple definition of "
        r"|^(\S+/)?(nvcc|ptxas|nvlink|clang\S*|gcc|g\+\+|cc1\w*|cc|c\+\+|ld\S*) ?(: )?(fatal|error)"
        r"|^CMake Error|^error\[E\d+\]|^\S+:\d+:\d+: ERROR: ",
        r"^E: |^ERROR: (?!failed to|target)|^[\w.]*(Error|Exception): ",
        r"^(error|fatal|kiln): |^[\w.+-]+: (fatal )?error: |: not found$",
        r"^ERROR: ",
    )
]
# These only say that something else failed, so the cause stands above the first of them.
_ECHO = re.compile(
    r"^ninja: build stopped|^g?make(\[\d+\])?: \*\*\* \[|^subprocess\.CalledProcessError: "
    r"|^kiln: \S+ ended with exit code|^RuntimeError: Error compiling objects"
    r"|^error: (command .* failed with exit|subprocess-exited-with-error)"
    r"|^ERROR:? (Backend subprocess exited|Failed building wheel)"
    r"|^ERROR: (.*: )?process .* did not complete"
)
# What every line of the patterns above holds. Most lines have none of it, and are passed quickly.
_WORD = re.compile(
    r"rror|RROR|fatal|E: |kiln: |Exception|not found|ined ref|\*\*\*|build stopped|Traceback"
    r"|ple defin"
)
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")
_AFTER, _BEFORE = 4, 10

UNKNOWN = len(_KINDS)


@dataclass(frozen=True)
class Excerpt:
    # The kind of error, lower for surer. UNKNOWN is for the last lines before the failure.
    rank: int
    lines: list[str]
    # The lines above an error.
    before: list[str]

    def __str__(self) -> str:
        return "\n".join(f"    {line[:300]}" for line in self.lines)


def find(log: Iterable[str]) -> Excerpt:
    best: Excerpt | None = None
    recent = deque[str](maxlen=_BEFORE)
    # The lines above the first echo, or above the traceback that ends in it.
    leading: list[str] | None = None
    above_traceback: list[str] = []
    due = 0
    for raw in log:
        if best and due:
            best.lines.extend(_clean([raw]))
            # Cargo's errors are chains, with the cause at the end.
            is_chained = raw.rstrip().endswith("Caused by:") and len(best.lines) < _BEFORE
            due = _AFTER - 1 if is_chained else due - 1
        elif best and best.rank == 0:
            break
        if _WORD.search(raw):
            line = plain(raw).strip()
            if line.startswith("Traceback ("):
                above_traceback = _clean(recent)
            elif _ECHO.search(line):
                if leading is None:
                    is_traceback = line.startswith("subprocess.")
                    leading = [*(above_traceback if is_traceback else _clean(recent)), line]
            else:
                for rank, kind in enumerate(_KINDS[: best.rank if best else None]):
                    if kind.search(line):
                        best, due = Excerpt(rank, [line], _clean(recent)), _AFTER - 1
                        break
        recent.append(raw)
    return best or Excerpt(UNKNOWN, leading or _clean(recent), [])


def plain(line: str) -> str:
    return _ESCAPES.sub("", line[:2000]).rstrip()


def _clean(lines: Iterable[str]) -> list[str]:
    return [line for line in map(plain, lines) if line and not line.startswith("kiln-")]
