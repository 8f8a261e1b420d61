"""Reads an image's layers without unpacking them: their files, folders and packages."""

import gzip
import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

import zstandard
from pydantic import BaseModel

from kiln.oci.image import Layer

_USUAL = (0o755, 0, 0)
_MOST_LINKS = 40
STATUS = "/var/lib/dpkg/status"
_DIST_INFO = re.compile(
    r"(.*/(?:site|dist)-packages/)(\.wh\.)?([^/-]+)-([^/]+)\.dist-info(/METADATA)?"
)


class Folders(BaseModel):
    """What a new layer must know of the folders beneath it.

    A folder in a layer hides a link of the same name, such as /bin or /usr/local/cuda, and replaces
    the mode and owner of an existing folder.
    """

    # Each link to a folder, and its target.
    links: dict[str, str] = {}
    # The mode, user and group of each folder that differs from the usual.
    owners: dict[str, tuple[int, int, int]] = {}

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> "Folders":
        members: dict[str, tarfile.TarInfo] = {}
        for layer in layers:
            with opened(layer) as archive:
                for member in archive:
                    members.pop(path_of(member).replace("/.wh.", "/"), None)
                    if member.isdir() or member.issym():
                        members[path_of(member)] = member
        owners = {path: (m.mode, m.uid, m.gid) for path, m in members.items() if m.isdir()}
        every = cls(links={path: m.linkname for path, m in members.items() if m.issym()})
        return cls(
            links={path: to for path, to in every.links.items() if every.resolve(path) in owners},
            owners={path: owner for path, owner in owners.items() if owner != _USUAL},
        )

    def resolve(self, path: str) -> str:
        done, rest, followed = "/", path.split("/"), 0
        while rest:
            here = posixpath.normpath(posixpath.join(done, rest.pop(0)))
            if (target := self.links.get(here)) and (followed := followed + 1) <= _MOST_LINKS:
                here, rest = "/" if target.startswith("/") else done, target.split("/") + rest
            done = here
        return done

    def member(self, folder: str) -> tarfile.TarInfo:
        """An entry for a resolved folder that leaves it as it is, or creates it."""
        member = tarfile.TarInfo(folder.lstrip("/"))
        member.type = tarfile.DIRTYPE
        member.mode, member.uid, member.gid = self.owners.get(folder, _USUAL)
        return member


@dataclass
class Inventory:
    """An image's system and Python packages, from the files of its layers in their order."""

    _system: list[str] = field(default_factory=list)
    _python: set[tuple[str, str, str]] = field(default_factory=set)

    def note(self, path: str, content: bytes) -> None:
        """Takes note of one file. Only dpkg's status file needs its whole content."""
        if path == STATUS:
            paragraphs = content.decode(errors="replace").split("\n\n")
            entries = [dict(re.findall(r"(?m)^(\w+): (.*)", each)) for each in paragraphs]
            self._system = [
                f"{entry.get('Package')}={entry.get('Version')}"
                for entry in entries
                if entry.get("Status", "").endswith(" installed")
            ]
        elif found := _DIST_INFO.fullmatch(path):
            change = self._python.discard if found[2] else self._python.add
            change((found[1], found[3], found[4]))

    def packages(self) -> list[str]:
        python = {f"{name}=={version}" for _, name, version in self._python}
        return [*sorted(self._system), *sorted(python)]


def files_of(layer: Layer) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Each regular file's path, size and content. The content is valid until the next file."""
    with opened(layer) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield path_of(member), member.size, content


def path_of(member: tarfile.TarInfo) -> str:
    return f"/{member.name.removeprefix('./').lstrip('/')}"


@contextmanager
def opened(layer: Layer) -> Iterator[tarfile.TarFile]:
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(layer.file.open("rb"))
        if layer.media_type.endswith("zstd"):
            stream = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        elif layer.media_type.endswith("gzip"):
            stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream))
        # Both decompressors can seek forward, which is much quicker than tarfile's stream mode.
        yield stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
