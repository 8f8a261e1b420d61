"""A reader for the parts of an ELF file that kiln needs. Unlike pyelftools, it bounds counts."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

_CHUNK = 1 << 20
_LONGEST_NAME = 4096


MAGIC = b"\x7fELF"
CUDA, AMDGPU = "cuda", "amdgpu"
_CPUS = {3: "i686", 21: "ppc64le", 22: "s390x", 40: "armv7l", 62: "x86_64", 183: "aarch64"}
_MACHINES = _CPUS | {190: CUDA, 224: AMDGPU}

_PROGRAM_BITS, _DYNAMIC, _NO_BITS, _DYNSYM, _INIT_ARRAY = 1, 6, 8, 11, 14
_VERDEF, _VERNEED, _VERSYM = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_INTERPRETER, _STACK, _GLOBAL = 3, 0x6474E551, 1
_LARGEST_TABLE, _LONGEST_SYMBOL = 256 << 20, 1 << 16
_MOST_SECTIONS, _MOST_SYMBOLS, _MOST_NAMES = 200_000, 10_000_000, 1024

# The start of a function that sets the floating-point mode and returns, without a jump or a call.
_SETS_FLOAT_MODE = {
    "x86_64": re.compile(
        # stmxcsr and ldmxcsr, or fnstcw and fldcw, each on the stack. Then ret.
        rb"[^\xc3\xe8\xe9\xeb]{0,24}"
        rb"(?:(?:\x0f|\xc5\xf8)\xae[\x5c\x5d][^\xc3\xe8]{3,96}\xae[\x54\x55]"
        rb"|\xd9[\x7c\x7d][^\xc3\xe8]{3,48}\xd9[\x6c\x6d]).{1,10}\xc3",
        re.DOTALL,
    ),
    # msr fpcr, after instructions of which none is b, bl or ret.
    "aarch64": re.compile(rb"(?:...[^\x14-\x17\x94-\x97\xd6]){0,16}.\x44\x1b\xd5", re.DOTALL),
}


class MalformedError(Exception):
    """A file is damaged. The message completes the sentence "FILE cannot be read: "."""


@dataclass(frozen=True)
class Region:
    """A byte range of an open file. A read outside the range raises MalformedError."""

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
        """Read `size` bytes, or fewer at the end of the range."""
        return self.read(offset, min(size, self.size - offset))

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def text(self, offset: int) -> str:
        """The C string at `offset`, in a form that is safe to print."""
        content = self.peek(offset, _LONGEST_NAME).partition(b"\0")[0]
        return printable(content.decode(errors="replace"))

    def find(self, text: bytes) -> int | None:
        """The offset at which these bytes first occur."""
        for offset in range(0, self.size, _CHUNK):
            if (found := self.peek(offset, _CHUNK + len(text)).find(text)) >= 0:
                return offset + found
        return None

    def after_padding(self, offset: int) -> int:
        """The offset of the next byte that is not zero, or else the end of the range."""
        step = 64
        while offset < self.size:
            chunk = self.peek(offset, step)
            if chunk.count(0) < len(chunk):
                return offset + len(chunk) - len(chunk.lstrip(b"\0"))
            offset, step = offset + len(chunk), min(step * 16, _CHUNK)
        return self.size


class Symbol(NamedTuple):
    name: str
    is_defined: bool
    is_weak: bool
    has_version: bool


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
            layout = f"II{4 * bits}xWWWII"
            return _Section(*self._unpack(file, layout, table + index * stride))

        # A count or index that overflows the ELF header is kept in section 0.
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
        """The sections that have content in the file, by name."""
        return {
            self._content(self._names).text(section.name): self._content(index)
            for index, section in enumerate(self._sections)
            if index and section.kind != _NO_BITS
        }

    def soname(self) -> str | None:
        return next(self._dynamic(_SONAME), None)

    def needed(self) -> list[str]:
        return list(self._dynamic(_NEEDED))

    def search_path(self) -> list[str]:
        """The folders of the RUNPATH. The loader uses the RPATH only if there is no RUNPATH."""
        paths = list(self._dynamic(_RUNPATH)) or list(self._dynamic(_RPATH))
        return [folder for path in paths for folder in path.split(":") if folder]

    def passes_search_path_on(self) -> bool:
        """Whether its search path also serves its dependencies: an RPATH does, a RUNPATH not."""
        return not any(self._dynamic(_RUNPATH))

    def is_program(self) -> bool:
        return self._unpack(self._file, "H", 16)[0] == 2 or _INTERPRETER in self._segments()

    def has_executable_stack(self) -> bool:
        return bool(self._segments().get(_STACK, 0) & 1)

    def changes_float_mode(self) -> bool:
        """Whether a constructor sets the process's floating-point mode, as -ffast-math adds one."""
        if not (pattern := _SETS_FLOAT_MODE.get(self.machine)) or self._word != "Q":
            return False
        code = [each for each in self._sections if each.kind == _PROGRAM_BITS and each.address]
        for address in self._constructors():
            for each in code[:_MOST_NAMES]:
                if 0 <= (start := address - each.address) < each.size:
                    if pattern.match(self._file.part(each.offset, each.size).peek(start, 160)):
                        return True
                    break
        return False

    def _constructors(self) -> Iterator[int]:
        """The addresses in .init_array. Some linkers leave those to a relocation's addend."""
        array = next((each for each in self._sections if each.kind == _INIT_ARRAY), None)
        if array is None:
            return
        size = at_most(array.size // 8, _MOST_SECTIONS, "constructors") * 8
        stated = struct.unpack(f"{self._order}{size // 8}Q", self._file.read(array.offset, size))
        yield from filter(None, stated)
        if not all(stated) and (table := self.section(".rela.dyn")):
            count = at_most(table.size // 24, _MOST_SYMBOLS, "relocations")
            rows = struct.iter_unpack(f"{self._order}Q8xQ", table.read(0, count * 24))
            found = (addend for at, addend in rows if 0 <= at - array.address < size)
            yield from islice(found, len(stated))

    def _segments(self) -> dict[int, int]:
        """The flags of each kind of segment."""
        is_wide = self._word == "Q"
        table, stride, count = self._unpack(self._file, "32xW14xHH" if is_wide else "28xW10xHH", 0)
        layout = "II" if is_wide else "I20xI"
        rows = (self._unpack(self._file, layout, table + index * stride) for index in range(count))
        return {row[0]: row[1] for row in rows}

    def symbols(self) -> Iterator[Symbol]:
        """The global and weak dynamic symbols, which are all that the loader sees."""
        if not (found := self._find(_DYNSYM)):
            return
        table, names, _ = found
        layout = struct.Struct(self._order + ("IBxH16x" if self._word == "Q" else "I8xBxH"))
        count = at_most(table.size // layout.size, _MOST_SYMBOLS, "symbols")
        text = names.read(0, at_most(names.size, _LARGEST_TABLE, "bytes of names"))
        marks = self._find(_VERSYM)
        versions = marks[0].peek(0, 2 * count) if marks else b""
        unversioned = (b"", b"\0\0", struct.pack(f"{self._order}H", 1))
        rows = layout.iter_unpack(table.read(0, count * layout.size))
        budget = 4 * _LARGEST_TABLE
        for index, (start, info, section) in enumerate(rows):
            end = text.find(b"\0", start, start + _LONGEST_SYMBOL)
            if (budget := budget - (end - start if end >= 0 else _LONGEST_SYMBOL)) < 0:
                raise MalformedError("the names of its symbols overlap")
            if info >> 4 and end > start:
                has_version = versions[2 * index : 2 * index + 2] not in unversioned
                name = printable(text[start:end].decode(errors="replace"))
                yield Symbol(name, section != 0, info >> 4 != _GLOBAL, has_version)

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
        """The offset and fields of each record of a list linked by the records' last field."""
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
        """Unpack in this file's byte order. In `layout`, W is a word of this file's width."""
        return region.unpack(self._order + layout.replace("W", self._word), offset)


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]


def at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise MalformedError(f"it claims more than {limit:,} {what}")
    return count


def cpu_of(header: bytes) -> str | None:
    """The CPU that a program or shared library is for, from its first 20 bytes."""
    if len(header) < 20 or not header.startswith(MAGIC):
        return None
    kind, machine = struct.unpack_from(">HH" if header[5] == 2 else "<HH", header, 16)
    return _CPUS.get(machine) if kind in (2, 3) else None


class _Section(NamedTuple):
    name: int
    kind: int
    address: int
    offset: int
    size: int
    link: int
    info: int
