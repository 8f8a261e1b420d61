"""The kinds of pinned source, and the queries that a lock answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import shorten
from typing import Literal

from kiln.files import sha256_json
from kiln.sources.tree import Tree


@dataclass(frozen=True)
class FolderSource:
    path: str
    tree: Tree
    # Patterns for the files that reach the wheel unchanged, and that the build does not read.
    verbatim: tuple[str, ...] = ()
    # The stack's `submodules` and `unchecked`, which say what the folder may lack.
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
    # None means every submodule.
    submodules: tuple[str, ...] | None = None
    unchecked: tuple[str, ...] = ()
    # The crates that cargo takes from it, each as "NAME VERSION".
    crates: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"git {self.name}"


@dataclass(frozen=True)
class ReleaseSource:
    kind: str
    release: str
    filename: str
    pin: str
    # The name and the stack's address of a named index. Empty for the machine's own index.
    index: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind} {self.release}"


@dataclass(frozen=True)
class ArchiveSource:
    # `name` is as the stack writes it. `url` is an address, or a file's absolute path.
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
    """The source of a build that takes all it needs from the toolchain."""

    pin: str = "none"

    def __str__(self) -> str:
        return "the toolchain"


# The sources that are one file, known by its hash.
Download = ReleaseSource | ArchiveSource
PinnedSource = FolderSource | GitSource | Download | NoSource


Section = Literal[
    "images", "git", "archives", "sdists", "wheels", "requirements", "python", "conda", "crates"
]


@dataclass(frozen=True)
class LockQuery:
    """One thing that the lock pins, such as the commit of a ref.

    The key is made of what the stack says, so an edit there is a new query.
    """

    section: Section
    key: str
    # For git, where to fetch from and the ref. For a release, its index's name and address.
    # For an archive, where to fetch it from.
    # For requirements, the file of `source`. For Python, the version and then the requirements.
    # For conda, the platform's folder and then the packages. For crates, the manifest in `source`.
    arguments: tuple[str, ...] = ()
    source: PinnedSource | None = field(default=None, compare=False)
    # For Python: constraints, the packages to leave out, and the entries of pip's options.
    bounds: tuple[str, ...] = ()
    provided: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # For Python and wheels: the tag of the target that must install the answer.
    target: str = ""
    # For Python: the version to keep of each package, with its hashes if they can be kept too.
    preferred: Mapping[str, tuple[str, list[str]]] = field(default_factory=dict, compare=False)
    # For Python: the packages that `--update` names, and whether it names the whole query.
    updated: tuple[str, ...] = field(default=(), compare=False)
    is_renewed: bool = field(default=False, compare=False)


def describe(queries: Iterable[LockQuery]) -> str:
    texts = (f"{query.section.removesuffix('s')} {query.key}" for query in queries)
    return "; ".join(shorten(text, 200, placeholder=" ...") for text in dict.fromkeys(texts))
