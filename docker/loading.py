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
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

_SECONDS = 120
_DRIVER = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so.*")
_DRIVER_SYMBOL = re.compile(r"cu(vid)?[A-Z]|nvml[A-Z]|NvEnc")
_WANTS_GPU = re.compile(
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


def is_library(path: Path) -> bool:
    """A shared library for this CPU. A program has a segment that names its loader."""
    if not (re.search(r"\.so(\.|$)", path.name) and path.is_file()):
        return False
    with path.open("rb") as stream, Path("/proc/self/exe").open("rb") as python:
        head, own = stream.read(4096), python.read(20)
    if head[:5] != own[:5] or head[16:20] != b"\3\0" + own[18:20]:
        return False
    start, count = int.from_bytes(head[32:40], "little"), int.from_bytes(head[56:58], "little")
    return all(head[start + 56 * index :][:4] != b"\3\0\0\0" for index in range(count))


def holds(path: Path, text: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode() + b"\0") >= 0


def lacks_driver(path: Path) -> bool:
    missing = _MISSING.search(apart(lambda: bool(ctypes.CDLL(str(path))))[1])
    return bool(missing and _DRIVER.fullmatch(missing[1]))


def trace(path: Path, *others: Path) -> str:
    """The loader stops at the driver's library. This is what it would have met after that."""
    loader = next(each for each in mapped() if Path(each).name.startswith("ld-"))
    parents = {str(Path(each).parent) for each in (*mapped(), *map(str, others))}
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *parents]
    env = dict.fromkeys(("LD_TRACE_LOADED_OBJECTS", "LD_WARN", "LD_BIND_NOW"), "1")
    env["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    done = subprocess.run([loader, path], env=env, capture_output=True, text=True, errors="replace")
    shown, process = done.stdout + done.stderr, ctypes.CDLL(None)
    for name in re.findall(r"(\S+) => not found", shown):
        if not _DRIVER.fullmatch(name):
            return f"{name}: cannot open shared object file"
    for name in re.findall(r"undefined symbol: ([^\s,]+)", shown):
        if not (_DRIVER_SYMBOL.match(name) or hasattr(process, name)):
            return f"undefined symbol: {name}"
    return "".join(re.findall(r"version `\S+' not found", shown)[:1])


class Package:
    def __init__(self, distribution: metadata.Distribution, *, is_ours: bool = False) -> None:
        self.distribution, self.is_ours = distribution, is_ours
        site = Path(str(distribution.locate_file(""))).resolve()
        rows = filter(None, csv.reader((distribution.read_text("RECORD") or "").splitlines()))
        self.files = {row[0]: site / row[0] for row in rows if re.search(r"\.py$|\.so", row[0])}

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
        names = (name for name in self.files if name.endswith((".py", ".so")))
        found = sorted(filter(str.isidentifier, {re.split(r"[/.]", name)[0] for name in names}))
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
            missing = "".join(_MISSING.findall(str(error))[:1])
            # The package may load such a library of its own first, but not without the driver.
            first = [f for f in self.files.values() if f.name == missing and lacks_driver(f)]
            is_driver = first or _DRIVER.fullmatch(missing)
            if cause := trace(path, *first) if is_driver else str(error).removeprefix(f"{path}: "):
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
                if not (_WANTS_GPU.search(said) or "without raising" in said):
                    raise ImportError(with_causes(error)) from None
        return mapped()

    def import_all(self, packages: list["Package"]) -> None:
        for module in (top for package in packages for top in package.tops()):
            with suppress(Exception, SystemExit):
                importlib.import_module(module)

    def preload(self, libraries: list[str]) -> None:
        """Those that the package's Python names, for all later ones to see."""
        self.import_all(list(self.required()))
        texts = (f.read_text(errors="replace") for n, f in self.files.items() if n.endswith(".py"))
        loaders = "\n".join(t for t in texts if re.search(r"CDLL|[Ll]oad_?[Ll]ibrary|dlopen", t))
        for name in libraries * 2:
            stem = re.escape(Path(name).name.partition(".")[0].removeprefix("lib"))
            if re.search(rf"lib{stem}\b|[\"']{stem}[\"'.]|\*[\w.]*\.so", loaders):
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


def main(backend: str, *arguments: str) -> None:
    """With --only, just the wheels are tried, as all else in the image has passed before.

    With --without=WHEEL, no file of that wheel is opened.
    """
    only = "--only" in arguments
    without = {
        _project(each.partition("=")[2]) for each in arguments if each.startswith("--without=")
    }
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
        for path, cause in problems(Package(each, is_ours=name in ours), backend).items():
            missing = "".join(_MISSING.findall(cause)[:1])
            print(f"kiln-unloadable {json.dumps([name, path, cause[:500], missing])}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
