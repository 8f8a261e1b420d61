"""The few parts of an ELF file that kiln needs. Unlike pyelftools, it bounds every count."""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kiln.binaries.region import MalformedError, Region, at_most

MAGIC = b"\x7fELF"
CUDA, AMDGPU = "cuda", "amdgpu"
CPUS = {3: "i686", 21: "ppc64le", 22: "s390x", 40: "armv7l", 62: "x86_64", 183: "aarch64"}
_MACHINES = CPUS | {190: CUDA, 224: AMDGPU}

_DYNAMIC, _NO_BITS, _DYNSYM = 6, 8, 11
_VERDEF, _VERNEED, _VERSYM = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _SONAME = 1, 14
_MOST_SECTIONS, _MOST_SYMBOLS, _MOST_NAMES = 200_000, 10_000_000, 1024


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int
    info: int


def cpu_of(header: bytes) -> str | None:
    """The CPU that a program or shared library is for, from its first 20 bytes."""
    if len(header) < 20 or not header.startswith(MAGIC):
        return None
    kind, machine = struct.unpack_from(">HH" if header[5] == 2 else "<HH", header, 16)
    return CPUS.get(machine) if kind in (2, 3) else None


class Elf:
    def __init__(self, file: Region) -> None:
        self._file = file
        _, bits, order, self.abi_version = file.unpack("4sBBxxB", 0)
        if bits not in (1, 2) or order not in (1, 2):
            raise MalformedError("its ELF header is not valid")
        self._order, self._word = "<>"[order - 1], "IQ"[bits - 1]
        machine, table, self.flags, stride, count, names = self._unpack(
            file, f"18xH{4 + 8 * bits}xWI6xHHH", 0
        )
        self.machine = _MACHINES.get(machine, f"machine {machine}")
        self.is_loadable = cpu_of(file.read(0, 20)) is not None

        def section(index: int) -> _Section:
            layout = f"II{8 * bits}xWWII"
            return _Section(*self._unpack(file, layout, table + index * stride))

        # Numbers that do not fit the header are in the first section's.
        count = (count or section(0).size) if table else 0
        if count and stride < 16 + 24 * bits:
            raise MalformedError("its ELF header is not valid")
        file.part(table, count * stride)
        self._sections = list(map(section, range(at_most(count, _MOST_SECTIONS, "sections"))))
        self._names = section(0).link if count and names == 0xFFFF else names

    def section(self, name: str) -> Region | None:
        if not self._sections:
            return None
        names, wanted = self._content(self._names), name.encode() + b"\0"
        for index, section in enumerate(self._sections):
            if section.kind != _NO_BITS and names.peek(section.name, len(wanted)) == wanted:
                return self._content(index)
        return None

    def sections(self) -> dict[str, Region]:
        """Those that have content, by name."""
        return {
            self._content(self._names).text(section.name): self._content(index)
            for index, section in enumerate(self._sections)
            if index and section.kind != _NO_BITS
        }

    def soname(self) -> str | None:
        return next(self._dynamic(_SONAME), None)

    def needed(self) -> list[str]:
        return list(self._dynamic(_NEEDED))

    def versions_needed(self) -> dict[str, dict[str, str]]:
        """Library -> a symbol version that is needed of it -> one symbol that has it, if any."""
        if not (found := self._find(_VERNEED)):
            return {}
        table, names, count = found
        wanted: dict[int, tuple[str, str]] = {}
        total = 0
        for start, (versions, file, first, _) in self._chain(table, "2xHIII", 0, count):
            total = at_most(total + versions, _MOST_NAMES, "symbol versions")
            for _, (index, name, _) in self._chain(table, "6xHII", start + first, versions):
                wanted[index] = names.text(file), names.text(name)
        symbols = self._symbols(set(wanted))
        needs: dict[str, dict[str, str]] = {}
        for index, (library, version) in wanted.items():
            needs.setdefault(library, {})[version] = symbols.get(index, "")
        return needs

    def versions_defined(self) -> Iterator[str]:
        if found := self._find(_VERDEF):
            table, names, count = found
            for start, (first, _) in self._chain(table, "12xII", 0, count):
                yield names.text(self._unpack(table, "I", start + first)[0])

    def _symbols(self, versions: set[int]) -> dict[int, str]:
        symbols, marks = self._find(_DYNSYM), self._find(_VERSYM)
        if not (symbols and marks):
            return {}
        (table, names, _), size = symbols, 16 if self._word == "I" else 24
        content = marks[0].read(0, 2 * at_most(marks[0].size // 2, _MOST_SYMBOLS, "symbols"))
        found: dict[int, str] = {}
        for position, (version,) in enumerate(struct.iter_unpack(f"{self._order}H", content)):
            if version in versions and version not in found:
                found[version] = names.text(self._unpack(table, "I", position * size)[0])
                if len(found) == len(versions):
                    break
        return found

    def _dynamic(self, wanted: int) -> Iterator[str]:
        if found := self._find(_DYNAMIC):
            (table, names, _), size = found, 2 * struct.calcsize(self._word)
            for offset in islice(range(0, table.size - size + 1, size), _MOST_NAMES):
                tag, value = self._unpack(table, "WW", offset)
                if tag == 0:
                    return
                if tag == wanted:
                    yield names.text(value)

    def _chain(
        self, table: Region, layout: str, offset: int, count: int
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Records whose last field is the distance to the next, each with its offset."""
        for _ in range(at_most(count, _MOST_NAMES, "symbol versions")):
            fields = self._unpack(table, layout, offset)
            yield offset, fields
            if not fields[-1]:
                return
            offset += fields[-1]

    def _find(self, kind: int) -> tuple[Region, Region, int] | None:
        """The first section of a kind, the one that it links to, and its count of records."""
        for index, section in enumerate(self._sections):
            if section.kind == kind:
                return self._content(index), self._content(section.link), section.info
        return None

    def _content(self, index: int) -> Region:
        if index >= len(self._sections):
            raise MalformedError("it refers to a section that it lacks")
        return self._file.part(self._sections[index].offset, self._sections[index].size)

    def _unpack(self, region: Region, layout: str, offset: int) -> tuple[int, ...]:
        """W stands for a word of this file's width."""
        return region.unpack(self._order + layout.replace("W", self._word), offset)
