"""The questions that a lock answers, such as the commit of a ref."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Literal

from kiln.sources.kinds import PinnedSource

Section = Literal[
    "images", "git", "archives", "sdists", "wheels", "requirements", "python", "conda", "crates"
]


@dataclass(frozen=True)
class Want:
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


def describe(wants: Iterable[Want]) -> str:
    return "; ".join(
        shorten(f"{want.section.removesuffix('s')} {want.key}", 200, placeholder=" ...")
        for want in wants
    )
