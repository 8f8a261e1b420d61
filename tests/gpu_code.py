"""Reads the GPU code objects out of a library, trusting their own headers and not their labels."""

import io
import re
import struct

from elftools.elf.elffile import ELFFile

# EF_AMDGPU_MACH, the low byte of e_flags.
AMD_MACHINES = {0x3F: "gfx90a", 0x4C: "gfx942", 0x41: "gfx1100"}


def section(library, name):
    return ELFFile(io.BytesIO(library)).get_section_by_name(name).data()


def amd_bundles(library):
    """For each compiled source file, the targets that it has machine code for."""
    data, bundles = section(library, ".hip_fatbin"), []
    for magic in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", data):
        (count,), position, targets = (
            struct.unpack_from("<Q", data, magic.end()),
            magic.end() + 8,
            set(),
        )
        for _ in range(count):
            offset, size, label = struct.unpack_from("<3Q", data, position)
            position += 24 + label
            if size:
                code = ELFFile(io.BytesIO(data[magic.start() + offset :][:size]))
                assert code.get_section_by_name(".text").data_size > 0
                targets.add(AMD_MACHINES[code["e_flags"] & 0xFF])
        bundles.append(targets)
    return bundles


def nvidia_targets(library):
    data, targets = section(library, ".nv_fatbin"), set()
    for magic in re.finditer(b"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        position = magic.start() + 16
        end = position + struct.unpack_from("<Q", data, magic.end())[0]
        while position < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", data, position)
            (arch,) = struct.unpack_from("<I", data, position + 28)
            targets.add(f"{'compute' if kind == 1 else 'sm'}_{arch}")
            position += header + size
    return targets
