"""Repacks a wheel, so that its order, times, modes and RECORD depend on its files alone."""

import base64
import csv
import hashlib
import io
import os
import stat
import struct
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from console import StepError

_PIECE = 1 << 20
# So many files are in the works at once, each in memory or in a temporary file.
_BATCH = 64


class _Packed(NamedTuple):
    info: ZipInfo
    sha256: bytes
    # None for a file that keeps the compressed bytes that it came with.
    data: IO[bytes] | None


def repack(wheel: Path, folder: Path, *, recompress: bool) -> Path:
    """Write the wheel to `folder`. What the build has deflated is not deflated again.

    With `recompress` it is, to the bytes that kiln gives a verbatim file.
    """
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        source, raw = stack.enter_context(ZipFile(wheel)), stack.enter_context(wheel.open("rb"))
        archive = stack.enter_context(ZipFile(folder / wheel.name, "w"))
        pool = stack.enter_context(ThreadPoolExecutor(len(os.sched_getaffinity(0))))
        members = {info.filename: info for info in source.infolist() if not info.is_dir()}
        records = [n for n in members if n.endswith(".dist-info/RECORD") and n.count("/") == 1]
        if len(records) != 1:
            raise StepError(f"{wheel.name} is not a wheel: it needs one .dist-info/RECORD")
        dist_info, listing = records[0].removesuffix("RECORD"), io.StringIO()
        names = sorted(members.keys() - records, key=lambda n: (n.startswith(dist_info), n))
        rows = csv.writer(listing, lineterminator="\n")
        for start in range(0, len(names), _BATCH):
            batch = [members[name] for name in names[start : start + _BATCH]]
            for info, sha256, data in pool.map(lambda m: _pack(source, m, recompress), batch):
                first = 0 if data else _data_offset(raw, members[info.filename])
                _append(archive, info, _pieces(data or raw, first, info.compress_size))
                encoded = base64.urlsafe_b64encode(sha256).rstrip(b"=").decode()
                rows.writerow([info.filename, f"sha256={encoded}", info.file_size])
        rows.writerow([records[0], "", ""])
        archive.writestr(_entry(records[0], 0), listing.getvalue())
    return folder / wheel.name


def _entry(name: str, mode: int) -> ZipInfo:
    info = ZipInfo(name, (1980, 1, 1, 0, 0, 0))
    info.compress_type = ZIP_DEFLATED
    info.external_attr = (stat.S_IFREG | (0o755 if mode & 0o100 else 0o644)) << 16
    return info


def _pack(source: ZipFile, member: ZipInfo, recompress: bool) -> _Packed:
    info, digest = _entry(member.filename, member.external_attr >> 16), hashlib.sha256()
    info.CRC, info.file_size = member.CRC, member.file_size
    is_kept = member.compress_type == ZIP_DEFLATED and not recompress
    data = tempfile.SpooledTemporaryFile(_PIECE)  # noqa: SIM115
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    with source.open(member) as content:
        while piece := content.read(_PIECE):
            digest.update(piece)
            data.write(b"" if is_kept else compressor.compress(piece))
    data.write(compressor.flush())
    info.compress_size = member.compress_size if is_kept else data.tell()
    return _Packed(info, digest.digest(), None if is_kept else data)


def _data_offset(raw: IO[bytes], member: ZipInfo) -> int:
    raw.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", raw.read(4))))


def _pieces(stream: IO[bytes], first: int, size: int) -> Iterator[bytes]:
    stream.seek(first)
    return (stream.read(min(_PIECE, size - start)) for start in range(0, size, _PIECE))


def _append(archive: ZipFile, info: ZipInfo, data: Iterator[bytes]) -> None:
    """Add a member that is compressed already, for which zipfile has no function."""
    assert archive.fp is not None
    info.header_offset = archive.start_dir
    archive.fp.write(info.FileHeader())
    archive.fp.writelines(data)
    archive.filelist.append(info)
    archive.start_dir = archive.fp.tell()
