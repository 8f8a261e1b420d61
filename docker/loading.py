"""Runs in a finished image, and loads each native library in a process of its own.

A library passes if it loads in any of the ways that its package could use: alone, after the
package and those that it requires were imported, or after the libraries that the package names.
The arguments are the GPU back end and the stack's wheels. Vendors ship many plug-ins that nobody
expects to load, so any other package is reported only if it is unusable: none of its extension
modules loads, or one does not and neither does the package.
"""

import csv
import ctypes
import importlib.machinery
import importlib.util
import json
import mmap
import os
import re
import signal
import struct
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

_SECONDS = 120
_DRIVER = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so.*")
_DRIVER_SYMBOL = re.compile(r"cu(vid)?[A-Z]|nvml[A-Z]|NvEnc")
WANTS_GPU = re.compile(
    r"(?i)no (\w+[- ]){0,3}(gpu|device|driver)|cuda ?(error|driver)|hipError|nvml|rocminfo|/dev/kfd"
)
_MISSING = re.compile(r"(\S+): cannot open shared object file")
# Libraries that differ only in these words are alternatives, of which a package picks one.
_FLAVOUR = re.compile(
    r"(?i)[_./-](cpu|cuda|cu(?=[0-9])|rocm|hip|xpu|sycl|avx|sse|amx|sve|sm_?(?=[0-9]))\w*"
)
_BACKENDS = {"cuda": r"(?i)cu(da|[0-9])", "rocm": r"(?i)rocm|hip"}
_FOR_ONE_PYTHON = re.compile(r"\.cpython-[\w-]+\.so$")

Way = Callable[[], object]


class Trace(NamedTuple):
    """What the dynamic loader finds for a binary, less the GPU's driver. No code of it is run."""

    found: dict[str, str]
    missing: list[str]
    undefined: list[str]
    too_old: str

    @classmethod
    def of(cls, path: Path, *folders: str, symbols: bool = True) -> "Trace":
        loader = loader_of(path) or loader_of(Path("/proc/self/exe"))
        if not os.path.exists(loader):
            return cls({}, [loader], [], "")
        names = ("LD_TRACE_LOADED_OBJECTS", *(("LD_WARN", "LD_BIND_NOW") if symbols else ()))
        search = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH", ""), *folders]))
        env = dict.fromkeys(names, "1") | {"LD_LIBRARY_PATH": search}
        # Any other loader than glibc's would start the program.
        command = [loader, *([] if "ld-linux" in loader else ["--list"]), os.path.realpath(path)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        shown = done.stdout + done.stderr
        missing = re.findall(r"(\S+) => not found", shown)
        undefined = re.findall(r"undefined symbol: ([^\s,]+)", shown)
        return cls(
            dict(re.findall(r"(\S+) => (/\S+)", shown)),
            [name for name in missing if not _DRIVER.fullmatch(name)],
            [name for name in undefined if not _DRIVER_SYMBOL.match(name)],
            "".join(re.findall(r"(?<!weak )version `\S+' not found", shown)[:1]),
        )

    @property
    def cause(self) -> str:
        if self.missing:
            return f"{self.missing[0]}: cannot open shared object file"
        return self.too_old or "".join(f"undefined symbol: {name}" for name in self.undefined[:1])


def in_memory() -> int:
    """A Python that was built for an old glibc, as conda's is, has no os.memfd_create."""
    return int(ctypes.CDLL(None).memfd_create(b"kiln", 1))


def apart(work: Way) -> tuple[Any, str]:
    """What `work` returns in a child process, or None and the cause of its failure."""
    with os.fdopen(in_memory(), "w+") as result, os.fdopen(in_memory(), "w+b") as said:
        if (child := os.fork()) == 0:
            try:
                os.dup2(said.fileno(), 1)
                os.dup2(said.fileno(), 2)
                signal.alarm(_SECONDS)
                json.dump([work(), ""], result)
            except BaseException as error:
                json.dump([None, str(error).strip() or type(error).__name__], result)
            finally:
                result.flush()
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        said.seek(0)
        if text := result.read():
            value, cause = json.loads(text)
            return value, cause
        last = " ".join(said.read().decode(errors="replace").strip().splitlines()[-2:])
        ended = f"exit code {code}" if code >= 0 else f"a signal ({signal.strsignal(-code)})"
        return None, f"it ends the process with {ended}{last and ': '}{last[:300]}"


def with_causes(error: BaseException) -> str:
    """An exception, and those that led to it. pybind11's own says only "initialization failed"."""
    chain = [error]
    while len(chain) < 9:
        last = chain[-1]
        if not (cause := last.__cause__ if last.__suppress_context__ else last.__context__):
            break
        chain.append(cause)
    texts = [" ".join(f"{type(each).__name__}: {each}".split()) for each in chain]
    # The report is cut short, and the first cause matters most.
    return ", caused by ".join([texts[0][:160], texts[-1]] if texts[1:] else texts)


def mapped() -> list[str]:
    rows = (line.split(None, 5) for line in Path("/proc/self/maps").read_text().splitlines())
    return sorted({row[5] for row in rows if len(row) == 6 and row[5].startswith("/")})


def loader_of(path: Path) -> str:
    """The dynamic loader that a 64-bit program names. Any other file has none."""
    with suppress(OSError, OverflowError, ValueError, struct.error), path.open("rb") as stream:
        head = stream.read(4096)
        start, count = struct.unpack_from("<32xQ16xH", head)
        for index in range(count if head.startswith(b"\x7fELF\2") else 0):
            kind, offset, size = struct.unpack_from("<I4xQ16xQ", head, start + 56 * index)
            if kind == 3:
                return os.fsdecode(os.pread(stream.fileno(), min(size, 4096), offset).rstrip(b"\0"))
    return ""


def is_library(path: Path) -> bool:
    """Whether it is a shared library for this CPU, and no program."""
    if not (re.search(r"\.so(\.|$)", path.name) and path.is_file()):
        return False
    with path.open("rb") as stream, Path("/proc/self/exe").open("rb") as python:
        head, own = stream.read(20), python.read(20)
    return head[:5] == own[:5] and head[16:20] == b"\3\0" + own[18:20] and not loader_of(path)


def holds(path: Path, text: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode() + b"\0") >= 0


def lacks_driver(path: Path) -> bool:
    missing = _MISSING.search(apart(lambda: bool(ctypes.CDLL(str(path))))[1])
    return bool(missing and _DRIVER.fullmatch(missing[1]))


def cause_beyond_driver(path: Path, *others: Path) -> str:
    """dlopen stops at the driver's library. This is the failure that it would have met next."""
    folders = {str(Path(each).parent) for each in (*mapped(), *map(str, others))}
    trace, process = Trace.of(path, *folders), ctypes.CDLL(None)
    return trace._replace(undefined=[n for n in trace.undefined if not hasattr(process, n)]).cause


class Package:
    def __init__(self, distribution: metadata.Distribution, *, is_ours: bool = False) -> None:
        self.distribution, self.is_ours = distribution, is_ours
        site = Path(str(distribution.locate_file(""))).resolve()
        rows = filter(None, csv.reader((distribution.read_text("RECORD") or "").splitlines()))
        names = (row[0] for row in rows if re.search(r"\.py$|\.so", row[0]))
        # A wheel's data lies outside site-packages, and is compared with the paths in /proc.
        self.files = {name: Path(os.path.normpath(site / name)) for name in names}

    def member(self, name: str) -> str:
        """The path that a file had in its wheel."""
        if not name.startswith("../"):
            return name
        folder = f"{key(self.distribution.name)}-{self.distribution.version}.data/data"
        return f"{folder}/{os.path.relpath(self.files[name], os.path.realpath(sys.prefix))}"

    def is_unused(self, name: str) -> bool:
        """Whether it is no extension module, and the package's Python does not name it."""
        return not (self.module(name) or self._is_named(name))

    def _is_named(self, name: str) -> bool:
        """Whether the package's Python that loads libraries names this one, or has a pattern."""
        stem = re.escape(Path(name).name.partition(".")[0].removeprefix("lib"))
        return bool(re.search(rf"lib{stem}\b|[\"']{stem}[\"'.]|\*[\w.]*\.so", self._loaders))

    @cached_property
    def _loaders(self) -> str:
        texts = (f.read_text(errors="replace") for n, f in self.files.items() if n.endswith(".py"))
        return "\n".join(t for t in texts if re.search(r"CDLL|[Ll]oad_?[Ll]ibrary|dlopen", t))

    def module(self, name: str) -> str | None:
        """The name that a file is imported by, if it is an extension module for this Python."""
        suffix = next((s for s in importlib.machinery.EXTENSION_SUFFIXES if name.endswith(s)), "?")
        parts = name.removesuffix(suffix).split("/")
        is_module = all(map(str.isidentifier, parts)) and name.endswith(suffix)
        return (
            ".".join(parts)
            if is_module and holds(self.files[name], f"PyInit_{parts[-1]}")
            else None
        )

    def tops(self) -> list[str]:
        """Its top-level modules and packages."""
        paths = (name.split("/") for name in self.files if name.endswith((".py", ".so")))
        names = {top if rest else top.partition(".")[0] for top, *rest in paths}
        found = sorted(filter(str.isidentifier, names))
        # Beside the package of its own name, a wheel may ship tests or examples that do not import.
        return [each for each in found if each.lower() == key(self.distribution.name)] or found

    def required(self) -> Iterator["Package"]:
        """Those with native libraries. Kiln's pins name a wheel's indirect needs too."""
        for text in self.distribution.requires or []:
            with suppress(metadata.PackageNotFoundError):
                package = Package(metadata.distribution(re.split(r"[^\w.-]", text)[0]))
                if "extra" not in text.partition(";")[2] and any(".so" in n for n in package.files):
                    yield package

    def load(self, name: str, named: str) -> list[str]:
        """Returns all that the process then holds.

        An extension module is started too: as a "member" of its package, from its "file", or
        "alone" under its last name, as by a package that has a loader of its own.
        """
        path = self.files[name]
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            missing = missing_in(str(error))
            # The package may load such a library of its own first, but not without the driver.
            first = [f for f in self.files.values() if f.name == missing and lacks_driver(f)]
            is_driver = first or _DRIVER.fullmatch(missing)
            cause = cause_beyond_driver(path, *first) if is_driver else str(error)
            if cause := cause.removeprefix(f"{path}: "):
                raise OSError(cause) from None
            return [str(path)]
        if self.is_ours and (module := self.module(name)):
            try:
                if named == "member":
                    importlib.import_module(module)
                else:
                    module = module.rpartition(".")[2] if named == "alone" else module
                    spec = importlib.util.spec_from_file_location(module, path)
                    assert spec and spec.loader  # noqa: PT018
                    spec.loader.exec_module(importlib.util.module_from_spec(spec))
            except Exception as error:
                # A library of operators may have a start function that does nothing.
                said = f"{error} {error.__cause__}"
                if not (WANTS_GPU.search(said) or "without raising" in said):
                    raise ImportError(with_causes(error)) from None
        return mapped()

    def import_all(self, packages: list["Package"]) -> None:
        for module in (top for package in packages for top in package.tops()):
            with suppress(Exception, SystemExit):
                importlib.import_module(module)

    def preload(self, libraries: list[str]) -> None:
        """Those that the package's Python names, for all later ones to see."""
        self.import_all(list(self.required()))
        for name in libraries * 2:
            if self._is_named(name):
                load = partial(ctypes.CDLL, str(self.files[name]), os.RTLD_GLOBAL)
                if apart(lambda load=load: bool(load()))[0]:  # type: ignore[misc]
                    load()

    def attempt(self, prepare: Way, names: list[str], named: str) -> dict[str, str]:
        """Maps each library that fails after `prepare` to the cause."""
        prepare()
        signal.alarm(0)
        failed, loaded = {}, set[str]()
        for name in names:
            if str(self.files[name]) not in loaded or self.module(name):
                held, failed[name] = apart(partial(self.load, name, named))
                loaded.update(held or ())
        return {
            name: cause
            for name, cause in failed.items()
            if cause and (str(self.files[name]) not in loaded or self.module(name))
        }

    def failures(self, libraries: list[str]) -> dict[str, str]:
        ways: list[tuple[Way, str]] = [
            (lambda: None, "file"),
            (lambda: self.import_all([self]), "member"),
            (lambda: self.import_all([*self.required(), self]), "member"),
            (lambda: self.preload(libraries), "alone"),
        ]
        failed = dict.fromkeys(libraries, "it could not be tried")
        for prepare, named in ways if self.is_ours else ways[:2]:
            if not failed:
                break
            left, _ = apart(partial(self.attempt, prepare, list(failed), named))
            if left is not None:
                # The cause to tell is that of the usual way.
                failed = {name: failed[name] if named == "alone" else left[name] for name in left}
        return failed


def missing_in(cause: str) -> str:
    """The library that the loader did not find, if that is the cause."""
    return "".join(_MISSING.findall(cause)[:1])


def key(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _project(file: str) -> str:
    return key(Path(file).name.partition("-")[0])


def _flavours(name: str) -> list[str]:
    return [found[0] for found in _FLAVOUR.finditer(name)]


def _numberless(name: str) -> str:
    return re.sub(r"(?i)(cu|cuda|rocm|hip)_?[0-9]+", r"\1", name)


def unexpected(failed: dict[str, str], libraries: list[str], backend: str) -> dict[str, str]:
    """Leaves out an alternative for another runtime or processor, if one for this image loads."""
    found = {}
    for name, cause in failed.items():
        family = [each for each in libraries if _FLAVOUR.sub("", each) == _FLAVOUR.sub("", name)]
        word = _BACKENDS.get(backend, "")
        if re.search(word, "".join(_flavours(name))):
            family = [each for each in family if re.search(word, "".join(_flavours(each)))]
        is_elsewhere = _MISSING.search(cause) or "Illegal instruction" in cause
        # One for another release of the same runtime can fail in any way.
        family = [e for e in family if is_elsewhere or _numberless(e) == _numberless(name)]
        if not set(family) - failed.keys():
            found[name] = cause
    return found


def problems(package: Package, backend: str) -> dict[str, str]:
    libraries = [name for name, path in package.files.items() if is_library(path)]
    suffix, found = sysconfig.get_config_var("EXT_SUFFIX"), {}
    is_ours = package.is_ours
    for name in [n for n in libraries if _FOR_ONE_PYTHON.search(n) and not n.endswith(suffix)]:
        libraries.remove(name)
        if is_ours and not any(
            _FOR_ONE_PYTHON.sub(s, name) in libraries for s in (suffix, ".abi3.so")
        ):
            found[name] = f"it is for another Python than the image's, whose suffix is {suffix}"
    libraries = [name for name in libraries if is_ours or package.module(name)]
    failed = unexpected(package.failures(libraries), libraries, backend)
    if failed and not is_ours and len(failed) < len(libraries):
        _, cause = apart(lambda: [bool(importlib.import_module(top)) for top in package.tops()])
        return failed if cause else {}
    return found | failed


def for_vendor(package: Package, failed: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """The failures that count in a prebuilt wheel, and whether each is a fault or only a loss.

    Vendors ship plug-ins for hardware and frameworks that a user need not have, and libraries that
    only another library loads.
    """
    working = [f for name, f in package.files.items() if name not in failed and is_library(f)]
    own = {file.name for file in package.files.values()}
    for name, cause in failed.items():
        absent = re.search(r"ModuleNotFoundError: No module named '(\w+)", cause)
        symbol = re.search(r"undefined symbol: ([^\s,]+)", cause)
        if absent and absent[1] not in package.tops():
            continue
        if not (working and package.is_unused(name)):
            yield name, True
        elif missing := _MISSING.search(cause):
            yield from [] if missing[1] in own else [(name, False)]
        elif not (symbol and any(holds(file, symbol[1]) for file in working)):
            yield name, True


def main(backend: str, *arguments: str) -> None:
    """With --only, just the wheels are tried, as all else in the image has passed before.

    With --without=WHEEL, no file of that wheel is opened. --prebuilt=WHEEL marks a vendor's.
    """
    only = "--only" in arguments
    without, prebuilt = (
        {_project(each.removeprefix(option)) for each in arguments if each.startswith(option)}
        for option in ("--without=", "--prebuilt=")
    )
    ours = {_project(each) for each in arguments if not each.startswith("--")}
    site = Path(sysconfig.get_path("platlib"))
    folders = [*site.glob("*.dist-info"), *site.glob("*.egg-info")]
    found = (
        metadata.Distribution.at(each) for each in folders if _project(each.stem) not in without
    )
    for each in sorted(found, key=lambda each: each.name or ""):
        name = key(each.name or "")
        if only and name not in ours:
            continue
        package = Package(each, is_ours=name in ours)
        failed = problems(package, backend)
        faults = dict.fromkeys(failed, True).items()
        for path, is_fault in for_vendor(package, failed) if name in prebuilt else faults:
            missing = missing_in(failed[path])
            row = [name, package.member(path), failed[path][:500], missing, is_fault]
            print(f"kiln-unloadable {json.dumps(row)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
