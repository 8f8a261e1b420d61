"""Packs a step's output, so that its bytes depend on the names and contents of its files alone.

The output is a wheel, an install prefix, which becomes a tar file, or a folder of kernels.
"""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import stat
import struct
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from console import Console, StepError

_PIECE = 1 << 20
# How many files are packed at once, each in memory or in a temporary file.
_BATCH = 64
_PREFIX_FILE = "prefix/files.tar"


class _Packed(NamedTuple):
    info: ZipInfo
    sha256: bytes
    # None for a file that keeps the compressed bytes that it came with.
    data: IO[bytes] | None


def repack(wheel: Path, folder: Path, *, recompress: bool) -> Path:
    """Write the wheel to `folder`, with a fixed order, times, modes and RECORD.

    Deflated files keep their compressed bytes. With `recompress` they are deflated again, in the
    way that kiln deflates a verbatim file.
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


def pack_prefix(made: Path, prefix: str, epoch: int, out: Path) -> None:
    top, paths = made / prefix.lstrip("/"), sorted(made.rglob("*"))
    for path in paths:
        if not (path.is_relative_to(top) or (path in top.parents and not path.is_symlink())):
            raise StepError(f"the build wrote /{path.relative_to(made)}, which is outside {prefix}")
    if not any(path.is_file() for path in paths):
        raise StepError(f"the build wrote nothing to $KILN_OUT{prefix}")
    (out / _PREFIX_FILE).parent.mkdir(parents=True)
    with tarfile.open(out / _PREFIX_FILE, "w", format=tarfile.PAX_FORMAT) as archive:
        for path in paths:
            member = tarfile.TarInfo(str(path.relative_to(made)))
            member.mtime = epoch
            member.mode = 0o755 if path.lstat().st_mode & 0o100 else 0o644
            if path.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
                archive.addfile(member)
            elif path.is_dir():
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            else:
                member.size = path.stat().st_size
                with path.open("rb") as stream:
                    archive.addfile(member, stream)


def install_prefixes(needs: Path, prefixes: Mapping[str, str]) -> None:
    """Unpack the install prefixes of other steps, and add them to the search paths."""
    for step, prefix in prefixes.items():
        # /opt/rocm and /usr/local/cuda are links, which tar would replace with folders.
        unpack = ["tar", "--keep-directory-symlink", "--no-overwrite-dir", "-C", "/", "-xf"]
        subprocess.run([*unpack, needs / step / _PREFIX_FILE], check=True)
        triplet = f"lib/{os.uname().machine}-linux-gnu"
        os.environ["PATH"] += "".join(
            f":{f}" for f in _prefix_folders(prefix, "bin", "sbin", "libexec")
        )
        libraries = _prefix_folders(prefix, "lib", "lib64", triplet)
        settings = (f"{each}/pkgconfig" for each in ("lib", "lib64", triplet, "share"))
        for name, folders in {
            "LD_LIBRARY_PATH": libraries,
            "PKG_CONFIG_PATH": _prefix_folders(prefix, *settings),
            "CMAKE_PREFIX_PATH": [prefix],
        }.items():
            os.environ[name] = ":".join([*folders, os.environ.get(name, "")]).rstrip(":")


def copy_without_links(console: Console, folder: Path, out: Path) -> None:
    """Copy a folder as plain files, as a wheel can hold no links.

    A library with several names is kept once. Each other name becomes a tiny library that loads it.
    """
    names: dict[Path, list[Path]] = {}
    for path in _linked_files(console, folder, ()):
        names.setdefault(path.resolve(), []).append(out / path.relative_to(folder))
    for file, targets in names.items():
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        if len(targets) > 1 and (soname := _soname(file)) is not None:
            # The library's own path comes first, as its RUNPATH is relative to that.
            own = out / os.path.relpath(file, folder.resolve())
            _keep_once(console, file, soname, sorted(targets, key=lambda each: each != own))
        else:
            for target in targets:
                shutil.copy2(file, target)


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


def _linked_files(console: Console, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not any(
            each.is_relative_to(path.resolve()) for each in (*above, folder.resolve())
        ):
            yield from _linked_files(console, path, (*above, folder.resolve()))
        else:
            console.warn(f"{path.name} is left out: it leads to no file, or in a circle")


def _soname(file: Path) -> str | None:
    """A shared library's SONAME, which may be empty. None for any other file."""
    with file.open("rb") as stream:
        if stream.read(4) != b"\x7fELF":
            return None
    command = ["readelf", "--wide", "--program-headers", "--dynamic", str(file)]
    shown = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"}).stdout
    if b"DYN (Shared object" not in shown or b" INTERP " in shown:
        return None
    found = re.search(rb"\(SONAME\).*\[([^/\n]+)\]", shown)
    return os.fsdecode(found[1]) if found else ""


def _keep_once(console: Console, file: Path, soname: str, targets: list[Path]) -> None:
    """Copy a library under its SONAME, which others link to, with stubs for its other names."""
    kept = targets[0].with_name(soname or targets[0].name)
    shutil.copy2(file, kept)
    for target in (each for each in targets if each != kept):
        if target.name == kept.name:
            # The loader would take a stub of this name for the library that the stub needs.
            shutil.copy2(file, target)
            continue
        search = f"$ORIGIN/{os.path.relpath(kept.parent, target.parent)}".removesuffix("/.")
        link = ["ld", "-shared", "-z", "noexecstack", "--no-as-needed", "--enable-new-dtags"]
        link += ["-rpath", search, "-L", str(kept.parent), f"-l:{kept.name}", "-o", str(target)]
        console.run(link)


def _prefix_folders(prefix: str, first: str, *others: str) -> list[str]:
    """The first of these folders, and the others that exist."""
    return [f"{prefix}/{first}", *(f"{prefix}/{e}" for e in others if Path(prefix, e).is_dir())]
