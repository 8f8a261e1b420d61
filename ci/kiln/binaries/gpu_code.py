"""Readers of GPU code: AMD's offload bundles and code objects, NVIDIA's fat binaries and cubins.

Only headers are read. They name every target, also where the code is compressed.
"""

import re
import struct
import zlib
from collections.abc import Iterator

from kiln.binaries.archs import hardware
from kiln.binaries.elf import Elf, MalformedError, Region, at_most

PLAIN_BUNDLE, COMPRESSED_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
AMD_SECTION = ".hip_fatbin"

# After the magic and the version: the method, the packed size (not in 1) and the unpacked size.
_COMPRESSED_HEADERS = {1: "<6xHI8x", 2: "<6xHII8x", 3: "<6xHQQ8x"}
_BUNDLE_ALIGNMENT = 4096
# A bundle's list of targets comes first, so only this much of it is ever unpacked.
_LISTING = 32 * 1024
_MOST_BUNDLES, _MOST_BUNDLE_PARTS = 30_000, 300_000
_BUNDLE_TARGET = re.compile(rb"-(gfx[0-9a-z-]+|amdgcnspirv)((?::[a-z]+[+-])*)\Z")


FATBIN_MAGIC = b"\x50\xed\x55\xba"
NVIDIA_SECTION = ".nv_fatbin"

# Other kinds, such as link-time IR, are not loaded onto a GPU as they are.
_FATBIN_KINDS = {1: "compute", 2: "sm"}
_ARCH_SPECIFIC, _FAMILY_SPECIFIC = 1 << 20, 1 << 21
_MOST_FATBIN_PARTS = 300_000


def bundles(data: Region) -> Iterator[tuple[str, int]]:
    """The target and the uncompressed size of each code object in clang's offload bundles."""
    offset = count = parts = 0
    while (offset := data.after_padding(offset)) < data.size:
        count = at_most(count + 1, _MOST_BUNDLES, "offload bundles")
        bundle = data.part(offset)
        if bundle.peek(0, 4) == COMPRESSED_BUNDLE:
            listing, unpacked, length = _open_compressed(bundle)
            entries, _ = _bundle_entries(listing, unpacked)
        else:
            entries, length = _bundle_entries(bundle.peek(0, _LISTING), bundle.size)
        parts = at_most(parts + len(entries), _MOST_BUNDLE_PARTS, "code objects")
        offset += length
        for label, size in entries:
            if size and (found := _BUNDLE_TARGET.search(label)):
                features = sorted(found[2].decode().split(":")[1:])
                yield ":".join([found[1].decode(), *features]), size


def code_object_target(elf: Elf) -> str:
    number = elf.flags & 0xFF
    name = hardware().amd_machines.get(number, f"amdgpu-{number:#x}")
    # Before version 4 of the format, whose ABI version is 2, a feature could not be "any".
    if elf.abi_version >= 2:
        for feature, shift in (("sramecc", 10), ("xnack", 8)):
            name += ("", "", f":{feature}-", f":{feature}+")[elf.flags >> shift & 3]
    return name


def fat_binaries(data: Region) -> Iterator[tuple[str, int]]:
    """The target and the uncompressed size of each cubin and PTX file in CUDA's fat binaries."""
    offset = parts = 0
    while (offset := data.after_padding(offset)) < data.size:
        magic, header, size = data.unpack("<4s2xHQ", offset)
        if magic != FATBIN_MAGIC or header < 16:
            raise MalformedError("a fat binary's header is not valid")
        body, position = data.part(offset + header, size), 0
        offset += header + size
        parts = at_most(parts + 1, _MOST_FATBIN_PARTS, "pieces of GPU code")
        while position < body.size:
            kind, header, size, arch, flags = body.unpack("<H2xIQ12xI8xQ", position)
            if header < 48:
                raise MalformedError("a fat binary's entry is not valid")
            (unpacked,) = body.unpack("<Q", position + 56) if header >= 64 else (0,)
            position += body.part(position, header + size).size
            parts = at_most(parts + 1, _MOST_FATBIN_PARTS, "pieces of GPU code")
            suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
            if kind in _FATBIN_KINDS:
                yield f"{_FATBIN_KINDS[kind]}_{arch}{suffix}", unpacked or size


def cubin_target(elf: Elf) -> str:
    """A cubin's target. A cubin does not record the suffix `f`, and runs alike without it."""
    if elf.abi_version < 8:
        return f"sm_{elf.flags & 0xFF}{'a' if elf.flags & 0x800 else ''}"
    specific = elf.flags & 0x8 or _is_marked_specific(elf.section(".nv.compat"))
    return f"sm_{elf.flags >> 8 & 0xFF}{'a' if specific else ''}"


def ptx_target(file: Region) -> str | None:
    found = re.search(rb"^\.target\s+sm_(\d{2,3}[af]?)\b", file.peek(0, 1 << 16), re.MULTILINE)
    return f"compute_{found[1].decode()}" if found else None


def _bundle_entries(listing: bytes, limit: int) -> tuple[list[tuple[bytes, int]], int]:
    """Each entry's label and size, and where the bundle ends."""
    if not listing.startswith(PLAIN_BUNDLE):
        raise MalformedError("an offload bundle's header is not valid")
    entries, position, end = [], len(PLAIN_BUNDLE) + 8, 0
    try:
        for _ in range(struct.unpack_from("<Q", listing, len(PLAIN_BUNDLE))[0]):
            offset, size, length = struct.unpack_from("<3Q", listing, position)
            label = listing[position + 24 :][: at_most(length, 256, "bytes for a target's name")]
            entries.append((label, size))
            position += 24 + length
            end = max(end, offset + size)
    except struct.error:
        raise MalformedError("an offload bundle's list of targets is cut short") from None
    if max(end, position) > limit:
        raise MalformedError("an offload bundle is cut short")
    return entries, max(end, position)


def _open_compressed(bundle: Region) -> tuple[bytes, int, int]:
    """The start of the unpacked bundle, its whole size, and its packed size."""
    (version,) = bundle.unpack("<H", 4)
    if version not in _COMPRESSED_HEADERS:
        raise MalformedError(f"it has a compressed bundle of version {version}, which is unknown")
    method, *packed, unpacked = bundle.unpack(_COMPRESSED_HEADERS[version], 0)
    header = struct.calcsize(_COMPRESSED_HEADERS[version])
    length = packed[0] if packed else _next_bundle(bundle)
    # No more than one zstd block is needed.
    start = bundle.part(header, length - header).peek(0, 132 * 1024)
    return _decompress(start, method), unpacked, length


def _next_bundle(bundle: Region) -> int:
    """The offset of the next bundle. A header of version 1 does not give the bundle's length."""
    for offset in range(_BUNDLE_ALIGNMENT, bundle.size, _BUNDLE_ALIGNMENT):
        if bundle.peek(offset, len(PLAIN_BUNDLE)).startswith((PLAIN_BUNDLE, COMPRESSED_BUNDLE)):
            return offset
    return bundle.size


def _decompress(start: bytes, method: int) -> bytes:
    import zstandard

    try:
        if method == 0:
            return zlib.decompressobj().decompress(start, _LISTING)
        reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(start)
        return reader.read(_LISTING)
    except (zlib.error, zstandard.ZstdError):
        raise MalformedError("a compressed offload bundle does not unpack") from None


def _is_marked_specific(attributes: Region | None) -> bool:
    """Whether attribute 9 marks the cubin as being for one GPU alone, as from CUDA 13 on."""
    offset = 0
    while attributes and offset + 4 <= min(attributes.size, 4096):
        form, attribute, value = attributes.unpack("<BBH", offset)
        if attribute == 9:
            return bool(value)
        # In format 4, `value` is the size of the data that follows.
        offset += 4 + (value if form == 4 else 0)
    return False
