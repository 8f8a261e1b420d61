"""Replaces some files of a wheel that kiln packed. The others are not compressed again."""

import base64
import copy
import csv
import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from zipfile import ZipFile, ZipInfo


def rewrite(wheel: Path, replaced: Mapping[str, bytes], target: Path) -> None:
    """Write the bytes that packing a wheel with these contents would have given."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with ZipFile(wheel) as source, ZipFile(target, "w") as archive:
        members = source.infolist()
        record = members[-1].filename
        contents = {**replaced, record: _updated(source.read(record), replaced)}
        ends = [*(member.header_offset for member in members[1:]), source.start_dir]
        for member, end in zip(members, ends, strict=True):
            if member.filename in contents:
                info = ZipInfo(member.filename, member.date_time)
                info.compress_type, info.external_attr = member.compress_type, member.external_attr
                archive.writestr(info, contents[member.filename])
            else:
                _copy_packed(source, member, end, archive)


def _updated(record: bytes, replaced: Mapping[str, bytes]) -> bytes:
    listing = io.StringIO()
    writer = csv.writer(listing, lineterminator="\n")
    for row in csv.reader(io.StringIO(record.decode())):
        if (content := replaced.get(row[0])) is not None:
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            row = [row[0], f"sha256={digest.decode()}", str(len(content))]
        writer.writerow(row)
    return listing.getvalue().encode()


def _copy_packed(source: ZipFile, member: ZipInfo, end: int, archive: ZipFile) -> None:
    """Copy a member's header and compressed bytes, for which zipfile has no function."""
    assert source.fp is not None
    assert archive.fp is not None
    moved = copy.copy(member)
    moved.header_offset = archive.start_dir
    source.fp.seek(member.header_offset)
    for start in range(member.header_offset, end, 1 << 20):
        archive.fp.write(source.fp.read(min(1 << 20, end - start)))
    archive.filelist.append(moved)
    archive.start_dir = archive.fp.tell()
