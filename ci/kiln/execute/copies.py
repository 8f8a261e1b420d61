"""Packs `runtime.files` into a layer, where a Dockerfile's COPY would put them."""

import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from kiln.errors import InputError
from kiln.execute.layers import WheelLayer
from kiln.files import EPOCH, sha256_file
from kiln.oci.image import Layer
from kiln.oci.layers import Folders
from kiln.plan.steps import Copy

# Folders of every image, which a file must not replace.
_ROOTS = "/ /etc /home /opt /root /srv /usr /usr/bin /usr/local /usr/local/bin /usr/share /var"


def layer(copies: Sequence[Copy], folders: Folders, work: Path) -> WheelLayer:
    scratch, files = Path(tempfile.mkdtemp(dir=work)), dict[str, Path]()
    for index, copy in enumerate(copies):
        copy.tree.copy_to(source := scratch / "files" / str(index))
        files |= {_place(copy, name, folders): source / name for name in copy.tree.files}
    parents = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    if both := parents & files.keys():
        raise InputError(
            f"runtime.files makes {min(both)} both a file and a folder",
            "To copy a file into a folder, end the folder's path with a slash.",
        )
    with tarfile.open(tar := scratch / "files.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*parents, *files}):
            if path in files:
                archive.add(files[path], path.lstrip("/"), filter=normal)
            else:
                (member := folders.member(path)).mtime = EPOCH
                archive.addfile(member)
    shutil.rmtree(scratch / "files")
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, "runtime.files")


def _place(copy: Copy, name: str, folders: Folders) -> str:
    target = copy.target
    is_folder = target.endswith("/") or target in {*folders.links, *folders.owners, *_ROOTS.split()}
    path = posixpath.join(target, name) if is_folder or not copy.is_file else target
    folder, base = posixpath.split(path)
    return posixpath.join(folders.resolve(folder), base)


def normal(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Root's, and readable by any user."""
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", EPOCH
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
