"""Installs a wheel into image layers whose bytes depend on the wheel alone."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry
from installer.sources import WheelFile

from kiln.errors import KilnError
from kiln.files import EPOCH, link_or_copy, sha256_file, sha256_json
from kiln.oci.image import Image, Layer
from kiln.plan.steps import VENV, layer_packing


@dataclass(frozen=True)
class WheelLayer:
    layer: Layer
    # The digest of the uncompressed tar, by which an image's config knows it.
    diff_id: str
    description: str


def site_packages(python: str) -> str:
    return f"{VENV}/lib/python{python}/site-packages"


def wheel_layers(
    wheel: Path, python: str, kernels: Collection[str], work: Path, bytecode: Path | None = None
) -> list[WheelLayer]:
    """One layer for the wheel, after one for its `kernels` files if it has any."""
    folder = Path(tempfile.mkdtemp(dir=work))
    root = folder / "root"
    site = site_packages(python)
    _install(wheel, root, site)
    if bytecode:
        shutil.unpack_archive(bytecode, root, "zip")
    files = {path.relative_to(root) for path in root.rglob("*") if path.is_file()}
    native = files & {Path(site.lstrip("/"), name) for name in kernels}
    parts = [(native, f"kernels of {wheel.name}"), (files - native, wheel.name)]
    layers = [
        _pack(root, names, folder / f"{index}.tar", description)
        for index, (names, description) in enumerate(parts)
        if names
    ]
    shutil.rmtree(root)
    return layers


def prefix_layers(tar: Path, prefix: str, work: Path) -> list[WheelLayer]:
    """The step has already packed its files in a normal form."""
    copy = Path(tempfile.mkdtemp(dir=work), tar.name)
    link_or_copy(tar, copy)
    return [WheelLayer(Layer.compress(copy), f"sha256:{sha256_file(tar)}", prefix)]


def key(
    wheel: Mapping[str, str], python: str, kernels: Collection[str], bytecode: object = None
) -> str:
    """The hash of all that a wheel's layers depend on. `wheel` maps its name to its hash."""
    return sha256_json([wheel, python, sorted(kernels), bytecode, layer_packing()])


def as_image(layers: Sequence[WheelLayer], platform: str) -> Image:
    """An image of these layers alone, which is the form that a registry keeps."""
    os, _, architecture = platform.partition("/")
    config = {
        "architecture": architecture,
        "os": os,
        "rootfs": {"type": "layers", "diff_ids": [each.diff_id for each in layers]},
        "history": [{"created_by": each.description} for each in layers],
    }
    return Image(config, tuple(each.layer for each in layers))


def of_image(image: Image) -> list[WheelLayer]:
    descriptions = [entry["created_by"] for entry in image.config["history"]]
    return list(map(WheelLayer, image.layers, image.config["rootfs"]["diff_ids"], descriptions))


def _install(wheel: Path, root: Path, site: str) -> None:
    schemes = {
        "purelib": site,
        "platlib": site,
        "scripts": f"{VENV}/bin",
        "headers": f"{VENV}/include/{wheel.name.partition('-')[0]}",
        "data": VENV,
    }
    destination = SchemeDictionaryDestination(
        schemes, interpreter=f"{VENV}/bin/python", script_kind="posix", destdir=str(root)
    )
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                if name.startswith("/") or ".." in name.split("/"):
                    raise ValueError(f"{name} lies outside the wheel")
            installer.install(WheelFile(archive), destination, {"INSTALLER": b"kiln\n"})
    except (
        InstallerError,
        InvalidRecordEntry,
        ValueError,
        KeyError,
        zipfile.BadZipFile,
        FileExistsError,
    ) as error:
        raise KilnError(
            f"{wheel.name} cannot be installed: {error}", "Fix the build that makes this wheel."
        ) from error


def _pack(root: Path, files: Iterable[Path], tar: Path, description: str) -> WheelLayer:
    names = {name for file in files for name in (file, *file.parents[:-1])}
    with tarfile.open(tar, "w", format=tarfile.PAX_FORMAT) as archive:
        for name in sorted(names):
            path, member = root / name, tarfile.TarInfo(str(name))
            member.mtime = EPOCH
            member.mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            if path.is_dir():
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            else:
                member.size = path.stat().st_size
                with path.open("rb") as stream:
                    archive.addfile(member, stream)
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, description)
