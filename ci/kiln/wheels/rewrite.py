"""Replaces some files of a wheel that kiln packed. The others are not compressed again."""

import base64
import csv
import hashlib
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile, ZipInfo


def rewrite(
    wheel: Path,
    replaced: Mapping[str, bytes],
    target: Path,
    moved: Mapping[str, str] | None = None,
    *,
    compress: bool = True,
) -> None:
    """Write the bytes that packing a wheel with these contents would have given.

    `moved` gives new names to folders at the top, each written with its slash. Without
    `compress`, the replaced files and RECORD are stored as they are.
    """

    def new_name(name: str) -> str:
        top, slash, rest = name.partition("/")
        return (moved or {}).get(top + slash, top + slash) + rest

    target.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(wheel) as source, ZipFile(target, "w") as archive:
        members = source.infolist()
        record = members[-1].filename
        contents = {**replaced, record: _updated(source.read(record), replaced, new_name)}
        ends = [*(member.header_offset for member in members[1:]), source.start_dir]
        for member, end in zip(members, ends, strict=True):
            info = ZipInfo(new_name(member.filename), member.date_time)
            info.compress_type, info.external_attr = member.compress_type, member.external_attr
            if member.filename in contents:
                archive.writestr(info, contents[member.filename], None if compress else ZIP_STORED)
            else:
                _copy_packed(source, member, end, archive, info)


def _updated(record: bytes, replaced: Mapping[str, bytes], new_name: Callable[[str], str]) -> bytes:
    listing = io.StringIO()
    writer = csv.writer(listing, lineterminator="\n")
    for name, *facts in csv.reader(io.StringIO(record.decode())):
        if (content := replaced.get(name)) is not None:
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            facts = [f"sha256={digest.decode()}", str(len(content))]
        writer.writerow([new_name(name), *facts])
    return listing.getvalue().encode()


def _copy_packed(
    source: ZipFile, member: ZipInfo, end: int, archive: ZipFile, info: ZipInfo
) -> None:
    """Copy a member's compressed bytes as `info`, for which zipfile has no function."""
    assert source.fp is not None
    assert archive.fp is not None
    info.CRC, info.file_size = member.CRC, member.file_size
    info.compress_size, info.header_offset = member.compress_size, archive.start_dir
    archive.fp.write(info.FileHeader())
    source.fp.seek(first := end - member.compress_size)
    for start in range(first, end, 1 << 20):
        archive.fp.write(source.fp.read(min(1 << 20, end - start)))
    archive.filelist.append(info)
    archive.start_dir = archive.fp.tell()
