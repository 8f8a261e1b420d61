"""What one library, program or loose code object holds and needs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain

from kiln.binaries import amd, elf, nvidia
from kiln.binaries.region import Region

# How many bytes `may_be_binary` needs.
START = len(amd.PLAIN)
FAMILIES = ("GLIBC", "GLIBCXX", "CXXABI")
PYTHON_SYMBOL = re.compile(r"_?Py[A-Z_]")


@dataclass(frozen=True)
class Code:
    count: int
    size: int


@dataclass(frozen=True)
class Linkage:
    """What the loader goes by. It is large, so it is read on request and never stored."""

    search_path: list[str]
    passes_search_path_on: bool
    defined: frozenset[str]
    # The defined symbols that other libraries may define too, such as inline functions.
    weak: frozenset[str]
    # Those that must be found, and that name no library by a version.
    undefined: list[str]
    is_program: bool
    has_executable_stack: bool
    # Whether a compiler linked it, which adds the C library and so gives its symbols versions.
    has_start_files: bool


@dataclass(frozen=True)
class Library:
    path: str
    size: int
    # The CPU that it is for. A loose code object has none.
    machine: str | None = None
    soname: str | None = None
    needed: list[str] = field(default_factory=list)
    # Library -> a symbol version that is needed of it -> one symbol that has it.
    versions: dict[str, dict[str, str]] = field(default_factory=dict)
    gpu_code: dict[str, Code] = field(default_factory=dict)
    # What it needs of the interpreter.
    python_symbols: list[str] = field(default_factory=list)
    linkage: Linkage | None = field(default=None, compare=False, repr=False)

    def document(self) -> dict[str, object]:
        return {k: v for k, v in asdict(replace(self, linkage=None)).items() if k != "linkage"}

    @property
    def names(self) -> set[str]:
        """What another library may know it by."""
        return {self.path.rpartition("/")[2], *filter(None, [self.soname])}

    @property
    def abi(self) -> dict[str, str]:
        return newest(chain(*self.versions.values()))


def newest(versions: Iterable[str]) -> dict[str, str]:
    """The newest of these symbol versions in each family, as in {"GLIBC": "2.34"}."""
    found = sorted(filter(None, map(numbered, versions)))
    latest = {family: ".".join(map(str, number)) for family, number in found}
    return {family: latest[family] for family in FAMILIES if family in latest}


def numbered(version: str) -> tuple[str, tuple[int, ...]] | None:
    found = re.fullmatch(r"([A-Z]+)_([0-9]{1,9}(?:\.[0-9]{1,9})*)", version)
    return (found[1], tuple(map(int, found[2].split(".")))) if found else None


def may_be_binary(path: str, start: bytes) -> bool:
    # A version follows the four letters, with which a text could start too.
    compressed = start.startswith(amd.COMPRESSED) and start[5:6] == b"\0"
    return (
        compressed
        or start.startswith((elf.MAGIC, nvidia.MAGIC, amd.PLAIN))
        or path.endswith(".ptx")
    )


def read(path: str, file: Region, *, gpu: bool = True, linkage: bool = False) -> Library | None:
    """Without `gpu`, only what the CPU's side needs is read."""
    start = file.peek(0, START)
    if not may_be_binary(path, start):
        return None
    header = elf.Elf(file) if start.startswith(elf.MAGIC) else None
    code = _tally(_pieces(file, header)) if gpu else {}
    if header and header.is_loadable:
        soname, needed, versions = header.soname(), header.needed(), header.versions_needed()
        # A large library defines very many, and only its linkage needs those.
        symbols = [each for each in header.symbols() if linkage or not each.is_defined]
        undefined = [each for each in symbols if not (each.is_defined or each.is_weak)]
        python = sorted(each.name for each in undefined if PYTHON_SYMBOL.match(each.name))
        found = Library(path, file.size, header.machine, soname, needed, versions, code, python)
        return replace(found, linkage=_linkage(header, symbols, undefined)) if linkage else found
    return Library(path, file.size, gpu_code=code) if code else None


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
    )


def _pieces(file: Region, header: elf.Elf | None) -> Iterator[tuple[str, int]]:
    if header is None:
        start = file.peek(0, START)
        if start.startswith(nvidia.MAGIC):
            yield from nvidia.fat_binaries(file)
        elif start.startswith((amd.PLAIN, amd.COMPRESSED)):
            yield from amd.bundles(file)
        elif target := nvidia.ptx_target(file):
            yield target, file.size
    elif header.machine == elf.CUDA:
        yield nvidia.cubin_target(header), file.size
    elif header.machine == elf.AMDGPU:
        yield amd.code_object_target(header), file.size
    else:
        if section := header.section(nvidia.SECTION):
            yield from nvidia.fat_binaries(section)
        if section := header.section(amd.SECTION):
            yield from amd.bundles(section)


def in_order(targets: Iterable[str]) -> list[str]:
    """Machine code before PTX, and older GPUs first."""

    def rank(target: str) -> tuple[bool, int, str]:
        name = target.partition(":")[0]
        return name.startswith("compute"), len(name.rstrip("af") if "_" in name else name), target

    return sorted(targets, key=rank)


def _tally(pieces: Iterable[tuple[str, int]]) -> dict[str, Code]:
    code: dict[str, Code] = {}
    for target, size in pieces:
        before = code.get(target, Code(0, 0))
        code[target] = Code(before.count + 1, before.size + size)
    return {target: code[target] for target in in_order(code)}
