"""Packs the tests' files, for a layer or for a container."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from kiln.execute.copies import normal
from kiln.execute.layers import WheelLayer
from kiln.files import sha256_file
from kiln.oci.image import Layer
from kiln.plan.steps import WORKSPACE
from kiln.sources.tree import Tree


def pack(files: Tree, work: Path) -> Path:
    """A tar, to be unpacked at the root. Links stay links."""
    folder = Path(tempfile.mkdtemp(dir=work))
    files.copy_to(folder / "files")
    with tarfile.open(folder / "files.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.add(folder / "files", WORKSPACE.lstrip("/"), filter=normal)
    shutil.rmtree(folder / "files")
    return folder / "files.tar"


def layer(files: Tree, work: Path) -> WheelLayer:
    tar = pack(files, work)
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, "the tests' files")
