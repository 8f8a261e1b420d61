"""Hashes the files that compiles read, and lists their folders, once for each state of a file."""

import hashlib
import os
import re
import stat
import subprocess
import time
from contextlib import suppress

import launcher

# The hashes of large files, which all processes of one step share.
_SHARED = launcher.WORK / "digests"
_LARGE = 256 << 10
# These libraries are in no key: a security update changes no object, and would empty the cache.
_SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|tinfo|edit|xml2|icu\w+|ffi|bsd|md|lzma)\.so.*"
)

State = tuple[int, int, int, int]

# What this process has read. The processes of hit_server.py last as long as the step.
_digests: dict[State, str] = {}
_listings: dict[State, frozenset[str]] = {}


def status(path: str) -> os.stat_result | None:
    """The status of a regular file, or None."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


def state(found: os.stat_result | None) -> State:
    """Numbers that any write to the file changes, as no program can set a ctime."""
    return (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns) if found else (0, 0, 0, 0)


def digest(path: str, found: os.stat_result) -> str:
    if known := _digests.get(now := state(found)):
        return known
    is_large, is_settled = found.st_size >= _LARGE, _is_settled(found)
    if is_large and (shared := _recall(now)):
        return shared[0]
    hashed, descriptor = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(descriptor, min(found.st_size + 1, 1 << 20)):
            hashed.update(chunk)
    finally:
        os.close(descriptor)
    text = hashed.hexdigest()[:32]
    if is_settled and is_large:
        _remember(now, [text])
    elif is_settled:
        _digests[now] = text
    return text


def assign(path: str, text: str) -> None:
    """Let `text` be the digest of this large file, for as long as the file stays as it is."""
    _remember(state(status(path)), [text])


def listing(folder: str) -> frozenset[str]:
    """The names in a folder, or none if it is no folder."""
    try:
        found = os.stat(folder)
        if (names := _listings.get(state(found))) is None:
            is_settled, names = _is_settled(found), frozenset(os.listdir(folder))
            if is_settled:
                _listings[state(found)] = names
    except (OSError, ValueError):
        return frozenset()
    return names


def libraries(program: str) -> list[str]:
    """A program's shared libraries. Most of clang is in libLLVM, and most of `as` in libbfd."""
    search = hashlib.sha256(os.environb.get(b"LD_LIBRARY_PATH", b"")).hexdigest()[:16]
    if (known := _recall(name := (*state(status(program)), search))) is not None:
        return known
    listed = subprocess.run(["ldd", os.path.realpath(program)], capture_output=True).stdout
    found = re.findall(r"(\S+) => (/\S+)", os.fsdecode(listed))
    return _remember(
        name, [path for soname, path in found if not _SYSTEM_LIBRARY.fullmatch(soname)]
    )


def _is_settled(found: os.stat_result) -> bool:
    """A second write within one tick of the clock would keep the ctime."""
    return found.st_ctime < time.time() - 1


def _recall(name: tuple[object, ...]) -> list[str] | None:
    with suppress(OSError), open(f"{_SHARED}/{'-'.join(map(str, name))}", "rb") as stream:
        return os.fsdecode(stream.read()).splitlines()
    return None


def _remember(name: tuple[object, ...], lines: list[str]) -> list[str]:
    _SHARED.mkdir(exist_ok=True)
    (partial := _SHARED / os.urandom(8).hex()).write_bytes(os.fsencode("\n".join(lines)))
    partial.replace(_SHARED / "-".join(map(str, name)))
    return lines
