"""The facts about libraries, programs and loose GPU code, read from a wheel, tar or folder."""

import os
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from kiln.binaries import elf
from kiln.binaries.archs import best_for, gpu_of, is_amd, lacking
from kiln.binaries.elf import MalformedError, Region, at_most, printable
from kiln.binaries.gpu_code import (
    AMD_SECTION,
    COMPRESSED_BUNDLE,
    FATBIN_MAGIC,
    NVIDIA_SECTION,
    PLAIN_BUNDLE,
    bundles,
    code_object_target,
    cubin_target,
    fat_binaries,
    ptx_target,
)
from kiln.errors import InputError

# The number of bytes that `may_be_binary` needs.
_START = len(PLAIN_BUNDLE)
FAMILIES = ("GLIBC", "GLIBCXX", "CXXABI")
PYTHON_SYMBOL = re.compile(r"_?Py[A-Z_]")
# $KILN_OUT, which a build may take for its install prefix.
_OUTPUT_FOLDER = b"/build/out"


# Real libraries shrink to a thirtieth at best. Deflate itself can reach a thousandth.
_HIGHEST_RATIO, _HARMLESS_SIZE = 200, 128 * 1024 * 1024
_MOST_FILES = 500_000
# Each thread unpacks one library into a temporary file, so the threads are limited.
_MOST_UNPACKED, _WORTH_A_THREAD = 4, 1 << 20


@dataclass(frozen=True)
class Code:
    """The number of code objects for one GPU target, and their uncompressed size."""

    count: int
    size: int


@dataclass(frozen=True)
class Linkage:
    """A library's search path and symbols. It is large, so it is read on request, never stored."""

    search_path: list[str]
    passes_search_path_on: bool
    defined: frozenset[str]
    # The defined symbols that other libraries may define too, such as inline functions.
    weak: frozenset[str]
    # The undefined symbols that must be found, and have no version that names their library.
    undefined: list[str]
    is_program: bool
    has_executable_stack: bool
    # Whether a compiler linked it, which adds the C library and so gives its symbols versions.
    has_start_files: bool
    # The first string constant that is a path in the build's output folder.
    output_path: str | None


@dataclass(frozen=True)
class Library:
    """A shared library, a program or a loose GPU code object."""

    path: str
    size: int
    # The CPU that it is for. A loose code object has none.
    machine: str | None = None
    soname: str | None = None
    needed: list[str] = field(default_factory=list)
    # Library -> a symbol version that is needed of it -> one symbol that has it.
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    gpu_code: dict[str, Code] = field(default_factory=dict)
    # The symbols that it needs from the Python interpreter.
    python_symbols: list[str] = field(default_factory=list)
    # Whether loading it sets the floating-point mode of the whole process.
    changes_float_mode: bool = False
    linkage: Linkage | None = field(default=None, compare=False, repr=False)

    def document(self) -> dict[str, object]:
        fields = asdict(replace(self, linkage=None))
        return {k: v for k, v in fields.items() if k != "linkage" and v is not False}

    @property
    def names(self) -> set[str]:
        """The names that another library may need it by: its file name and its soname."""
        return {self.path.rpartition("/")[2], *filter(None, [self.soname])}

    @property
    def abi(self) -> dict[str, str]:
        return newest(chain(*self.versions.values()))


class UnreadableError(InputError):
    def __init__(self, name: str, problem: object) -> None:
        super().__init__(
            f"{printable(name)} cannot be read: {printable(str(problem))}",
            "Download or build it again.",
        )


def newest(versions: Iterable[str]) -> dict[str, str]:
    """The newest of these symbol versions in each family, as in {"GLIBC": "2.34"}."""
    found = sorted(filter(None, map(numbered, versions)))
    latest = {family: ".".join(map(str, number)) for family, number in found}
    return {family: latest[family] for family in FAMILIES if family in latest}


def numbered(version: str) -> tuple[str, tuple[int, ...]] | None:
    found = re.fullmatch(r"([A-Z]+)_([0-9]{1,9}(?:\.[0-9]{1,9})*)", version)
    return (found[1], tuple(map(int, found[2].split(".")))) if found else None


def read(path: str, file: Region, *, gpu: bool = True, linkage: bool = False) -> Library | None:
    """The facts about a file, or None if it is no binary. Without `gpu`, GPU code is skipped."""
    start = file.peek(0, _START)
    if not may_be_binary(path, start):
        return None
    header = elf.Elf(file) if start.startswith(elf.MAGIC) else None
    code = _tally(_pieces(file, header)) if gpu else {}
    if header and header.is_loadable:
        soname, needed, versions = header.soname(), header.needed(), header.versions_needed()
        # A large library defines very many symbols, and only `Linkage` needs those.
        symbols = [each for each in header.symbols() if linkage or not each.is_defined]
        undefined = [each for each in symbols if not (each.is_defined or each.is_weak)]
        python = sorted(each.name for each in undefined if PYTHON_SYMBOL.match(each.name))
        found = Library(path, file.size, header.machine, soname, needed, versions, code, python)
        if header.changes_float_mode() and not header.is_program():
            found = replace(found, changes_float_mode=True)
        return replace(found, linkage=_linkage(header, symbols, undefined)) if linkage else found
    return Library(path, file.size, gpu_code=code) if code else None


def in_order(targets: Iterable[str]) -> list[str]:
    """Machine code before PTX, and older GPUs first."""

    def rank(target: str) -> tuple[bool, int, str]:
        name = target.partition(":")[0]
        return name.startswith("compute"), len(name.rstrip("af") if "_" in name else name), target

    return sorted(targets, key=rank)


@contextmanager
def open_wheel(path: Path) -> Iterator[ZipFile]:
    """Open a zip file that may be damaged, or made to fill the disk."""
    try:
        with ZipFile(path) as archive:
            _refuse_bomb(archive.infolist(), path.stat().st_size)
            yield archive
    except (BadZipFile, MalformedError, zlib.error, NotImplementedError, UnicodeError) as error:
        raise UnreadableError(path.name, error) from None
    except EOFError:
        raise UnreadableError(path.name, "it is cut short") from None


def of_wheel(
    path: Path, only: Collection[str] | None = None, *, gpu: bool = True, linkage: bool = False
) -> list[Library]:
    def read(member: ZipInfo) -> Library | None:
        with archive.open(member) as stream:
            return _of_member(member.filename, stream, gpu=gpu, linkage=linkage)

    with open_wheel(path) as archive:
        members = [m for m in archive.infolist() if only is None or m.filename in only]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_UNPACKED))
        try:
            large = {m: pool.submit(read, m) for m in members if m.file_size > _WORTH_A_THREAD}
            found = [large[m].result() if m in large else read(m) for m in members]
        finally:
            pool.shutdown(cancel_futures=True)
    return [each for each in found if each]


def of_tar(path: Path) -> list[Library]:
    with tarfile.open(path) as archive:
        streams = ((f"/{m.name}", archive.extractfile(m)) for m in archive if m.isfile())
        found = [_of_member(n, stream, gpu=True, linkage=True) for n, stream in streams if stream]
    return [each for each in found if each]


def of_folder(folder: Path) -> list[Library]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [each for path in files if (each := _of_file(str(path.relative_to(folder)), path))]


def of_path(path: Path, *, linkage: bool = False) -> list[Library]:
    if path.is_dir():
        return of_folder(path)
    if not path.is_file():
        raise InputError(f"there is no file {path}", "Name a wheel, a library or a folder.")
    with path.open("rb") as stream:
        if stream.read(2) == b"PK" or path.suffix == ".whl":
            return of_wheel(path, linkage=linkage)
    if found := _of_file(path.name, path):
        return [found]
    raise InputError(
        f"{path} is not a wheel, a shared library or GPU code", "Name one of those, or a folder."
    )


def may_be_binary(path: str, start: bytes) -> bool:
    """Whether a file that starts with these bytes needs reading as a library."""
    # A text file could start with the same four letters, so the version's high byte is checked.
    compressed = start.startswith(COMPRESSED_BUNDLE) and start[5:6] == b"\0"
    return (
        compressed
        or start.startswith((elf.MAGIC, FATBIN_MAGIC, PLAIN_BUNDLE))
        or path.endswith(".ptx")
    )


def _linkage(header: elf.Elf, symbols: list[elf.Symbol], undefined: list[elf.Symbol]) -> Linkage:
    return Linkage(
        search_path=header.search_path(),
        passes_search_path_on=header.passes_search_path_on(),
        defined=frozenset(each.name for each in symbols if each.is_defined),
        weak=frozenset(each.name for each in symbols if each.is_defined and each.is_weak),
        undefined=[each.name for each in undefined if not each.has_version],
        is_program=header.is_program(),
        has_executable_stack=header.has_executable_stack(),
        has_start_files=any(each.name == "__gmon_start__" for each in symbols),
        output_path=_output_path(header.section(".rodata")),
    )


def _output_path(constants: Region | None) -> str | None:
    for end in (b"\0", b"/"):
        if constants and (at := constants.find(_OUTPUT_FOLDER + end)) is not None:
            # In /src/build/out, the folder is another one.
            before = constants.peek(at - 1, 1) if at else b""
            if not before.isalpha():
                return constants.text(at)
    return None


def _pieces(file: Region, header: elf.Elf | None) -> Iterator[tuple[str, int]]:
    if header is None:
        start = file.peek(0, _START)
        if start.startswith(FATBIN_MAGIC):
            yield from fat_binaries(file)
        elif start.startswith((PLAIN_BUNDLE, COMPRESSED_BUNDLE)):
            yield from bundles(file)
        elif target := ptx_target(file):
            yield target, file.size
    elif header.machine == elf.CUDA:
        yield cubin_target(header), file.size
    elif header.machine == elf.AMDGPU:
        yield code_object_target(header), file.size
    else:
        if section := header.section(NVIDIA_SECTION):
            yield from fat_binaries(section)
        if section := header.section(AMD_SECTION):
            yield from bundles(section)


def _tally(pieces: Iterable[tuple[str, int]]) -> dict[str, Code]:
    code: dict[str, Code] = {}
    for target, size in pieces:
        before = code.get(target, Code(0, 0))
        code[target] = Code(before.count + 1, before.size + size)
    return {target: code[target] for target in in_order(code)}


def _of_member(name: str, stream: IO[bytes], *, gpu: bool, linkage: bool = False) -> Library | None:
    start = stream.read(_START)
    if not may_be_binary(name, start):
        return None
    # An ELF file's table of contents is at its end, and a zip's member has no seek.
    with tempfile.TemporaryFile() as copy:
        copy.write(start)
        shutil.copyfileobj(stream, copy, 1 << 20)
        return _of_stream(name, copy, gpu=gpu, linkage=linkage)


def _of_file(name: str, path: Path) -> Library | None:
    with path.open("rb") as stream:
        return _of_stream(name, stream, gpu=True)


def _of_stream(name: str, stream: IO[bytes], *, gpu: bool, linkage: bool = False) -> Library | None:
    stream.flush()
    try:
        file = Region(stream.fileno(), 0, stream.seek(0, 2))
        return read(printable(name), file, gpu=gpu, linkage=linkage)
    except MalformedError as error:
        raise UnreadableError(name, error) from None


def _refuse_bomb(members: list[ZipInfo], size: int) -> None:
    at_most(len(members), _MOST_FILES, "files")
    for member in members:
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & 1:
            raise MalformedError(f"{member.filename} is encrypted, or not packed with deflate")
        if not 0 <= member.header_offset < size:
            raise MalformedError(f"{member.filename} lies outside it")
    if sum(member.compress_size for member in members) > size:
        raise MalformedError("its files overlap, or it is cut short")
    dense = [m for m in members if m.file_size > _HIGHEST_RATIO * m.compress_size]
    if (total := sum(member.file_size for member in dense)) > _HARMLESS_SIZE:
        raise MalformedError(f"it looks like a zip bomb: {size:,} bytes unpack to {total:,}")


@dataclass(frozen=True)
class Unit:
    """A library with GPU code, or all loose code objects together, as a program picks one."""

    name: str
    paths: list[str]
    targets: list[str]
    is_loose: bool = False


def gpu_gaps(
    libraries: Sequence[Library],
    asked: Sequence[str],
    excused: Mapping[str, Collection[str]],
    *,
    exact: bool = True,
) -> Iterator[str]:
    """A sentence for each library that lacks an arch of `asked`.

    `excused` maps a path pattern to the archs that its libraries may lack. Without `exact`, any
    code that the GPU would load counts.
    """

    def is_excused(path: str, arch: str) -> bool:
        spellings = {"*", arch, arch.removesuffix("+PTX")}
        return any(fnmatchcase(path, p) and spellings & {*archs} for p, archs in excused.items())

    # Loose code for the other vendor is never picked, so it is only data.
    vendors = set(map(is_amd, asked))
    relevant = [e for e in libraries if e.machine or vendors & {*map(is_amd, e.gpu_code)}]
    for unit in _units(relevant):
        due = [arch for arch in asked if not all(is_excused(path, arch) for path in unit.paths)]
        if not exact:
            due = [a for a in due if not best_for(gpu_of(a), unit.targets)]
        # A cubin does not record that it is for a family.
        held = [*unit.targets, *(f"{target}f" for target in unit.targets if unit.is_loose)]
        if missing := lacking(due, held):
            yield f"{unit.name} lacks {' '.join(missing)}: it holds {' '.join(unit.targets)}"


def gpu_code_loaded_on(gpu: str, libraries: Sequence[Library]) -> dict[str, str | None]:
    """For each library with code for this GPU's vendor, the code that the GPU would load."""
    return {
        unit.name: best_for(gpu, unit.targets)
        for unit in _units(libraries)
        if is_amd(gpu) in map(is_amd, unit.targets)
    }


def gpu_code_by_library(libraries: Sequence[Library]) -> dict[str, dict[str, int]]:
    """`counts` for each library. A package's loose code objects count as one, as names vary."""
    groups: dict[str, list[Library]] = {}
    for each in (each for each in libraries if each.gpu_code):
        name = each.path if each.machine else f"{each.path.lstrip('/').partition('/')[0]}/*"
        groups.setdefault(name, []).append(each)
    return {name: gpu_code_counts(group) for name, group in groups.items()}


def gpu_code_counts(libraries: Sequence[Library]) -> dict[str, int]:
    """The number of code objects for each target."""
    held = in_order({target for each in libraries for target in each.gpu_code})
    return {t: sum(e.gpu_code[t].count for e in libraries if t in e.gpu_code) for t in held}


def _units(libraries: Sequence[Library]) -> Iterator[Unit]:
    for each in libraries:
        if each.machine and each.gpu_code:
            yield Unit(each.path, [each.path], list(each.gpu_code))
    if loose := [each for each in libraries if not each.machine]:
        more = f" and {len(loose) - 1} more code objects" if len(loose) > 1 else ""
        held = in_order({target for each in loose for target in each.gpu_code})
        yield Unit(loose[0].path + more, [each.path for each in loose], held, is_loose=True)
