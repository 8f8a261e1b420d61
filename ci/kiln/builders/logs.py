"""Reads what a builder printed, without holding it in memory."""

import re
from pathlib import Path

from kiln.files import replacing

# BuildKit's prefix on each line that a container prints: its number, and the seconds so far.
_PREFIX = re.compile(rb"^#\d+ \d+\.\d+ ")
_OWN_LOG = re.compile(rb"kiln-log ([0-9a-f]{32})\s*$")


def strip_prefixes(log: Path) -> None:
    with replacing(log) as clean, clean.open("wb") as target, log.open("rb") as source:
        target.writelines(_PREFIX.sub(b"", line) for line in source)


def own_log(printed: Path) -> str | None:
    """The name in its cache mount that a failed step gave for its whole log."""
    with printed.open("rb") as stream:
        names = [found[1] for line in stream if (found := _OWN_LOG.match(line))]
    return names[-1].decode() if names else None
