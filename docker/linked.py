"""Finds the shared libraries that a step's output links to and lacks, and keeps a copy of each.

Only the step's container has them. Kiln decides afterwards which of them go into the wheel, so
that this choice needs no second compile: see kiln/wheels/repair.py.
"""

import hashlib
import json
import os
import posixpath
import re
import shlex
import shutil
import struct
import subprocess
import sysconfig
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote
from zipfile import ZipFile

from packaging.utils import canonicalize_name

_LOAD, _DYNAMIC = 1, 2
_NEEDED, _STRTAB, _STRSZ, _SONAME, _RPATH, _RUNPATH = 1, 5, 10, 14, 15, 29
_VENDORS_FOLDER = re.compile(
    r"/usr/local/cuda[^/]*/|/opt/(rocm[^/]*|amdgpu|nvidia)/|.*-packages/(nvidia|_rocm_sdk\w*)/"
)
_CONDA = Path("/opt/conda")


class _Binary(NamedTuple):
    """A library or program, with the folders of its RPATH or RUNPATH."""

    names: set[str]
    needed: list[str]
    folders: list[str]


def collect(
    output: Path, spec: Mapping[str, Any], stack_wheels: Collection[str], out: Path
) -> list[dict[str, Any]]:
    """Describe each library that a wheel or a folder needs, and copy it below `out`.

    Libraries that manylinux promises are left out. The GPU vendor's, torch's and those of
    `stack_wheels` are described, but neither copied nor followed.
    """
    own = list(_binaries_in(output))
    seen = {name for each in own for name in each.names} | {*spec["promised_libraries"]}
    shared = {"torch", *(canonicalize_name(Path(w).name.partition("-")[0]) for w in stack_wheels)}
    pending, found = deque(own), []
    while pending:
        needer = pending.popleft()
        for name in needer.needed:
            if name in seen or re.search(r"^[^/]+/|ld-linux|libpython3", name):
                continue
            seen.add(name)
            path, binary = _find(name, needer.folders)
            real, holders = os.path.realpath(path) if path else "", _holders(name)
            is_vendors = any(
                fnmatchcase(Path(name).name, each) for each in spec["vendor_libraries"]
            )
            is_vendors = is_vendors or any(map(_VENDORS_FOLDER.match, (path, real)))
            entry = {"name": name, "path": path, "holders": [*holders], "is_vendors": is_vendors}
            is_shared = "-packages/" in real and shared & holders.keys()
            # auditwheel puts a hash before the first dot of the file's name.
            if binary and not (is_vendors or is_shared) and "." in Path(real).name:
                entry |= {"file": _keep(Path(real), out), "needed": binary.needed}
                entry |= _package_of(real, holders, spec["prefixes"])
                folders = [*binary.folders, posixpath.dirname(path), *needer.folders]
                pending.append(binary._replace(folders=folders))
            found.append(entry)
    return sorted(found, key=lambda entry: str(entry["name"]))


def _binaries_in(output: Path) -> Iterator[_Binary]:
    """Each is read as if it were installed, since its RUNPATH may lead to another package."""
    site = Path(sysconfig.get_path("platlib"))
    if output.is_dir():
        for path in filter(Path.is_file, sorted(output.rglob("*"))):
            with path.open("rb") as file:
                yield from _read(file, site / path.relative_to(output))
        return
    with ZipFile(output) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                yield from _read(member, site / re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name))


def _read(stream: IO[bytes], path: Path) -> Iterator[_Binary]:
    """Yields nothing for a file that is no dynamic binary for this CPU."""
    head = stream.read(64)
    if (head[:6], head[18:20]) != _own_kind():
        return
    # Kiln's own reader explains a damaged file later.
    with suppress(struct.error, KeyError, OSError, OverflowError, ValueError):
        start, count = struct.unpack("<32xQ16xH6x", head)
        stream.seek(start)
        segments = list(struct.iter_unpack("<I4xQQ8xQ16x", stream.read(56 * count)))
        for _, offset, _, size in (each for each in segments if each[0] == _DYNAMIC):
            stream.seek(offset)
            tags = list(struct.iter_unpack("<qQ", stream.read(size)))
            table, length = dict(tags)[_STRTAB], dict(tags)[_STRSZ]
            (first,) = (
                o + table - a for k, o, a, s in segments if k == _LOAD and a <= table < a + s
            )
            stream.seek(first)
            strings, texts = stream.read(length), dict[int, list[str]]()
            for tag, at in (
                pair for pair in tags if pair[0] in (_NEEDED, _SONAME, _RPATH, _RUNPATH)
            ):
                texts.setdefault(tag, []).append(os.fsdecode(strings[at : strings.index(0, at)]))
            search = ":".join(texts.get(_RUNPATH) or texts.get(_RPATH, ()))
            search = search.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(path.parent))
            names = {path.name, *texts.get(_SONAME, ())}
            yield _Binary(names, texts.get(_NEEDED, []), search.split(":"))


@cache
def _own_kind() -> tuple[bytes, bytes]:
    """The ELF class and the CPU of this Python."""
    with Path("/proc/self/exe").open("rb") as python:
        head = python.read(20)
    return head[:6], head[18:]


def _find(name: str, folders: Sequence[str]) -> tuple[str, _Binary | None]:
    for folder in map(posixpath.normpath, (*folders, *_search_path())):
        path = Path(folder, name)
        if path.is_absolute() and "stubs" not in path.parts and path.is_file():
            with path.open("rb") as stream:
                for binary in _read(stream, path):
                    return str(path), binary
    return "", None


@cache
def _search_path() -> list[str]:
    """The linker's folders come before the loader's: conda's GCC has a libgomp of its own."""
    env = os.environ
    folders = env.get("LD_LIBRARY_PATH", "").split(":")
    folders += re.findall(r"(?:^|\s)-L\s*(\S+)", env.get("LDFLAGS", ""))
    said = _output_of(*shlex.split(env.get("CC") or "gcc"), "-print-search-dirs")
    listed = "".join(re.findall(r"(?m)^libraries: =?(.*)", said)).split(":")
    folders += map(os.path.realpath, filter(None, listed))
    for file in sorted(Path("/etc/ld.so.conf.d").glob("*.conf")):
        folders += re.findall(r"(?m)^/\S+", file.read_text(errors="replace"))
    folders += ["/usr/local/lib", "/usr/local/lib64", "/usr/lib64", "/usr/lib"]
    return [*folders, *map(str, sorted(_CONDA.glob("*/lib")))]


def _keep(library: Path, out: Path) -> str:
    digest = hashlib.sha256()
    with library.open("rb") as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
    name = f"libraries/{digest.hexdigest()}/{library.name}"
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(library, out / name)
    return name


@cache
def _records() -> list[tuple[metadata.Distribution, str]]:
    return [(each, each.read_text("RECORD") or "") for each in metadata.distributions()]


def _holders(name: str) -> dict[str, str]:
    """The installed Python packages that have a library of this name, with their versions."""
    found = (each for each, record in _records() if f"/{name}," in record)
    return dict(sorted((canonicalize_name(each.name), each.version) for each in found))


def _package_of(
    path: str, holders: Mapping[str, str], prefixes: Mapping[str, str]
) -> dict[str, str]:
    """The package that a file came from, for the SBOM."""

    def package(kind: str, name: str, version: str = "") -> dict[str, str]:
        purl = f"pkg:{kind}/{quote(name)}{'@' if version else ''}{quote(version)}"
        return {"package": name, "version": version, "purl": purl}

    if holders and "-packages/" in path:
        return package("pypi", *min(holders.items()))
    if Path(path).is_relative_to(_CONDA):
        environment, _, file = os.path.relpath(path, _CONDA).partition("/")
        for record in sorted((_CONDA / environment).glob("conda-meta/*.json")):
            if file in (about := json.loads(record.read_bytes()))["files"]:
                return package("conda", about["name"], about["version"])
    # Before Debian 13, a package lists a file of /usr/lib under /lib.
    said = _output_of("dpkg-query", "--search", path, path.removeprefix("/usr"))
    if owner := re.search(r"(?m)^([a-z0-9.+-]+)(:\w+)?: /", said):
        query = ["dpkg-query", "--show", "--showformat=${Version}", owner[1] + (owner[2] or "")]
        system = re.search(r'(?m)^ID="?(\w+)', Path("/etc/os-release").read_text())
        return package(f"deb/{system[1] if system else 'debian'}", owner[1], _output_of(*query))
    inside = [(len(top), step) for step, top in prefixes.items() if Path(path).is_relative_to(top)]
    return package("generic", max(inside)[1] if inside else Path(path).name.partition(".")[0])


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
