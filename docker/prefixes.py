"""Packs an install prefix into a tar file that depends on its files alone, and installs one."""

import os
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

from console import StepError

_SEARCH_PATHS = {
    "LD_LIBRARY_PATH": "/lib",
    "PKG_CONFIG_PATH": "/lib/pkgconfig",
    "CMAKE_PREFIX_PATH": "",
}
_FILE = "prefix/files.tar"


def install(needs: Path, prefixes: Mapping[str, str]) -> None:
    for step, prefix in prefixes.items():
        # /opt/rocm and /usr/local/cuda are links, which tar would replace with folders.
        unpack = ["tar", "--keep-directory-symlink", "--no-overwrite-dir", "-C", "/", "-xf"]
        subprocess.run([*unpack, needs / step / _FILE], check=True)
        os.environ["PATH"] += f":{prefix}/bin"
        for name, folder in _SEARCH_PATHS.items():
            os.environ[name] = f"{prefix}{folder}:{os.environ.get(name, '')}".rstrip(":")


def pack(made: Path, prefix: str, epoch: int, out: Path) -> None:
    top, paths = made / prefix.lstrip("/"), sorted(made.rglob("*"))
    for path in paths:
        if not (path.is_relative_to(top) or (path in top.parents and not path.is_symlink())):
            raise StepError(f"the build wrote /{path.relative_to(made)}, which is outside {prefix}")
    if not any(path.is_file() for path in paths):
        raise StepError(f"the build wrote nothing to $KILN_OUT{prefix}")
    (out / _FILE).parent.mkdir(parents=True)
    with tarfile.open(out / _FILE, "w", format=tarfile.PAX_FORMAT) as archive:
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
