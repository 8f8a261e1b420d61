"""A step's source, pinned: a folder, a commit, an archive, or a file on the package index."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import shorten
from typing import Literal

from kiln.files import sha256_json
from kiln.sources.tree import Tree

# MERGED: (kinds)


@dataclass(frozen=True)
class FolderSource:
    path: str
    tree: Tree
    # Patterns for the files that reach the wheel unchanged, and that the build does not read.
    verbatim: tuple[str, ...] = ()
    # The stack's keys of these names, which say what the folder may lack.
    submodules: tuple[str, ...] | None = None
    unchecked: tuple[str, ...] = ()

    @cached_property
    def verbatim_files(self) -> Tree:
        return self.tree.matching(self.verbatim)

    @cached_property
    def pin(self) -> str:
        return sha256_json(self.tree.files)

    def __str__(self) -> str:
        return f"path {self.path}"


@dataclass(frozen=True)
class GitSource:
    name: str
    url: str
    # The commit. It is empty, like a release's hash, while the lock lacks it.
    pin: str
    # None stands for all.
    submodules: tuple[str, ...] | None = None
    unchecked: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"git {self.name}"


@dataclass(frozen=True)
class ReleaseSource:
    kind: str
    release: str
    filename: str
    pin: str
    # The name of its index, and the address that the stack gives, unless it is this machine's own.
    index: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.release}"


@dataclass(frozen=True)
class ArchiveSource:
    # As the stack writes it, and resolved: an address, or a file's absolute path.
    name: str
    url: str
    pin: str
    # The address is in no key, so a build must not learn anything from the file's name.
    filename: str = "archive"

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")

    def __str__(self) -> str:
        return f"url {self.name}"


@dataclass(frozen=True)
class NoSource:
    """For a build that takes all it needs from the toolchain."""

    pin: str = "none"

    def __str__(self) -> str:
        return "the toolchain"


# The sources that are one file, known by its hash.
Download = ReleaseSource | ArchiveSource
PinnedSource = FolderSource | GitSource | Download | NoSource


# MERGED: (wants) The questions that a lock answers, such as the commit of a ref.

Section = Literal[
    "images", "git", "archives", "sdists", "wheels", "requirements", "python", "conda", "crates"
]


@dataclass(frozen=True)
class LockQuery:
    """One question that the lock answers. Its text is the key, so an edited one is a new one."""

    section: Section
    key: str
    # For git, where to fetch from and the ref. For a release, its index's name and address.
    # For an archive, where to fetch it from.
    # For requirements, the file of `source`. For Python, the version and then the requirements.
    # For conda, the platform's folder and then the packages. For crates, the manifest in `source`.
    arguments: tuple[str, ...] = ()
    source: PinnedSource | None = field(default=None, compare=False)
    # For Python: limits on what is brought in, and what must not be.
    bounds: tuple[str, ...] = ()
    provided: tuple[str, ...] = ()


def describe(wants: Iterable[LockQuery]) -> str:
    return "; ".join(
        shorten(f"{want.section.removesuffix('s')} {want.key}", 200, placeholder=" ...")
        for want in wants
    )
