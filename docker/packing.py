"""Repacks a wheel so that its bytes depend on its files alone, and adds the kernels to it."""

import base64
import csv
import hashlib
import io
import platform
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from console import StepError


def repack(wheel: Path, added: Mapping[str, Path], folder: Path) -> Path:
    """Write the wheel to `folder`. With `added` files, it is for this platform only."""
    stem, _, platforms = wheel.stem.rpartition("-")
    retag = bool(added) and platforms == "any"
    if retag:
        platforms = f"linux_{platform.machine()}"
    target = folder / f"{stem}-{platforms}.whl"
    folder.mkdir(parents=True)
    with ZipFile(wheel) as source, ZipFile(target, "w") as archive:
        members = {info.filename: info for info in source.infolist() if not info.is_dir()}
        records = [n for n in members if n.endswith(".dist-info/RECORD") and n.count("/") == 1]
        if len(records) != 1:
            raise StepError(f"{wheel.name} is not a wheel: it needs one .dist-info/RECORD")
        record = records[0]
        dist_info = record.removesuffix("RECORD")
        rows = []
        names = (members.keys() | added.keys()) - {record}
        for name in sorted(names, key=lambda name: (name.startswith(dist_info), name)):
            content: IO[bytes]
            if name in added:
                status = added[name].stat()
                content, size, mode = added[name].open("rb"), status.st_size, status.st_mode
            else:
                info = members[name]
                content, size, mode = source.open(info), info.file_size, info.external_attr >> 16
            with content:
                retagged = retag and name == f"{dist_info}WHEEL"
                stream = _retag(content, platforms) if retagged else content
                rows.append(_write(archive, name, stream, size, mode))
        listing = io.StringIO()
        csv.writer(listing, lineterminator="\n").writerows([*rows, (record, "", "")])
        _write(archive, record, io.BytesIO(listing.getvalue().encode()), 0, 0)
    return target


def _retag(content: IO[bytes], platforms: str) -> IO[bytes]:
    lines = []
    for line in content.read().decode().splitlines():
        if line.startswith("Tag:"):
            line = f"{line.rpartition('-')[0]}-{platforms}"
        elif line.startswith("Root-Is-Purelib:"):
            line = "Root-Is-Purelib: false"
        lines.append(f"{line}\n")
    return io.BytesIO("".join(lines).encode())


def _write(
    archive: ZipFile, name: str, content: IO[bytes], size: int, mode: int
) -> tuple[str, str, str]:
    """Add one file, and return its row of RECORD."""
    info = ZipInfo(name, (1980, 1, 1, 0, 0, 0))
    info.compress_type = ZIP_DEFLATED
    info.external_attr = (stat.S_IFREG | (0o755 if mode & 0o100 else 0o644)) << 16
    # Told the size beforehand, zipfile picks the 64-bit format where it is needed.
    info.file_size = size
    digest = hashlib.sha256()
    with archive.open(info, "w") as stream:
        while chunk := content.read(1 << 20):
            digest.update(chunk)
            stream.write(chunk)
    encoded = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return name, f"sha256={encoded}", str(info.file_size)
