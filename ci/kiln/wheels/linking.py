"""A static model of the dynamic loader, which finds the libraries of a wheel that cannot load.

A package's Python can load libraries in ways that no ELF file shows. Each rule leaves those out.
"""

import ast
import posixpath
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain
from pathlib import Path

from packaging.utils import canonicalize_name

from kiln.binaries.library import PYTHON_SYMBOL, Library, Linkage, of_wheel, open_wheel
from kiln.wheels import metadata, pins

# These system libraries version every symbol, so they never supply an unversioned one.
_VERSIONED = re.compile(r"ld-linux.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|gomp)\.so\.[0-9]+")
# The GPUs' runtimes have a C interface. They and their own needs define only _OF_GPU_RUNTIME.
_GPU_RUNTIME = re.compile(r"lib(amdhip64|hiprtc|hsa-runtime64|cuda|cudart|nvrtc)\.so[.0-9]*")
_OF_GPU_RUNTIME = re.compile(r"(_Z[0-9]+)?(amd|cu|drm|elf|gelf|hip|hsa|numa|nv|roc)")
_BRINGS_CPP_RUNTIME = re.compile(r"lib(stdc\+\+|c\+\+|amdhip64|hiprtc|hsa-runtime64)\.so[.0-9]*")
# Common libraries that are written in C, and so never bring the C++ runtime with them.
_PLAIN_C = re.compile(
    r"lib(python3[.0-9t]*|z|bz2|lzma|zstd|lz4|ssl|crypto|crypt|ffi|expat|sqlite3|uuid|resolv|nsl|anl"
    r"|mvec|atomic|quadmath|gfortran|omp|openblas|blas|lapack|numa|elf|drm|ibverbs|rdmacm|uring|aio"
    r"|jpeg|png16|webp|X11|Xext|Xrender|ICE|SM|glib-2\.0|gobject-2\.0|gthread-2\.0|nvidia-ml)"
    r"\.so[.0-9]*"
)
# Python has loaded these symbols already, so a library works even if it was not linked with them.
_IN_EVERY_PROCESS = re.compile(
    r"_.*|(pthread|sem|shm|clock|timer|XML|omp|GOMP)_.*|dl(open|sym|close|error|addr|info|vsym)"
    r"|(a?(sin|cos|tan)h?|atan2|sincos|exp(2|10|m1)?|log(2|10|1p|b)?|ilogb|pow|sqrt|cbrt|hypot|erfc?"
    r"|[lt]gamma|ceil|floor|trunc|l{0,2}r(ound|int)|nearbyint|f(abs|mod|max|min|dim|ma)|rem(ainder|quo)"
    r"|next(after|toward)|ldexp|frexp|modf|scalbl?n|copysign|nan|[jy][01n])[fl]?"
    r"|c(abs|arg|exp|log|pow|sqrt|a?(sin|cos|tan)h?)[fl]?|fe[a-z]+(except|round|env)"
    r"|(de|in)flate\w*|crc32|adler32|(un)?compress\w*|gz[a-z]+"
)
_STANDARD_CPP = re.compile(r"_Z(T[A-Z]|GV)?Z?N?[VKRO]*(S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z[nd]")
_CPP_RUNTIME = re.compile(
    r"__gxx_personality|__dynamic_cast$|__cxa_(?!atexit|at_quick_exit|finalize|thread_atexit_impl)"
    r"|_ZT[IS](PK?)?(D?[a-z]|DF16_)$"
)
_MANGLED = re.compile(r"_Z(?:T[VIS])?(N[VKRO]*)?(?=[0-9])")
_LENGTH = re.compile(r"[1-9][0-9]{0,3}")
_LOADS_LIBRARIES = re.compile(r"CDLL|[Ll]oad_?[Ll]ibrary|dlopen|LD_LIBRARY_PATH")
_TAKES_ANY_LIBRARY = re.compile(r"""(endswith\(\(?|suffix == )["']\.so["']|["']\.so["'] in """)
# The symbols that each glibc after 2.28 added, as far as Debian's static libraries use them.
_NEWER_GLIBC = {
    "2.29": r"getcpu|posix_spawn_file_actions_addf?chdir_np",
    "2.30": r"getdents64|gettid|tgkill|twalk_r|(pthread_\w+|sem)_clock(wait|(rd|wr)?lock)",
    "2.32": r"__libc_single_threaded|(sig(abbrev|descr)|strerror(desc|name))_np",
    "2.33": r"mallinfo2|[fl]?stat(64)?|fstatat(64)?|mknod(at)?",
    "2.34": r"_Fork|close_range|closefrom|execveat|posix_spawn_file_actions_addclosefrom_np",
    "2.35": r"_dl_find_object|epoll_pwait2|__rseq_(flags|offset|size)",
    "2.36": r"arc4random(_buf|_uniform)?|pidfd_(open|getfd|send_signal)|process_madvise",
    "2.38": r"__isoc23_\w+|(__)?(str|wcs)l(cat|cpy)(_chk)?",
    "2.39": r"pidfd_(getpid|spawnp?)|stdc_\w+_u(c|s|i|ll?)",
    "2.41": r"sched_[gs]etattr",
}
_OF_NEWER_GLIBC = re.compile("|".join(_NEWER_GLIBC.values()))
BUILD_FOLDERS = ("/build/", "/in/", "/tmp/")


@dataclass(frozen=True)
class Problem:
    """A library that does not load, and the cause."""

    path: str
    cause: str
    # The library that is not found, if that is the cause.
    missing: str = ""
    # False if the outcome depends on the system, or on a wheel that is not available.
    is_certain: bool = True

    def __str__(self) -> str:
        return f"{self.path} {'cannot' if self.is_certain else 'may not'} load: {self.cause}"


def problems(
    wheel: Path,
    libraries: Sequence[Library],
    others: Mapping[Path, Sequence[Library]],
    beside: Collection[str] = (),
) -> list[Problem]:
    """The libraries of `wheel` that cannot load.

    `libraries` must have their linkage. `others` are the wheels that are installed with it.
    `beside` names further such projects, to whose libraries it does not link.
    """
    linker = _Linker(wheel, [each for each in libraries if each.linkage], others, beside)
    found = chain(*map(linker.problems, linker.own), linker.problems_on_import())
    return list(dict.fromkeys(found))


def of_built_wheel(wheel: Path, *, gpu: bool = True) -> list[Library]:
    """A built wheel's libraries, with their linkage and with all that they need of glibc.

    Code of a static library may call a function that the toolchain's glibc lacks. The linker then
    records no version for it, though the wheel loads only where glibc has that function.
    """
    found = of_wheel(wheel, gpu=gpu, linkage=True)
    linkages = [each.linkage for each in found if each.linkage]

    def completed(library: Library) -> Library:
        undefined = library.linkage.undefined if library.linkage else []
        newer = [n for n in undefined if _OF_NEWER_GLIBC.fullmatch(n)]
        if not (newer := [n for n in newer if not any(n in e.defined for e in linkages)]):
            return library
        needs = {
            f"GLIBC_{version}": name
            for version, pattern in _NEWER_GLIBC.items()
            for name in newer
            if re.fullmatch(pattern, name)
        }
        versions = library.versions | {"libc.so.6": needs | library.versions.get("libc.so.6", {})}
        linkage = replace(_linkage(library), undefined=[n for n in undefined if n not in newer])
        return replace(library, versions=versions, linkage=linkage)

    return list(map(completed, found))


def required_by(wheel: Path) -> set[str]:
    """The names of the packages that a wheel requires without any extra."""
    listed = filter(None, map(pins.parse, metadata.read(wheel).requires))
    return {canonicalize_name(each.name) for each in listed if "extra" not in str(each.marker)}


def _linkage(library: Library) -> Linkage:
    assert library.linkage
    return library.linkage


def _installed(path: str) -> str:
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", path)


def _location(path: str) -> str:
    """Where a wheel's member lies in a virtual environment, which is what $ORIGIN goes by."""
    if found := re.fullmatch(r"[^/]+\.data/(data|scripts)/(.*)", path):
        return f"/venv/{'bin/' if found[1] == 'scripts' else ''}{found[2]}"
    return f"/venv/lib/python3/site-packages/{_installed(path)}"


def _qualified_name(symbol: str) -> tuple[str, ...]:
    """The parts of a C++ symbol's name. For an instance of a template, the last is "<"."""
    if not (start := _MANGLED.match(symbol)):
        return ()
    parts, at = list[str](), start.end()
    while (start[1] or not parts) and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[0])
        parts.append(symbol[length.end() : at])
    return (*parts, "<") if symbol.startswith("I", at) else tuple(parts)


def _namespace(symbol: str) -> str | None:
    """A C++ symbol's outermost name: a namespace, a class, or else the function's own."""
    return next(iter(_qualified_name(symbol)), None)


def _module_of(library: Library) -> str | None:
    """The name that a library is imported by, if it is an extension module."""
    folder, _, file = _installed(library.path).rpartition("/")
    name = file.partition(".")[0]
    is_module = f"PyInit_{name}" in _linkage(library).defined
    return posixpath.join(folder, name).replace("/", ".") if is_module else None


def _may_load(code: str, name: str) -> bool:
    """Whether Python code that loads libraries names this one, or has a pattern for it."""
    stem = re.escape(name.partition(".so")[0].removeprefix("lib"))
    if re.search(rf"lib{stem}\b|[\"']{stem}[\"'.]", code) or _TAKES_ANY_LIBRARY.search(code):
        return True
    words = re.findall(r"[^\s\"'/]+", re.sub(r"\{[^{}\n]*\}", "*", code))
    patterns = (word for word in words if "*" in word and ".so" in word and word.count("*") < 9)
    return any(fnmatchcase(name, f"{pattern}*") for pattern in patterns)


class _Import(IntEnum):
    """How surely importing a package runs an import statement, and fails with it."""

    IN_FUNCTION, TRIED, NEEDED = range(3)


def _imports(tree: ast.AST, package: str) -> Iterator[tuple[str, _Import]]:
    """Each module that the code may import, in order."""
    pending = [(tree, _Import.NEEDED)]
    while pending:
        node, kind = pending.pop()
        names, inner = [], list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names = [f"{start}.{node.module or ''}".strip(".") + f".{e.name}" for e in node.names]
        elif isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
            inner = list(node.orelse)
        elif isinstance(node, ast.Try):
            kind = min(kind, _Import.TRIED)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            kind = _Import.IN_FUNCTION
        for parts in (name.split(".") for name in names):
            yield from ((".".join(parts[: n + 1]), kind) for n in range(len(parts)))
        pending += [(each, kind) for each in reversed(inner) if not isinstance(each, ast.expr)]


class _Linker:
    """The loader's view of one wheel, and of the wheels that are installed with it."""

    def __init__(
        self,
        wheel: Path,
        own: list[Library],
        others: Mapping[Path, Sequence[Library]],
        beside: Collection[str],
    ) -> None:
        self.own, self._wheel, self._others, self._beside = own, wheel, others, beside
        self._paths = {_location(each.path): each for each in own}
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
            if "/" in name and (name.startswith(BUILD_FOLDERS) or name[0] not in "/$"):
                yield Problem(library.path, f"it needs {name}, a path of the build", name)
            elif self._is_out_of_reach(name):
                yield self._not_found(library, name)
        yield from self._undefined(library)
        if _linkage(library).has_executable_stack:
            cause = "it asks for an executable stack, which glibc 2.41 and later refuse"
            yield Problem(library.path, cause, is_certain=False)

    def problems_on_import(self) -> Iterator[Problem]:
        """The problems that stop a package's import, given the Python that has run by then."""
        modules = {name: each for each in self.own if (name := _module_of(each))}
        doubtful = {name for name, each in modules.items() if any(self._load(each, "", set()))}
        for top in sorted({name.partition(".")[0] for name in doubtful}):
            code, loaded = "", set[str]()
            for name, kind, text in self._import_order(top):
                code += text if _LOADS_LIBRARIES.search(text) else ""
                if name in modules:
                    found = list(self._load(modules[name], code, loaded))
                    if kind is _Import.NEEDED:
                        yield from found
                        doubtful.discard(name)
                if not doubtful:
                    return

    def _import_order(self, top: str) -> Iterator[tuple[str, _Import, str]]:
        """The modules that importing a package may run, with their code.

        A function's imports are not followed further, as they would lead through all the package.
        """
        pending, seen = [(top, _Import.NEEDED)], dict[str, _Import]()
        while pending:
            name, kind = pending.pop()
            if name in seen and seen[name] >= kind:
                continue
            seen[name] = kind
            stem = name.replace(".", "/")
            is_package = f"{stem}/__init__.py" in self._python
            try:
                tree = ast.parse(self._python.get(f"{stem}{'/__init__' * is_package}.py", ""))
                yield name, kind, ast.unparse(tree)
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                # Code for a newer Python than kiln's could do anything.
                return
            if kind is not _Import.IN_FUNCTION:
                found = _imports(tree, name if is_package else name.rpartition(".")[0])
                pending += reversed([(each, min(kind, inner)) for each, inner in found])

    def _load(self, module: Library, code: str, loaded: set[str]) -> Iterator[Problem]:
        """Load a module as the loader would after `code` has run. Found names go into `loaded`."""
        named = [e for e in self.own if code and any(_may_load(code, name) for name in e.names)]
        # Libraries that are loaded by hand may bring others, but only the module must load.
        for first in (*named, module):
            pending, seen = deque([(first, list[str]())]), set[str]()
            loaded |= first.names
            while pending:
                library, inherited = pending.popleft()
                own, passes_on = self._folders(library), _linkage(library).passes_search_path_on
                for name in (each for each in library.needed if each not in seen):
                    seen.add(name)
                    found = self._find(name, [*own, *inherited] if passes_on else own)
                    if found := found or (self._named.get(name) if name in loaded else None):
                        loaded.add(name)
                        pending.append((found, [*own, *inherited] if passes_on else inherited))
                    elif first is module and self._sibling(name):
                        yield self._not_found(library, name)

    def _folders(self, library: Library) -> list[str]:
        origin = posixpath.dirname(_location(library.path))
        listed = _linkage(library).search_path
        return [each.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for each in listed]

    def _find(self, name: str, folders: Iterable[str]) -> Library | None:
        paths = (posixpath.normpath(f"{folder}/{name}") for folder in folders)
        return next(filter(None, map(self._paths.get, paths)), None)

    def _sibling(self, name: str) -> Library | None:
        """The wheel's own library of that name, unless it could also come from elsewhere."""
        sibling = self._named.get(name)
        if sibling is None or name in self._elsewhere or _VERSIONED.fullmatch(name):
            return None
        # The environment's own lib folder is on the search path of conda's Python, among others.
        if posixpath.dirname(_location(sibling.path)) == "/venv/lib":
            return None
        # auditwheel copied it in under a hashed name, so `name` means the system's original.
        if re.search(r"[.-][0-9a-f]{8}\.so", sibling.path) and not sibling.path.endswith(name):
            return None
        return sibling

    def _is_out_of_reach(self, name: str) -> bool:
        """Whether the wheel has this library, but no search path and no Python leads to it."""
        sibling = self._sibling(name)
        if sibling is None or _module_of(sibling):
            return False
        is_found = any(self._find(name, self._folders(each)) for each in self.own)
        return not (is_found or _may_load(self._loaders, name))

    def _not_found(self, library: Library, name: str) -> Problem:
        path, search = self._named[name].path, ":".join(_linkage(library).search_path)
        if not any(each.rpartition("/")[2] == name for each in self._paths):
            return Problem(
                library.path, f"it needs {name}, but the wheel has that only as {path}", name
            )
        leads = f"its RUNPATH is {search}" if search else "it has no RUNPATH"
        return Problem(library.path, f"it needs {name}, which is {path}, but {leads}", name)

    @cached_property
    def _python(self) -> dict[str, bytes]:
        with open_wheel(self._wheel) as archive:
            return {_installed(n): archive.read(n) for n in archive.namelist() if n.endswith(".py")}

    @cached_property
    def _loaders(self) -> str:
        """The text of the wheel's modules that load a library themselves."""
        texts = (each.decode(errors="replace") for each in self._python.values())
        return "\n".join(filter(_LOADS_LIBRARIES.search, texts))

    def _undefined(self, library: Library) -> Iterator[Problem]:
        linkage, standard, wanted = _linkage(library), list[str](), list[str]()
        users = self._users_of(library)
        for name in linkage.undefined:
            is_c = linkage.has_start_files and not _IN_EVERY_PROCESS.fullmatch(name)
            is_standard = _STANDARD_CPP.match(name) or _CPP_RUNTIME.match(name)
            # A sibling with a static copy of the C++ runtime helps only if the two are linked.
            suppliers = users if is_standard else self.own
            if PYTHON_SYMBOL.match(name) or any(name in _linkage(e).defined for e in suppliers):
                continue
            if is_standard:
                standard.append(name)
            elif is_c or name.startswith("_Z"):
                wanted.append(name)
        if not (wanted or standard):
            return
        loaded, absent = self._loaded_with(library)
        standard, wanted = (
            [name for name in names if not any(name in _linkage(e).defined for e in loaded)]
            for names in (standard, wanted)
        )
        if standard and not any(map(self._may_bring_cpp_runtime, users)):
            cause = f"it is not linked with libstdc++, so it has the {_undefined_symbols(standard)}"
            yield Problem(library.path, cause, is_certain="RTLD_GLOBAL" not in self._loaders)
        if any(map(_GPU_RUNTIME.fullmatch, absent)):
            wanted = [name for name in wanted if not _OF_GPU_RUNTIME.match(name)]
        unknown = {n for n in absent if not (_VERSIONED.fullmatch(n) or _GPU_RUNTIME.fullmatch(n))}
        if not wanted:
            return
        # Assume that an unavailable library defines nothing in an available one's namespace.
        owned = {namespace for each in loaded for namespace in self._namespaces_of(each)} - {None}
        certain = [name for name in wanted if _namespace(name) in owned]
        if certain := certain or self._own_symbols(library, wanted, loaded, unknown):
            yield Problem(library.path, _undefined_symbols(certain))
        elif not unknown:
            at_hand = {*self._beside, *(metadata.read(each).name for each in self._others)}
            is_certain = required_by(self._wheel) <= at_hand
            yield Problem(library.path, _undefined_symbols(wanted), is_certain=is_certain)

    def _users_of(self, library: Library) -> list[Library]:
        """The library, those of the wheel that need it, and the programs that may load it."""
        is_module = _module_of(library)
        return [
            each
            for each in self.own
            if each is library
            or (_linkage(each).is_program and not is_module)
            or (not library.names.isdisjoint(self._names_needed[each.path]))
        ]

    @cached_property
    def _names_needed(self) -> dict[str, set[str]]:
        """For each library's path, the names of the siblings that it needs, directly or not."""
        found = {}
        for each in self.own:
            names, pending = set[str](), list(each.needed)
            while pending:
                if (name := pending.pop()) in self._named and name not in names:
                    names.add(name)
                    pending += self._named[name].needed
            found[each.path] = names
        return found

    def _may_bring_cpp_runtime(self, library: Library) -> bool:
        """Whether loading this library may load libstdc++, also by way of an unknown library."""
        loaded, absent = self._loaded_with(library)
        names = [*absent, *(name for other in loaded for name in other.names)]
        known = (_VERSIONED, _GPU_RUNTIME, _PLAIN_C)
        return any(map(_BRINGS_CPP_RUNTIME.fullmatch, names)) or not all(
            any(each.fullmatch(name) for each in known) for name in absent
        )

    def _own_symbols(
        self, library: Library, wanted: list[str], loaded: list[Library], unknown: set[str]
    ) -> list[str]:
        """The C++ symbols among `wanted` that the library's own sources should have defined."""
        linkage = _linkage(library)
        strong = set(map(_qualified_name, linkage.defined - linkage.weak))
        # What another wheel imports belongs to a library of the system.
        others = [each for each in loaded if each.path in self._read]
        foreign = {_namespace(name) for each in others for name in _linkage(each).undefined}
        names = {name: _qualified_name(name) for name in wanted if _namespace(name) not in foreign}
        names = {name: parts for name, parts in names.items() if parts}
        if any(
            unknown.intersection(each.needed) for each in (library, *loaded) if each not in others
        ):
            # An unknown library may define anything but a missing case of a template that this
            # library specialises, in a namespace from which it takes nothing else.
            cases = {parts for parts in strong if parts[-1:] == ("<",)}
            foreign = {parts[0] for parts in names.values() if parts not in cases}
            return [name for name, parts in names.items() if parts[0] not in foreign]
        templates = {parts for parts in map(_qualified_name, linkage.weak) if parts[-1:] == ("<",)}
        own = {parts[0] for parts in strong if parts}
        return [name for name, parts in names.items() if parts[0] in own or parts in templates]

    def _namespaces_of(self, library: Library) -> set[str | None]:
        """The C++ namespaces of another wheel's library. A sibling may hold only inline copies."""
        if library.path not in self._namespaces:
            defined = _linkage(library).defined if library.path in self._read else ()
            nested = (name for name in defined if (start := _MANGLED.match(name)) and start[1])
            self._namespaces[library.path] = set(map(_namespace, nested))
        return self._namespaces[library.path]

    def _loaded_with(self, library: Library) -> tuple[list[Library], set[str]]:
        """A library's transitive dependencies: those available, and the names of the rest."""
        found, pending, absent = dict[str, Library](), list(library.needed), set[str]()
        while pending:
            if (name := pending.pop()) in found:
                continue
            if not _VERSIONED.fullmatch(name) and (
                each := self._named.get(name) or self._from_elsewhere(name)
            ):
                found[name] = each
                pending += each.needed
            else:
                absent.add(name)
        return list(found.values()), absent

    def _from_elsewhere(self, name: str) -> Library | None:
        if name not in self._elsewhere:
            return None
        wheel, path = self._elsewhere[name]
        if path not in self._read:
            (self._read[path],) = of_wheel(wheel, [path], gpu=False, linkage=True)
        return self._read[path]


def _undefined_symbols(names: Sequence[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"undefined symbol {min(names)}{more}"
