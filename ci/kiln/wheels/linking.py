"""Finds, from the files alone, the libraries of a wheel that the loader will refuse.

A package can help its libraries in ways that no file shows, so each rule leaves such cases out.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from kiln.binaries import contents
from kiln.binaries.library import PYTHON_SYMBOL, Library, Linkage
from kiln.wheels import metadata, pins

# Every symbol of these has a version, so they never supply one that lacks it.
_VERSIONED = re.compile(r"ld-linux.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|gomp)\.so\.[0-9]+")
# Python has loaded these already, so a library works even if it was not linked with them.
_IN_EVERY_PROCESS = re.compile(
    r"_.*|(pthread|sem|shm|clock|timer|XML|omp|GOMP)_.*|dl(open|sym|close|error|addr|info|vsym)"
    r"|(a?(sin|cos|tan)h?|atan2|sincos|exp(2|10|m1)?|log(2|10|1p|b)?|ilogb|pow|sqrt|cbrt|hypot|erfc?"
    r"|[lt]gamma|ceil|floor|trunc|l{0,2}r(ound|int)|nearbyint|f(abs|mod|max|min|dim|ma)|rem(ainder|quo)"
    r"|next(after|toward)|ldexp|frexp|modf|scalbl?n|copysign|nan|[jy][01n])[fl]?"
    r"|c(abs|arg|exp|log|pow|sqrt|a?(sin|cos|tan)h?)[fl]?|fe[a-z]+(except|round|env)"
    r"|(de|in)flate\w*|crc32|adler32|(un)?compress\w*|gz[a-z]+"
)
_STANDARD_CPP = re.compile(r"_Z(T[A-Z]|GV)?Z?N?[VKRO]*(S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z[nd]")
_NAMESPACE = re.compile(r"_Z(?:T[VIS])?N[VKRO]*([0-9]{1,3})")
_BUILD_FOLDERS = ("/build/", "/in/", "/tmp/")


@dataclass(frozen=True)
class Problem:
    path: str
    cause: str
    # The library that is not found, if that is the cause.
    missing: str = ""
    # Otherwise it depends on the system, or on a wheel that is not at hand.
    is_certain: bool = True

    def __str__(self) -> str:
        return f"{self.path} {'cannot' if self.is_certain else 'may not'} load: {self.cause}"


def problems(
    wheel: Path, libraries: Sequence[Library], others: Mapping[Path, Sequence[Library]]
) -> list[Problem]:
    """`libraries` come with their linkage. `others` are the wheels that are installed with it."""
    linker = _Linker(wheel, [each for each in libraries if each.linkage], others)
    return [problem for each in linker.own for problem in linker.problems(each)]


def required_by(wheel: Path) -> set[str]:
    """The names of the packages that it needs without any extra."""
    listed = filter(None, map(pins.parse, metadata.read(wheel).requires))
    return {canonicalize_name(each.name) for each in listed if "extra" not in str(each.marker)}


def _linkage(library: Library) -> Linkage:
    assert library.linkage
    return library.linkage


def _installed(path: str) -> str:
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", path)


def _namespace(symbol: str) -> str | None:
    """The start of every mangled name in the C++ symbol's outermost namespace."""
    found = _NAMESPACE.match(symbol)
    return found and f"_ZN{symbol[found.start(1) : found.end() + int(found[1])]}"


class _Linker:
    def __init__(
        self, wheel: Path, own: list[Library], others: Mapping[Path, Sequence[Library]]
    ) -> None:
        self.own, self._wheel, self._others = own, wheel, others
        self._paths = {_installed(each.path) for each in own}
        self._named = {name: each for each in own for name in each.names}
        self._elsewhere = {
            name: (path, each.path)
            for path, held in others.items()
            for each in held
            for name in each.names
        }
        self._read: dict[str, Library] = {}
        self._namespaces: dict[str, set[str | None]] = {}

    def problems(self, library: Library) -> Iterator[Problem]:
        if _linkage(library).is_program:
            return
        for name in library.needed:
            if "/" in name and (name.startswith(_BUILD_FOLDERS) or name[0] not in "/$"):
                yield Problem(library.path, f"it needs {name}, a path of the build", name)
            elif cause := self._out_of_reach(library, name):
                yield Problem(library.path, cause, name)
        yield from self._undefined(library)
        if _linkage(library).has_executable_stack:
            cause = "it asks for an executable stack, which glibc 2.41 and later refuse"
            yield Problem(library.path, cause, is_certain=False)

    def _reaches(self, library: Library, name: str) -> bool:
        origin = posixpath.dirname(_installed(library.path)) or "."
        for folder in _linkage(library).search_path:
            folder = folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)
            if posixpath.normpath(f"{folder}/{name}") in self._paths:
                return True
        return False

    def _out_of_reach(self, library: Library, name: str) -> str | None:
        """A sibling is found if any library finds it first, or if Python imports or loads it."""
        sibling = self._named.get(name)
        if sibling is None or name in self._elsewhere or _VERSIONED.fullmatch(name):
            return None
        # A release job copied it in under another name, and this library takes the original.
        if re.search(r"[.-][0-9a-f]{8}\.so", sibling.path) and not sibling.path.endswith(name):
            return None
        if any(self._reaches(each, name) for each in self.own):
            return None
        if f"PyInit_{name.partition('.')[0]}" in _linkage(sibling).defined:
            return None
        stem = re.escape(name.partition(".so")[0].removeprefix("lib"))
        if re.search(rf"lib{stem}\b|[\"']{stem}[\"'.]|\.so[\w.]*\*|\*[\w.]*\.so", self._loaders):
            return None
        if not any(path.rpartition("/")[2] == name for path in self._paths):
            return f"it needs {name}, but the wheel has that only as {sibling.path}"
        search = ":".join(_linkage(library).search_path)
        leads = f"its RUNPATH is {search}" if search else "it has no RUNPATH"
        return f"it needs {name}, which is {sibling.path}, but {leads}"

    @cached_property
    def _loaders(self) -> str:
        """The text of the wheel's modules that load a library themselves."""
        with contents.open_wheel(self._wheel) as archive:
            texts = (archive.read(name) for name in archive.namelist() if name.endswith(".py"))
            loading = re.compile(rb"CDLL|[Ll]oad_?[Ll]ibrary|dlopen|LD_LIBRARY_PATH")
            return b"\n".join(filter(loading.search, texts)).decode(errors="replace")

    def _undefined(self, library: Library) -> Iterator[Problem]:
        linkage = _linkage(library)
        wanted = [
            name
            for name in linkage.undefined
            if not (PYTHON_SYMBOL.match(name) or _STANDARD_CPP.match(name))
            and (
                name.startswith("_Z")
                or (linkage.has_start_files and not _IN_EVERY_PROCESS.fullmatch(name))
            )
            and not any(name in _linkage(each).defined for each in self.own)
        ]
        if not wanted:
            return
        loaded, is_whole = self._loaded_with(library)
        wanted = [n for n in wanted if not any(n in _linkage(each).defined for each in loaded)]
        # A library that is not at hand does not add to the namespace of one that is.
        owned = {namespace for each in loaded for namespace in self._namespaces_of(each)} - {None}
        if certain := [name for name in wanted if _namespace(name) in owned]:
            yield Problem(library.path, _undefined_symbols(certain))
        elif wanted and is_whole:
            at_hand = {metadata.read(each).name for each in self._others}
            is_certain = required_by(self._wheel) <= at_hand
            yield Problem(library.path, _undefined_symbols(wanted), is_certain=is_certain)

    def _namespaces_of(self, library: Library) -> set[str | None]:
        """Only another wheel's count, since a sibling may hold just inline copies."""
        if library.path not in self._namespaces:
            defined = _linkage(library).defined if library.path in self._read else ()
            self._namespaces[library.path] = set(map(_namespace, defined))
        return self._namespaces[library.path]

    def _loaded_with(self, library: Library) -> tuple[list[Library], bool]:
        """All that it needs, directly or not, and whether every one of those is known."""
        found, pending, is_whole = dict[str, Library](), list(library.needed), True
        while pending:
            if (name := pending.pop()) in found or _VERSIONED.fullmatch(name):
                continue
            if each := self._named.get(name) or self._from_elsewhere(name):
                found[name] = each
                pending += each.needed
            else:
                is_whole = False
        return list(found.values()), is_whole

    def _from_elsewhere(self, name: str) -> Library | None:
        if name not in self._elsewhere:
            return None
        wheel, path = self._elsewhere[name]
        if path not in self._read:
            (self._read[path],) = contents.of_wheel(wheel, [path], gpu=False, linkage=True)
        return self._read[path]


def _undefined_symbols(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"undefined symbol {min(names)}{more}"
