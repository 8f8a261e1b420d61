"""The command that installs a build from an index, and that no other index can answer instead."""

import platform
import shlex
import sys
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from kiln.errors import InputError
from kiln.oci.reference import is_loopback
from kiln.release.index.pages import FLAT
from kiln.release.index.view import Build, File, Place
from kiln.stack.fields import PLATFORMS
from kiln.wheels.target import Target


@dataclass(frozen=True)
class Install:
    """One of each project's files, for one Python."""

    target: Target
    files: tuple[File, ...]
    pinned: tuple[str, ...]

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
        projects, fitting = {file.project for file in files}, []
        machine = PLATFORMS.get(name) or platform.machine().replace("arm64", "aarch64")
        for target in Target.all_on(machine, sys.version_info.minor):
            taken = {f.project: f for f in files if target.takes(f.name, f.requires_python)}
            if taken.keys() == projects:
                fitting.append(Install(target, tuple(taken.values()), build.pinned))
        if not fitting:
            raise InputError(
                f"no Python on {name} can install all of {', '.join(file.name for file in files)}",
                "Publish the whole output of one build.",
            )
        for install in fitting:
            found.setdefault(install.files, install)
    return list(found.values())
