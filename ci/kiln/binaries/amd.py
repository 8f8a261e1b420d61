"""AMD's code objects, and the offload bundles that clang packs them in."""

import re
import struct
import zlib
from collections.abc import Iterator

from kiln.binaries.elf import Elf
from kiln.binaries.hardware import hardware
from kiln.binaries.region import MalformedError, Region, at_most

PLAIN, COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
SECTION = ".hip_fatbin"

# After the magic and the version: the method, the packed size (not in 1) and the unpacked size.
_COMPRESSED_HEADERS = {1: "<6xHI8x", 2: "<6xHII8x", 3: "<6xHQQ8x"}
_ALIGNMENT = 4096
# A bundle's list of targets comes first, so only this much of it is ever unpacked.
_LISTING = 32 * 1024
_MOST_BUNDLES, _MOST_PARTS = 30_000, 300_000
_TARGET = re.compile(rb"-(gfx[0-9a-z-]+|amdgcnspirv)((?::[a-z]+[+-])*)\Z")


def bundles(data: Region) -> Iterator[tuple[str, int]]:
    """The target and the uncompressed size of each code object."""
    offset = count = parts = 0
    while (offset := data.after_padding(offset)) < data.size:
        count = at_most(count + 1, _MOST_BUNDLES, "offload bundles")
        bundle = data.part(offset)
        if bundle.peek(0, 4) == COMPRESSED:
            listing, unpacked, length = _open_compressed(bundle)
            entries, _ = _entries(listing, unpacked)
        else:
            entries, length = _entries(bundle.peek(0, _LISTING), bundle.size)
        parts = at_most(parts + len(entries), _MOST_PARTS, "code objects")
        offset += length
        for label, size in entries:
            if size and (found := _TARGET.search(label)):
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


def _entries(listing: bytes, limit: int) -> tuple[list[tuple[bytes, int]], int]:
    """Each entry's label and size, and where the bundle ends."""
    if not listing.startswith(PLAIN):
        raise MalformedError("an offload bundle's header is not valid")
    entries, position, end = [], len(PLAIN) + 8, 0
    try:
        for _ in range(struct.unpack_from("<Q", listing, len(PLAIN))[0]):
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
    return _unpack(start, method), unpacked, length


def _next_bundle(bundle: Region) -> int:
    """Version 1 does not give its length."""
    for offset in range(_ALIGNMENT, bundle.size, _ALIGNMENT):
        if bundle.peek(offset, len(PLAIN)).startswith((PLAIN, COMPRESSED)):
            return offset
    return bundle.size


def _unpack(start: bytes, method: int) -> bytes:
    import zstandard

    try:
        if method == 0:
            return zlib.decompressobj().decompress(start, _LISTING)
        reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(start)
        return reader.read(_LISTING)
    except (zlib.error, zstandard.ZstdError):
        raise MalformedError("a compressed offload bundle does not unpack") from None
