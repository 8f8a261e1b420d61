"""Replaces some files of a wheel that kiln packed. The others are not compressed again."""

import base64
import copy
import csv
import hashlib
import io
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from zipfile import ZipFile, ZipInfo


def rewrite(
    wheel: Path, replaced: Mapping[str, bytes], target: Path, moved: Mapping[str, str] | None = None
) -> None:
    """Write the bytes that packing a wheel with these contents would have given.

    `moved` gives new names to folders at the top, each written with its slash.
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
                archive.writestr(info, contents[member.filename])
            elif info.filename != member.filename:
                info.file_size = member.file_size
                with source.open(member) as reader, archive.open(info, "w") as writer:
                    shutil.copyfileobj(reader, writer, 1 << 20)
            else:
                _copy_packed(source, member, end, archive)


def _updated(record: bytes, replaced: Mapping[str, bytes], new_name: Callable[[str], str]) -> bytes:
    listing = io.StringIO()
    writer = csv.writer(listing, lineterminator="\n")
    for name, *facts in csv.reader(io.StringIO(record.decode())):
        if (content := replaced.get(name)) is not None:
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            facts = [f"sha256={digest.decode()}", str(len(content))]
        writer.writerow([new_name(name), *facts])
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
