"""Says, from the bytes of two files that should be equal, what sets them apart."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.binaries import amd, elf, nvidia
from kiln.binaries.region import MalformedError, Region

_CHUNK = 1 << 20
_AROUND = 200
_TEXT = re.compile(rb"[\x20-\x7e]+")
_TIME = re.compile(
    r"\d\d:\d\d:\d\d|\d{4}-\d\d-\d\d|(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) [ \d]\d"
)
_PATH = re.compile(r"/[\w.-]+/[\w.-]+")
_BUILD_ID = ".note.gnu.build-id"


def explain(old: Path, new: Path) -> str:
    with old.open("rb") as first, new.open("rb") as second:
        regions = (
            Region(first.fileno(), 0, old.stat().st_size),
            Region(second.fileno(), 0, new.stat().st_size),
        )
        with suppress(MalformedError):
            if all(region.peek(0, 4) == elf.MAGIC for region in regions):
                return min(_of_sections(*regions), default=_of_bytes(*regions, ""))[1]
        return _of_bytes(*regions, "")[1]


def _of_sections(old: Region, new: Region) -> Iterator[tuple[int, str]]:
    before, after = elf.Elf(old).sections(), elf.Elf(new).sections()
    for name in sorted(before.keys() ^ after.keys()):
        yield 2, f"only the {'original' if name in before else 'rebuild'} has the section {name}"
    for name in before.keys() & after.keys():
        if _first_difference(before[name], after[name]) is None:
            continue
        rank, cause = _of_bytes(before[name], after[name], f" in {name}")
        if name == _BUILD_ID:
            yield 9, "only its build id differs, which the linker chose at random or from symbols"
        elif name in (nvidia.SECTION, amd.SECTION) and rank > 3:
            yield 3, f"its GPU code differs, in {name}"
        else:
            yield rank, cause


def _of_bytes(old: Region, new: Region, where: str) -> tuple[int, str]:
    """How telling the cause is, lower for more, and the cause."""
    offset = _first_difference(old, new) or 0
    texts = _text_at(old, offset), _text_at(new, offset)
    quoted = f"{texts[0]!r} became {texts[1]!r}{where}"
    if all(map(_TIME.search, texts)):
        return 0, f"it holds the time of the build, as from __TIME__ or __DATE__: {quoted}"
    if all(map(_PATH.search, texts)):
        return 1, f"it holds a path that changed: {quoted}"
    if min(map(len, texts)) >= (8 if where else 1):
        return 3, quoted
    sizes = f", and {old.size:,} bytes became {new.size:,}" if old.size != new.size else ""
    return 5 if sizes else 6, f"it differs from byte {offset:,}{where}{sizes}"


def _first_difference(old: Region, new: Region) -> int | None:
    for start in range(0, min(old.size, new.size), _CHUNK):
        before, after = old.peek(start, _CHUNK), new.peek(start, _CHUNK)
        if before != after:
            pairs = enumerate(zip(before, after, strict=False))
            return start + next((n for n, (a, b) in pairs if a != b), min(len(before), len(after)))
    return None if old.size == new.size else min(old.size, new.size)


def _text_at(region: Region, offset: int) -> str:
    """The run of printable characters that holds this byte, or ends before it."""
    start = max(0, offset - _AROUND)
    for found in _TEXT.finditer(region.peek(start, 2 * _AROUND)):
        if found.start() <= offset - start <= found.end():
            at = offset - start - found.start()
            return found[0][max(0, at - 40) : at + 40].decode()
    return ""
