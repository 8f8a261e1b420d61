"""Packs the tests' files, for a layer or for a container."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from kiln.build.layers import WheelLayer
from kiln.files import EPOCH, sha256_file
from kiln.oci.image import Layer
from kiln.plan.steps import WORKSPACE
from kiln.sources.tree import Tree


def pack(files: Tree, work: Path) -> Path:
    """A tar, to be unpacked at the root. Links stay links."""
    folder = Path(tempfile.mkdtemp(dir=work))
    files.copy_to(folder / "files")
    with tarfile.open(folder / "files.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.add(folder / "files", WORKSPACE.lstrip("/"), filter=_normal)
    shutil.rmtree(folder / "files")
    return folder / "files.tar"


def layer(files: Tree, work: Path) -> WheelLayer:
    tar = pack(files, work)
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, "the tests' files")


def _normal(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", EPOCH
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
