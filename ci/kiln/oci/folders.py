"""What a layer must know of the folders beneath it.

A layer's folder hides a link of the same name, such as /bin or /usr/local/cuda, and replaces a
folder's mode and owner.
"""

import posixpath
import tarfile
from collections.abc import Iterable

from pydantic import BaseModel

from kiln.oci.files import opened, path_of
from kiln.oci.image import Layer

_USUAL = (0o755, 0, 0)
_MOST_LINKS = 40


class Folders(BaseModel):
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
