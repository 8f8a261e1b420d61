"""What is sent to a registry: bytes, a file or a stream, whole or in parts."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from kiln.errors import KilnError

# The limit on silence applies to each piece, so a piece must be small enough for a slow line.
_PIECE = 1 << 18


@dataclass(frozen=True)
class Stream:
    """A body that is never whole in memory, and that can be read again."""

    size: int
    chunks: Callable[[], AsyncGenerator[bytes, None]]


Body = Stream | Path | bytes


def as_stream(body: Body) -> Stream:
    if isinstance(body, Stream):
        return body
    return _part(body, 0, body.stat().st_size if isinstance(body, Path) else len(body))


class Parts:
    """A body's parts. A stream is read once, and the latest part is kept to be sent again."""

    def __init__(self, body: Body) -> None:
        self.whole = as_stream(body)
        self._body = body
        self._reading: AsyncGenerator[bytes, None] | None = None
        self._held = bytearray()
        # Where in the body the held bytes start.
        self._start = 0

    async def between(self, start: int, end: int) -> Stream:
        if not isinstance(self._body, Stream):
            return _part(self._body, start, end)
        if self._reading is None or start < self._start:
            await self.aclose()
            self._reading, self._held, self._start = self._body.chunks(), bytearray(), 0
        while True:
            passed = min(start - self._start, len(self._held))
            del self._held[:passed]
            self._start += passed
            if self._start + len(self._held) >= end:
                return _part(self._held, 0, end - start)
            reading, self._reading = self._reading, None
            if (more := await anext(reading, None)) is None:
                raise KilnError("a blob is shorter than its manifest says", "Push the image again.")
            # A stream that has failed is not read any further.
            self._reading = reading
            self._held += more

    async def aclose(self) -> None:
        if self._reading:
            await self._reading.aclose()


def _part(source: Path | bytes | bytearray, start: int, end: int) -> Stream:
    return Stream(end - start, partial(_pieces, source, start, end))


async def _pieces(
    source: Path | bytes | bytearray, start: int, end: int
) -> AsyncGenerator[bytes, None]:
    if not isinstance(source, Path):
        for at in range(start, end, _PIECE):
            yield bytes(source[at : min(at + _PIECE, end)])
        return
    with source.open("rb") as opened:
        opened.seek(start)
        for at in range(start, end, _PIECE):
            yield await anyio.wrap_file(opened).read(min(_PIECE, end - at))
