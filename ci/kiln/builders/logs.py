"""Reads what a builder printed, without holding it in memory."""

import re
from pathlib import Path

from kiln.files import replacing
from kiln.masking import Mask, secrets_of
from kiln.settings import Settings

# BuildKit's prefix on each line that a container prints: its number, and the seconds so far.
_PREFIX = re.compile(rb"^#\d+ \d+\.\d+ ")
_OWN_LOG = re.compile(rb"kiln-log ([0-9a-f]{32})\s*$")
_LOST_SESSION = re.compile(
    rb"(?m)^ERROR: (?!.*did not complete).*"
    rb"(no active session|only one connection allowed|the client connection is closing)"
)


def clean(log: Path, settings: Settings) -> None:
    """Remove BuildKit's prefixes, and mask the logins in what the builder printed."""
    # Containers mask a shorter value themselves. Here it could garble the lines that kiln reads.
    mask = Mask(secrets_of(settings.env), shortest=8)
    with replacing(log) as cleaned, cleaned.open("wb") as target, log.open("rb") as source:
        target.writelines(mask(_PREFIX.sub(b"", line)) for line in source)


def own_log(printed: Path) -> str | None:
    """The name in its cache mount that a failed step gave for its whole log."""
    with printed.open("rb") as stream:
        names = [found[1] for line in stream if (found := _OWN_LOG.match(line))]
    return names[-1].decode() if names else None


def lost_session(printed: Path) -> bool:
    """Whether BuildKit failed for want of a client's files or secrets. A container did not fail."""
    return bool(_LOST_SESSION.search(_end(printed)))


def cannot_filter_network(log: Path) -> bool:
    """Whether a step ended with this refusal of docker/offline.py."""
    return b"kiln: this builder cannot give the network to sccache alone" in _end(log)


def _end(log: Path) -> bytes:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 4096))
        return stream.read()
