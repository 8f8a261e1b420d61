"""CUDA's fat binaries, cubins and PTX. A fat binary's headers say all, compressed or not."""

import re
from collections.abc import Iterator

from kiln.binaries.elf import Elf
from kiln.binaries.region import MalformedError, Region, at_most

MAGIC = b"\x50\xed\x55\xba"
SECTION = ".nv_fatbin"

# Other kinds, such as link-time IR, are not loaded onto a GPU as they are.
_KINDS = {1: "compute", 2: "sm"}
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 1 << 20, 1 << 21
_MOST_PARTS = 300_000


def fat_binaries(data: Region) -> Iterator[tuple[str, int]]:
    """The target and the uncompressed size of each piece of code."""
    offset = parts = 0
    while (offset := data.after_padding(offset)) < data.size:
        magic, header, size = data.unpack("<4s2xHQ", offset)
        if magic != MAGIC or header < 16:
            raise MalformedError("a fat binary's header is not valid")
        body, position = data.part(offset + header, size), 0
        offset += header + size
        parts = at_most(parts + 1, _MOST_PARTS, "pieces of GPU code")
        while position < body.size:
            kind, header, size, arch, flags = body.unpack("<H2xIQ12xI8xQ", position)
            if header < 48:
                raise MalformedError("a fat binary's entry is not valid")
            (unpacked,) = body.unpack("<Q", position + 56) if header >= 64 else (0,)
            position += body.part(position, header + size).size
            parts = at_most(parts + 1, _MOST_PARTS, "pieces of GPU code")
            suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
            if kind in _KINDS:
                yield f"{_KINDS[kind]}_{arch}{suffix}", unpacked or size


def cubin_target(elf: Elf) -> str:
    """A cubin does not record `f`, and runs on the same GPUs without it."""
    if elf.abi_version < 8:
        return f"sm_{elf.flags & 0xFF}{'a' if elf.flags & 0x800 else ''}"
    specific = elf.flags & 0x8 or _is_marked_specific(elf.section(".nv.compat"))
    return f"sm_{elf.flags >> 8 & 0xFF}{'a' if specific else ''}"


def _is_marked_specific(attributes: Region | None) -> bool:
    """From CUDA 13 on, attribute 9 says so. Those of format 4 are followed by their value."""
    offset = 0
    while attributes and offset + 4 <= min(attributes.size, 4096):
        form, attribute, value = attributes.unpack("<BBH", offset)
        if attribute == 9:
            return bool(value)
        offset += 4 + (value if form == 4 else 0)
    return False


def ptx_target(file: Region) -> str | None:
    found = re.search(rb"^\.target\s+sm_(\d{2,3}[af]?)\b", file.peek(0, 1 << 16), re.MULTILINE)
    return f"compute_{found[1].decode()}" if found else None
