"""Finds the libraries in a wheel, a folder or a single file."""

import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from kiln.binaries import library
from kiln.binaries.library import Library
from kiln.binaries.region import MalformedError, Region, at_most, printable
from kiln.errors import InputError

# Real libraries shrink to a thirtieth at best. Deflate itself can reach a thousandth.
_HIGHEST_RATIO, _HARMLESS_SIZE = 200, 128 * 1024 * 1024
_MOST_FILES = 500_000
# Each library that is being read lies unpacked in a temporary file.
_MOST_UNPACKED, _WORTH_A_THREAD = 4, 1 << 20


class UnreadableError(InputError):
    def __init__(self, name: str, problem: object) -> None:
        super().__init__(
            f"{printable(name)} cannot be read: {printable(str(problem))}",
            "Download or build it again.",
        )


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
        found = [_of_member(name, stream, gpu=True) for name, stream in streams if stream]
    return [each for each in found if each]


def _of_member(name: str, stream: IO[bytes], *, gpu: bool, linkage: bool = False) -> Library | None:
    start = stream.read(library.START)
    if not library.may_be_binary(name, start):
        return None
    # An ELF file's table of contents is at its end, and a zip's member has no seek.
    with tempfile.TemporaryFile() as copy:
        copy.write(start)
        shutil.copyfileobj(stream, copy, 1 << 20)
        return _read(name, copy, gpu=gpu, linkage=linkage)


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


def _of_file(name: str, path: Path) -> Library | None:
    with path.open("rb") as stream:
        return _read(name, stream, gpu=True)


def _read(name: str, stream: IO[bytes], *, gpu: bool, linkage: bool = False) -> Library | None:
    stream.flush()
    try:
        file = Region(stream.fileno(), 0, stream.seek(0, 2))
        return library.read(printable(name), file, gpu=gpu, linkage=linkage)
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
