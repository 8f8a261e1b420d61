"""The command that installs a build from an index, and that no other index can answer instead."""

import shlex
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from kiln.errors import InputError
from kiln.oci.reference import is_loopback
from kiln.release.index.pages import FLAT
from kiln.release.index.view import Build, File, Place
from kiln.wheels.target import Target


@dataclass(frozen=True)
class Install:
    """One of each project's files, for one Python."""

    target: Target
    files: tuple[File, ...]
    pinned: tuple[str, ...]
    # All that it could take. A pure base wheel is built for each Python, and the engine pins one.
    fitting: tuple[File, ...] = ()

    def arguments(self, url: str, place: Place, *, flat: bool) -> list[str]:
        """A wheel is named by address and hash, unless the engine pins it by a local version."""
        view, parts = url + quote(place.folder), urlsplit(url)
        words = ["--find-links", view + FLAT] if flat else ["--extra-index-url", view]
        if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
            words += ["--trusted-host", parts.netloc]
        named = [f for f in self.files if f.project not in self.pinned]
        return words + [f"{f.project} @ {url}{quote(f.path)}#sha256={f.sha256}" for f in named]

    def command(self, url: str, place: Place, *, flat: bool) -> str:
        return shlex.join(["pip", "install", *self.arguments(url, place, flat=flat)])


def installs(build: Build) -> list[Install]:
    found: dict[tuple[File, ...], Install] = {}
    for name, files in build.platforms.items():
        fitting = [
            Install(target, tuple({f.project: f for f in taken}.values()), build.pinned, taken)
            for target, taken in build.served(name).items()
        ]
        if not fitting:
            raise InputError(
                f"no Python on {name} can install all of {', '.join(file.name for file in files)}",
                "Publish the whole output of one build.",
            )
        for install in fitting:
            found.setdefault(install.files, install)
    return list(found.values())
