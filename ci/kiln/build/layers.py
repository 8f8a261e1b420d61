"""Installs a wheel into image layers whose bytes depend on the wheel alone."""

import io
import os
import tarfile
import tempfile
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from shutil import copyfileobj
from typing import IO, Literal
from zipfile import BadZipFile, ZipFile

from installer.exceptions import InstallerError
from installer.records import InvalidRecordEntry

from kiln.build.installing import File, files_of
from kiln.build.installing import site_packages as site_packages
from kiln.errors import KilnError
from kiln.files import EPOCH, sha256_json
from kiln.oci.image import Image, Layer
from kiln.plan.steps import layer_packing

Part = Literal["kernels", "rest"]

# Files of a size between these are inflated ahead of their turn, in so much memory for each core.
_SMALLEST, _LARGEST, _AHEAD = 1 << 16, 32 << 20, 32 << 20


@dataclass(frozen=True)
class WheelLayer:
    layer: Layer
    # The digest of the uncompressed tar, by which an image's config knows it.
    diff_id: str
    description: str


def wheel_layers(
    wheel: Path,
    python: str,
    kernels: Collection[str],
    work: Path,
    bytecode: Path | None = None,
    only: Part | None = None,
) -> list[WheelLayer]:
    """One layer for the wheel, after one for its `kernels` files if it has any."""
    folder, site = Path(tempfile.mkdtemp(dir=work)), site_packages(python).lstrip("/")
    try:
        with ExitStack() as stack:
            files = files_of(stack.enter_context(ZipFile(wheel)), wheel.name.split("-")[0], python)
            if bytecode:
                compiled = stack.enter_context(ZipFile(bytecode))
                files |= {name: File((compiled, name)) for name in compiled.namelist()}
            native = {p: files.pop(p) for name in kernels if (p := f"{site}/{name}") in files}
            parts = [("kernels", native, f"kernels of {wheel.name}"), ("rest", files, wheel.name)]
            return [
                WheelLayer(*Layer.write(folder / part, partial(_write_tar, own)), description)
                for part, own, description in parts
                if own and only in (None, part)
            ]
    except (
        InstallerError,
        InvalidRecordEntry,
        ValueError,
        KeyError,
        BadZipFile,
        zlib.error,
        FileExistsError,
    ) as error:
        raise KilnError(
            f"{wheel.name} cannot be installed: {error}", "Fix the build that makes this wheel."
        ) from error


def prefix_layers(tar: Path, prefix: str, work: Path) -> list[WheelLayer]:
    """The step has already packed its files in a normal form."""
    with tar.open("rb") as stream:
        path = Path(tempfile.mkdtemp(dir=work), "prefix")
        return [WheelLayer(*Layer.write(path, partial(copyfileobj, stream)), prefix)]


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


def _write_tar(files: Mapping[str, File], target: IO[bytes]) -> None:
    tops = {path.rpartition("/")[0] for path in files}
    folders = {str(each) for top in tops for each in PurePosixPath(top, "-").parents[:-1]}
    if both := folders & files.keys():
        raise FileExistsError(f"/{min(both)} is both a file and a folder")
    names = sorted([*folders, *files], key=lambda name: name.split("/"))
    streams = _opened([files[name] for name in names if name in files])
    with tarfile.TarFile(fileobj=target, mode="w", copybufsize=1 << 20) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.mtime, member.mode = EPOCH, 0o755
            if file := files.get(name):
                member.size, member.mode = file.size, 0o755 if file.is_executable else 0o644
                with next(streams) as stream:
                    archive.addfile(member, stream)
            else:
                member.type = tarfile.DIRTYPE
                archive.addfile(member)


def _opened(files: Sequence[File]) -> Iterator[IO[bytes]]:
    """Inflating is the slowest part of packing, so other cores do it ahead."""

    def read(file: File) -> IO[bytes]:
        with file.open() as stream:
            return io.BytesIO(stream.read())

    cores, held = os.cpu_count() or 1, 0
    due = deque(index for index, file in enumerate(files) if _SMALLEST < file.size <= _LARGEST)
    ahead: dict[int, Future[IO[bytes]]] = {}
    with ThreadPoolExecutor(cores) as pool:
        for index, file in enumerate(files):
            while due and held < min(cores, 16) * _AHEAD:
                early = due.popleft()
                held += files[early].size
                ahead[early] = pool.submit(read, files[early])
            held -= file.size if index in ahead else 0
            yield ahead.pop(index).result() if index in ahead else file.open()
