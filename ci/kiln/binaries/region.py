"""A part of a file, of which nothing outside and never much at once can be read."""

import os
import struct
from dataclasses import dataclass
from typing import Any

_CHUNK = 1 << 20
_LONGEST_NAME = 4096


class MalformedError(Exception):
    """Says what is wrong with a file, as the end of a sentence about it."""


@dataclass(frozen=True)
class Region:
    descriptor: int
    start: int
    size: int

    def part(self, offset: int, size: int | None = None) -> "Region":
        size = self.size - offset if size is None else size
        if offset < 0 or size < 0 or offset + size > self.size:
            raise MalformedError("it is cut short, or an offset in it is wrong")
        return Region(self.descriptor, self.start + offset, size)

    def read(self, offset: int, size: int) -> bytes:
        content = os.pread(self.descriptor, size, self.part(offset, size).start)
        if len(content) != size:
            raise MalformedError("it shrank while it was read")
        return content

    def peek(self, offset: int, size: int) -> bytes:
        """Up to this many bytes."""
        return self.read(offset, min(size, self.size - offset))

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def text(self, offset: int) -> str:
        """The string that starts there, in a form that is safe to print."""
        content = self.peek(offset, _LONGEST_NAME).partition(b"\0")[0]
        return printable(content.decode(errors="replace"))

    def after_padding(self, offset: int) -> int:
        """The first offset from this one that holds no zero, or else the end."""
        step = 64
        while offset < self.size:
            chunk = self.peek(offset, step)
            if chunk.count(0) < len(chunk):
                return offset + len(chunk) - len(chunk.lstrip(b"\0"))
            offset, step = offset + len(chunk), min(step * 16, _CHUNK)
        return self.size


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


def at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise MalformedError(f"it claims more than {limit:,} {what}")
    return count
