"""Edits a wheel that kiln packed, without compressing its unchanged files again.

Two edits follow a build. Verbatim files replace the placeholders that the build got for them, and
the output of the kernels' step is added to the engine's wheel.
"""

import base64
import csv
import hashlib
import io
import json
import os
import stat
import struct
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from kiln.files import HashingWriter, sha256_json
from kiln.wheels import metadata

_PIECE = 1 << 20
# The size of deflate's window.
_WINDOW = 1 << 15
_CORES = os.cpu_count() or 1


_PLACEHOLDER_MARK = "kiln: this file is verbatim, so the build cannot read it"


def rewrite(
    wheel: Path,
    replaced: Mapping[str, bytes],
    target: Path,
    moved: Mapping[str, str] | None = None,
    *,
    compress: bool = True,
    added: Mapping[str, Path] | None = None,
) -> str:
    """Write a wheel with these contents, and return its hash.

    `moved` gives new names to folders at the top, each written with its slash. Without
    `compress`, the replaced files and RECORD are stored as they are.
    """

    def new_name(name: str) -> str:
        top, slash, rest = name.partition("/")
        return (moved or {}).get(top + slash, top + slash) + rest

    target.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(wheel) as source, target.open("wb") as file, ThreadPoolExecutor(_CORES) as pool:
        members = {member.filename: member for member in source.infolist()}
        *names, record = members
        if added:
            folder = record.removesuffix("RECORD")
            names = sorted({*names, *added}, key=lambda name: (name.startswith(folder), name))
        listed = csv.reader(io.StringIO(source.read(record).decode()))
        rows = {name: facts for name, *facts in listed}
        pack = partial(_packed, compress=compress)
        packed = dict(zip(replaced, pool.map(pack, replaced.values()), strict=True))
        hashed = HashingWriter(file.write)
        with ZipFile(cast(IO[bytes], hashed), "w") as archive:
            for name in names:
                info = _entry(new_name(name), members.get(name))
                if added and name in added:
                    rows[name] = _add_file(archive, info, added[name], pool)
                elif name in replaced:
                    content = replaced[name]
                    rows[name] = _record_row(hashlib.sha256(content).digest(), len(content))
                    _add_bytes(archive, info, content, packed[name])
                else:
                    _copy_packed(source, members[name], archive, info)
            content = _record_file(rows, [*names, record] if added else rows, new_name)
            _add_bytes(archive, _entry(new_name(record), members[record]), content, pack(content))
    return hashed.sha256


def data_offset(archive: ZipFile, member: ZipInfo) -> int:
    """Where a member's compressed bytes start."""
    assert archive.fp is not None
    archive.fp.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(sum(struct.unpack("<HH", archive.fp.read(4))))


def placeholder(name: str) -> bytes:
    """What a build finds in place of a verbatim file. It names the file, and fails if imported."""
    return f"raise RuntimeError({json.dumps(f'{_PLACEHOLDER_MARK}: {name}')})\n".encode()


def made_from_placeholder(raw_wheel: Path, names: Collection[str]) -> str | None:
    """The first member that the build made from a placeholder, and that is no plain copy."""
    with ZipFile(raw_wheel) as archive:
        copies = dict(_placeholder_copies(archive, names))
        others = (member for member in archive.namelist() if member not in copies)
        return next((n for n in others if holds(archive, n, [_PLACEHOLDER_MARK.encode()])), None)


def fill_verbatim(
    raw_wheel: Path,
    files: Mapping[str, bytes],
    target: Path,
    members: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """Replace each placeholder with its file, and these `members`. Returns all that it replaced."""
    with ZipFile(raw_wheel) as archive:
        real = {member: files[name] for member, name in _placeholder_copies(archive, files)}
    real |= members or {}
    rewrite(raw_wheel, real, target)
    return real


def add_kernels(wheel: Path, kernels: Path, machine: str, folder: Path) -> tuple[Path, list[str]]:
    """Write the wheel with the kernels, tagged for `machine`. Returns it and the added names."""
    paths = sorted(path for path in kernels.rglob("*") if path.is_file())
    files = {str(path.relative_to(kernels)): path for path in paths}
    stem, _, platform = wheel.stem.rpartition("-")
    replaced = {}
    if platform == "any":
        platform, name = f"linux_{machine}", f"{metadata.read(wheel).folder}/WHEEL"
        with ZipFile(wheel) as archive:
            text = archive.read(name).decode()
        tags = [line[4:].strip() for line in text.splitlines() if line.startswith("Tag:")]
        tags = [f"{tag.rpartition('-')[0]}-{platform}" for tag in tags]
        replaced[name] = metadata.with_fields(text, {"Tag": tags, "Root-Is-Purelib": ["false"]})
    rewrite(wheel, replaced, target := folder / f"{stem}-{platform}.whl", added=files)
    return target, list(files)


def kernels_in_package(wheel: Path, names: Collection[str]) -> list[str]:
    """The members among `names` that are installed under their own name in site-packages."""
    with ZipFile(wheel) as archive:
        found = {*names} & {*archive.namelist()}
    return sorted(n for n in found if not n.partition("/")[0].endswith((".data", ".dist-info")))


def kernels_hash(wheel: Path, names: Collection[str]) -> str:
    """A hash of these members of a wheel that kiln packed, made from RECORD and zip headers."""
    with ZipFile(wheel) as archive:
        listed = csv.reader(archive.read(archive.namelist()[-1]).decode().splitlines())
        rows = {name: facts for name, *facts in listed}
        members = [archive.getinfo(name) for name in sorted(names)]
    return sha256_json(
        [[m.filename, m.external_attr, m.CRC, rows.get(m.filename)] for m in members]
    )


def _entry(name: str, like: ZipInfo | None) -> ZipInfo:
    info = ZipInfo(name)
    if like:
        info.date_time, info.external_attr = like.date_time, like.external_attr
    return info


def _record_row(digest: bytes, size: int) -> list[str]:
    return [f"sha256={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()}", str(size)]


def _record_file(
    rows: Mapping[str, list[str]], names: Iterable[str], new_name: Callable[[str], str]
) -> bytes:
    listing = io.StringIO()
    lines = ([new_name(name), *rows[name]] for name in names if name in rows)
    csv.writer(listing, lineterminator="\n").writerows(lines)
    return listing.getvalue().encode()


def _packed(content: bytes, *, compress: bool) -> bytes | None:
    return _deflate(b"", content, True) if compress else None


def _deflate(before: bytes, piece: bytes, is_last: bool) -> bytes:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=before)
    end = zlib.Z_FINISH if is_last else zlib.Z_SYNC_FLUSH
    return compressor.compress(piece) + compressor.flush(end)


def _add_bytes(archive: ZipFile, info: ZipInfo, content: bytes, packed: bytes | None) -> None:
    info.compress_type = ZIP_STORED if packed is None else ZIP_DEFLATED
    data = content if packed is None else packed
    info.CRC, info.file_size, info.compress_size = zlib.crc32(content), len(content), len(data)
    _append(archive, info, [data])


def _add_file(archive: ZipFile, info: ZipInfo, file: Path, pool: ThreadPoolExecutor) -> list[str]:
    """Add a file, and return its RECORD row.

    Pieces of a fixed size are deflated in parallel, so the bytes do not depend on the core count.
    """
    status, digest, before = file.stat(), hashlib.sha256(), b""
    info.external_attr = (stat.S_IFREG | (0o755 if status.st_mode & 0o100 else 0o644)) << 16
    info.compress_type, info.file_size, info.CRC = ZIP_DEFLATED, status.st_size, 0
    with file.open("rb") as stream, tempfile.SpooledTemporaryFile(_PIECE) as spool:
        due, is_last = [], False
        while not is_last:
            piece = stream.read(_PIECE)
            is_last = stream.tell() >= status.st_size or not piece
            due.append(pool.submit(_deflate, before, piece, is_last))
            digest.update(piece)
            info.CRC, before = zlib.crc32(piece, info.CRC), piece[-_WINDOW:]
            while len(due) > (0 if is_last else 2 * _CORES):
                spool.write(due.pop(0).result())
        info.compress_size = spool.tell()
        _append(archive, info, _pieces(spool, 0, info.compress_size))
    return _record_row(digest.digest(), status.st_size)


def _copy_packed(source: ZipFile, member: ZipInfo, archive: ZipFile, info: ZipInfo) -> None:
    assert source.fp is not None
    info.CRC, info.file_size = member.CRC, member.file_size
    info.compress_type, info.compress_size = member.compress_type, member.compress_size
    _append(archive, info, _pieces(source.fp, data_offset(source, member), member.compress_size))


def _pieces(stream: IO[bytes], first: int, size: int) -> Iterator[bytes]:
    stream.seek(first)
    return (stream.read(min(_PIECE, size - start)) for start in range(0, size, _PIECE))


def _append(archive: ZipFile, info: ZipInfo, data: Iterable[bytes]) -> None:
    """Add a member that is compressed already, for which zipfile has no function."""
    assert archive.fp is not None
    info.header_offset = archive.start_dir
    archive.fp.write(info.FileHeader())
    for piece in data:
        archive.fp.write(piece)
    archive.filelist.append(info)
    archive.start_dir = archive.fp.tell()


def _placeholder_copies(archive: ZipFile, names: Collection[str]) -> Iterator[tuple[str, str]]:
    by_content = {placeholder(name): name for name in names}
    sizes = {len(content) for content in by_content}
    for member in archive.infolist():
        if member.file_size in sizes and (name := by_content.get(archive.read(member))):
            yield member.filename, name


def holds(archive: ZipFile, member: str, marks: Collection[bytes]) -> bool:
    """Whether a member's content has one of these marks."""
    longest, window = max(map(len, marks)), b""
    with archive.open(member) as stream:
        while chunk := stream.read(1 << 20):
            window = window[-longest:] + chunk
            if any(mark in window for mark in marks):
                return True
    return False
