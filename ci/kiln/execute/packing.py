"""Packs wheels, install prefixes and folders into image layers whose bytes never vary.

All files of a layer have one time, which is a hash of the layer's content. So a cache that compares
times for equality, as Python's bytecode does, sees every change. No reproducible time can be later
than every cache, so docker/build_tool.py takes care of ninja and make."""

import hashlib
import io
import os
import posixpath
import shutil
import tarfile
import tempfile
import zlib
from base64 import urlsafe_b64encode
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO, Literal
from zipfile import BadZipFile, ZipExtFile, ZipFile

import installer
from installer.destinations import WheelDestination
from installer.exceptions import InstallerError
from installer.records import Hash, InvalidRecordEntry, RecordEntry, parse_record_file
from installer.scripts import Script
from installer.sources import WheelContentElement, WheelFile
from installer.utils import Scheme, construct_record_file, fix_shebang

from kiln import resources
from kiln.errors import InputError, KilnError
from kiln.files import EPOCH, sha256_file, sha256_json
from kiln.oci.image import Image, Layer
from kiln.oci.layers import Folders, opened
from kiln.plan.runtime import BUILD_TOOL, BUILD_TOOLS, MARKS, REAL_TOOLS, wrapper
from kiln.plan.steps import VENV, WORKSPACE, Copy
from kiln.sources.tree import Tree

_PYTHON = f"{VENV}/bin/python"

Part = Literal["kernels", "rest"]

# Files of a size between these are inflated ahead of their turn, in so much memory for each core.
_SMALLEST, _LARGEST, _AHEAD = 1 << 16, 32 << 20, 32 << 20
# A layer's time is in these 17 years. They start two days into 1980, which zip takes in any zone.
_EARLIEST, _SECONDS = EPOCH + 2 * 24 * 3600, 1 << 29
# Folders of every image, which a file must not replace.
_ROOTS = "/ /etc /home /opt /root /srv /usr /usr/bin /usr/local /usr/local/bin /usr/share /var"


@dataclass(frozen=True)
class File:
    # Its bytes, or the archive and the member that hold them.
    content: bytes | tuple[ZipFile, str]
    is_executable: bool = False

    @property
    def size(self) -> int:
        if isinstance(self.content, bytes):
            return len(self.content)
        return self.content[0].getinfo(self.content[1]).file_size

    @property
    def crc(self) -> int:
        if isinstance(self.content, bytes):
            return zlib.crc32(self.content)
        return self.content[0].getinfo(self.content[1]).CRC

    def open(self) -> IO[bytes]:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return self.content[0].open(self.content[1])


def site_packages(python: str) -> str:
    return f"{VENV}/lib/python{python}/site-packages"


def files_of(archive: ZipFile, project: str, python: str) -> dict[str, File]:
    """Each path in the image, without its first slash."""
    for name in archive.namelist():
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{name} lies outside the wheel")
    site, wheel = site_packages(python), _WithoutBytecode(archive)
    folders = {"purelib": site, "platlib": site, "scripts": f"{VENV}/bin", "data": VENV}
    listed = parse_record_file(wheel.read_dist_info("RECORD").splitlines())
    hashes = {name: digest for name, digest, _ in listed if digest.startswith("sha256=")}
    listing = _Listing(archive, folders | {"headers": f"{VENV}/include/{project}"}, hashes)
    installer.install(wheel, listing, {"INSTALLER": b"kiln\n"})
    return listing.files


class _WithoutBytecode(WheelFile):
    """`installer` leaves out __pycache__ too, but with a raw warning for each file."""

    def get_contents(self) -> Iterator[WheelContentElement]:
        listed = super().get_contents()
        return (each for each in listed if "__pycache__" not in each[0][0].split("/")[:-1])


@dataclass
class _Listing(WheelDestination):
    archive: ZipFile
    folders: dict[str, str]
    # From the wheel's own RECORD, which pip keeps too.
    hashes: dict[str, str]
    files: dict[str, File] = field(default_factory=dict)

    def write_script(
        self, name: str, module: str, attr: str, section: Literal["console", "gui"]
    ) -> RecordEntry:
        name, content = Script(name, module, attr, section).generate(_PYTHON, "posix")
        return self._add("scripts", name, File(content, True))

    def write_file(
        self, scheme: Scheme, path: object, stream: BinaryIO, is_executable: bool
    ) -> RecordEntry:
        if scheme == "scripts":
            with fix_shebang(stream, _PYTHON) as fixed:
                return self._add(scheme, str(path), File(fixed.read(), is_executable))
        if isinstance(stream, ZipExtFile):
            file = File((self.archive, stream.name), is_executable)
            return self._add(scheme, str(path), file, self.hashes.get(stream.name))
        return self._add(scheme, str(path), File(stream.read(), is_executable))

    def finalize_installation(
        self, scheme: Scheme, record_file_path: str, records: Iterable[tuple[Scheme, RecordEntry]]
    ) -> None:
        def prefix(other: Scheme) -> str | None:
            way = posixpath.relpath(self.folders[other], self.folders[scheme])
            return None if other == scheme else f"{way}/"

        self._add(scheme, record_file_path, File(construct_record_file(records, prefix).read()))

    def _add(self, scheme: str, name: str, file: File, digest: str | None = None) -> RecordEntry:
        path = posixpath.normpath(f"{self.folders[scheme]}/{name}")
        if not path.startswith(f"{self.folders[scheme]}/"):
            raise ValueError(f"{name} lies outside the wheel")
        if self.files.setdefault(path[1:], file) is not file:
            raise FileExistsError(f"it writes {path} twice")
        if digest is None:
            with file.open() as stream:
                hashed = hashlib.file_digest(stream, "sha256").digest()  # type: ignore[call-overload]
            digest = f"sha256={urlsafe_b64encode(hashed).decode().rstrip('=')}"
        return RecordEntry(name, Hash.parse(digest), file.size)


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
    beneath: Folders | None = None,
) -> list[WheelLayer]:
    """One layer for the wheel, after one for its `kernels` files if it has any."""
    folder, site = Path(tempfile.mkdtemp(dir=work)), site_packages(python).lstrip("/")
    write = partial(_write_tar, beneath or Folders())
    try:
        with ExitStack() as stack:
            files = files_of(stack.enter_context(ZipFile(wheel)), wheel.name.split("-")[0], python)
            files |= _wrapped_tools(files)
            if bytecode:
                compiled = stack.enter_context(ZipFile(bytecode))
                files |= {name: File((compiled, name)) for name in compiled.namelist()}
            native = {p: files.pop(p) for name in kernels if (p := f"{site}/{name}") in files}
            parts = [("kernels", native, f"kernels of {wheel.name}"), ("rest", files, wheel.name)]
            return [
                WheelLayer(*Layer.write(folder / part, partial(write, own)), description)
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


def package_layer(
    installed: Path, pin: str, work: Path, beneath: Folders
) -> tuple[WheelLayer, list[str]]:
    """The layer of one output of docker/packages.py, and the paths of its files."""
    with ZipFile(installed) as archive:
        files = {
            each.filename: File((archive, each.filename), bool(each.external_attr >> 16 & 0o100))
            for each in archive.infolist()
        }
        if wrapped := _wrapped_tools(files):
            # A `setup` may run the tool before the image's last stage adds this script.
            script = File((resources.DOCKER / BUILD_TOOL).read_bytes())
            files |= wrapped | {f"{REAL_TOOLS[1:]}/{BUILD_TOOL}": script}
        path = Path(tempfile.mkdtemp(dir=work), "package")
        layer = WheelLayer(*Layer.write(path, partial(_write_tar, beneath, files)), pin)
    return layer, sorted(_placed(name, beneath) for name in files)


def joined_layer(
    layers: Sequence[WheelLayer], is_kept: Callable[[int, str], bool], work: Path
) -> WheelLayer:
    """One layer with the files of these, and their times. `is_kept` takes an index and a path."""

    def write(target: IO[bytes]) -> None:
        written = set[str]()
        with _archive(target) as archive:
            for index, each in enumerate(layers):
                with opened(each.layer) as source:
                    for member in source:
                        if member.name not in written and is_kept(index, member.name):
                            written.add(member.name)
                            archive.addfile(member, source.extractfile(member))

    path = Path(tempfile.mkdtemp(dir=work), "packages")
    return WheelLayer(*Layer.write(path, write), ", ".join(sorted(e.description for e in layers)))


def prefix_layers(tar: Path, prefix: str, work: Path, beneath: Folders) -> list[WheelLayer]:
    """The step has already packed its files in a normal form."""

    def write(target: IO[bytes]) -> None:
        with tarfile.open(tar) as source, _archive(target) as archive:
            given = source.getmembers()
            files = {_placed(each.name, beneath): each for each in given if not each.isdir()}
            time, mark = _time_of(sha256_file(tar)), _mark(prefix)
            files[mark.name] = mark
            empty = [beneath.resolve(each.name).lstrip("/") for each in given if each.isdir()]
            for name in _with_folders(files, empty):
                if member := files.get(name):
                    content = source.extractfile(member) if member.size else None
                    member.name, member.mtime, member.pax_headers = name, time, {}
                    archive.addfile(member, content)
                else:
                    archive.addfile(_folder(name, beneath, time))

    try:
        path = Path(tempfile.mkdtemp(dir=work), "prefix")
        return [WheelLayer(*Layer.write(path, write), prefix)]
    except FileExistsError as error:
        raise KilnError(f"{prefix} cannot be installed: {error}", "Fix its build.") from error


def copies_layer(copies: Sequence[Copy], folders: Folders, work: Path) -> WheelLayer:
    """The layer of `runtime.files`, with each file where a Dockerfile's COPY would put it."""
    scratch, files = Path(tempfile.mkdtemp(dir=work)), dict[str, Path]()
    for index, copy in enumerate(copies):
        copy.tree.copy_to(source := scratch / "files" / str(index))
        files |= {_copy_target(copy, name, folders): source / name for name in copy.tree.files}
    parents = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
    if both := parents & files.keys():
        raise InputError(
            f"runtime.files makes {min(both)} both a file and a folder",
            "To copy a file into a folder, end the folder's path with a slash.",
        )
    with tarfile.open(tar := scratch / "files.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        time, mark = _time_of([copy.inputs for copy in copies]), _mark("runtime.files")
        for name in _with_folders([mark.name, *(path.lstrip("/") for path in files)]):
            if name == mark.name:
                archive.addfile(_as_root(time, mark))
            elif source_file := files.get(f"/{name}"):
                archive.add(source_file, name, filter=partial(_as_root, time))
            else:
                archive.addfile(_folder(name, folders, time))
    shutil.rmtree(scratch / "files")
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, "runtime.files")


def workspace_tar(files: Tree, work: Path) -> Path:
    """A tar of the tests' files, to be unpacked at the root. Links stay links."""
    folder = Path(tempfile.mkdtemp(dir=work))
    files.copy_to(folder / "files")
    with tarfile.open(folder / "files.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        as_root = partial(_as_root, _time_of(files.files))
        archive.add(folder / "files", WORKSPACE.lstrip("/"), filter=as_root)
    shutil.rmtree(folder / "files")
    return folder / "files.tar"


def workspace_layer(files: Tree, work: Path) -> WheelLayer:
    tar = workspace_tar(files, work)
    diff_id = f"sha256:{sha256_file(tar)}"
    return WheelLayer(Layer.compress(tar), diff_id, "the tests' files")


def around(top: str, folders: Folders) -> Folders:
    """The links and owners of an image that matter to files below `top`."""
    tops, links = [PurePosixPath(top)], dict[str, str]()

    def matters(path: str) -> bool:
        return any(
            each.is_relative_to(path) or PurePosixPath(path).is_relative_to(each) for each in tops
        )

    while found := {p: to for p, to in folders.links.items() if p not in links and matters(p)}:
        links |= found
        for path, to in found.items():
            target = PurePosixPath(posixpath.normpath(PurePosixPath(path).parent / to))
            below = [each.relative_to(path) for each in tops if each.is_relative_to(path)]
            tops += [target / rest for rest in below] or [target]
    owners = {path: owner for path, owner in folders.owners.items() if matters(path)}
    return Folders(links=links, owners=owners)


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


def layers_of(image: Image) -> list[WheelLayer]:
    descriptions = [entry["created_by"] for entry in image.config["history"]]
    return list(map(WheelLayer, image.layers, image.config["rootfs"]["diff_ids"], descriptions))


def _wrapped_tools(files: Mapping[str, File]) -> dict[str, File]:
    """The files that put a wrapper in the place of each build tool among these."""
    found = {}
    for tool in BUILD_TOOLS:
        if real := files.get(program := f"{VENV[1:]}/bin/{tool}"):
            found[f"{REAL_TOOLS[1:]}/{tool}"] = real
            found[program] = File(wrapper(tool).encode(), is_executable=True)
    return found


def _write_tar(beneath: Folders, given: Mapping[str, File], target: IO[bytes]) -> None:
    files = {_placed(name, beneath): file for name, file in given.items()}
    names, time = _with_folders(files), _time_of({name: f.crc for name, f in files.items()})
    streams = _opened([files[name] for name in names if name in files])
    with _archive(target) as archive:
        for name in names:
            if file := files.get(name):
                member = tarfile.TarInfo(name)
                member.mtime, member.size = time, file.size
                member.mode = 0o755 if file.is_executable else 0o644
                with next(streams) as stream:
                    archive.addfile(member, stream)
            else:
                archive.addfile(_folder(name, beneath, time))


def _archive(target: IO[bytes]) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=target, mode="w", copybufsize=1 << 20)


def _placed(name: str, beneath: Folders) -> str:
    """Where a file lands by way of the image's links, which a folder in the layer would replace."""
    if not any(f"/{name}".startswith(f"{link}/") for link in beneath.links):
        return name
    folder, base = posixpath.split(name)
    return posixpath.join(beneath.resolve(folder), base).lstrip("/")


def _with_folders(files: Collection[str], empty: Collection[str] = ()) -> list[str]:
    """The layer's entries, in their order."""
    tops = {*empty, *(path.rpartition("/")[0] for path in files)}
    folders = {str(each) for top in tops for each in PurePosixPath(top, "-").parents[:-1]}
    if both := folders.intersection(files):
        raise FileExistsError(f"/{min(both)} is both a file and a folder")
    return sorted([*folders, *files], key=lambda name: name.split("/"))


def _time_of(content: object) -> int:
    return _EARLIEST + int(sha256_json(content), 16) % _SECONDS


def _mark(layer: str) -> tarfile.TarInfo:
    """An empty file, whose time tells docker/build_tool.py that a layer without a wheel changed."""
    return tarfile.TarInfo(f"{MARKS[1:]}/{sha256_json(layer)[:12]}")


def _folder(name: str, beneath: Folders, time: int) -> tarfile.TarInfo:
    (member := beneath.member(f"/{name}")).mtime = time
    return member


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


def _copy_target(copy: Copy, name: str, folders: Folders) -> str:
    target = copy.target
    is_folder = target.endswith("/") or target in {*folders.links, *folders.owners, *_ROOTS.split()}
    path = posixpath.join(target, name) if is_folder or not copy.is_file else target
    folder, base = posixpath.split(path)
    return posixpath.join(folders.resolve(folder), base)


def _as_root(time: int, member: tarfile.TarInfo) -> tarfile.TarInfo:
    """The same member, owned by root and readable by any user."""
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", time
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
