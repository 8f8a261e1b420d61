"""Lists the files that installing a wheel would write, and writes none of them."""

import hashlib
import io
import posixpath
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, BinaryIO, Literal
from zipfile import ZipExtFile, ZipFile

import installer
from installer.destinations import WheelDestination
from installer.records import Hash, RecordEntry, parse_record_file
from installer.scripts import Script
from installer.sources import WheelContentElement, WheelFile
from installer.utils import Scheme, construct_record_file, fix_shebang

from kiln.plan.steps import VENV

_PYTHON = f"{VENV}/bin/python"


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
