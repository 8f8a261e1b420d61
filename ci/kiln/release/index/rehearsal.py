"""Makes the command that installs a build from the index, and dry-runs it with pip and uv.

The command is written so that no other index can supply the build's wheels instead.
"""

import json
import platform
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError, hints
from kiln.masking import hide_login
from kiln.oci.reference import is_loopback
from kiln.release.index.pages import FLAT
from kiln.release.index.view import IndexBuild, IndexFile, Place
from kiln.settings import Settings
from kiln.sources.index import Index, find_uv
from kiln.wheels.tags import NEWEST_GLIBC, Target

_TIMEOUT = 3600
# Reading the metadata of a source release would run its code beside the credentials.
_DRY = ("--dry-run", "--only-binary", ":all:", "--target", "nowhere")
_OUTAGE = re.compile(r"Retrying|timed out|[Ff]ailed to (fetch|download|connect)|Server Error")
_UNMOVED = "The wheels are under their commit, and no channel has moved."


@dataclass(frozen=True)
class Install:
    """One file of each project, for one Python."""

    target: Target
    files: tuple[IndexFile, ...]
    pinned: tuple[str, ...]
    # Every file that fits this Python. A pure base wheel is built for each Python, and the engine
    # pins one.
    fitting: tuple[IndexFile, ...] = ()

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


class Rehearsal:
    def __init__(self, settings: Settings, url: str) -> None:
        """`url` is where this process reaches the index."""
        self.settings = settings
        self.url = url.removesuffix("/") + "/"

    def needs_flat_page(self, place: Place, file: IndexFile) -> bool:
        """Whether the server has no pages at folder addresses, so --find-links is needed."""
        if self.url.startswith("file:"):
            return False
        view = self.url + quote(place.folder)
        with Index(self.settings).session() as session:
            for page in (f"{file.project}/", FLAT):
                answer = session.get(view + page, timeout=60)
                if answer.ok and file.sha256 in answer.text:
                    return page == FLAT
        error = ServiceError if answer.status_code >= 500 else KilnError
        raise error(
            f"{view}{FLAT} does not list the wheels: the server answered {answer.status_code}",
            f"{_UNMOVED} Let anyone read the bucket, name its address with --url, or pass "
            f"{hints().option('--no-rehearse')}.",
        )

    def run(self, install: Install, place: Place, *, flat: bool) -> None:
        arguments = install.arguments(self.url, place, flat=flat)
        with Index(self.settings).variables() as env, tempfile.TemporaryDirectory() as work:
            for name, installer in (("pip", _pip), ("uv", _uv)):
                taken = dict(installer(install, arguments, env, Path(work)))
                for file in install.files:
                    got = taken.get(file.project, "from nowhere")
                    ours = [f for f in (file, *install.fitting) if f.project == file.project]
                    if not any(got in (f.sha256, f.version, f.name) for f in ours):
                        raise KilnError(
                            f"for {install.target}, {name} takes {file.project} {got} and not "
                            f"{file.name}",
                            f"{_UNMOVED} Remove that file from the other index.",
                        )


def installs(build: IndexBuild) -> list[Install]:
    found: dict[tuple[IndexFile, ...], Install] = {}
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


def _pip(
    install: Install, arguments: list[str], env: Mapping[str, str], work: Path
) -> Iterator[tuple[str, str]]:
    target = install.target
    command = [sys.executable, "-m", "pip", "install", *arguments, *_DRY, "--report", "report"]
    command += ["--quiet", "--no-cache-dir", "--disable-pip-version-check", "--no-input"]
    command += ["--python-version", f"{target.python}.99"]
    if (target.minor, target.machine) != (sys.version_info.minor, platform.machine()):
        # pip would evaluate markers for this machine, so other projects are left to uv.
        pinned = (file for file in install.files if file.project in install.pinned)
        command += ["--no-deps", *(f"{file.project}=={file.version}" for file in pinned)]
    _run("pip", [*command, *(f"--platform={tag}" for tag in target.platforms)], install, env, work)
    for each in json.loads((work / "report").read_bytes())["install"]:
        about, hashes = each["metadata"], each["download_info"]["archive_info"].get("hashes", {})
        # The text has the version and the hash, so that an error says what pip took.
        ours = {file.sha256 for file in (*install.files, *install.fitting)}
        sha256 = hashes.get("sha256")
        other = f"{about['version']} with the hash {sha256}"
        yield canonicalize_name(about["name"]), sha256 if sha256 in ours else other


def _uv(
    install: Install, arguments: list[str], env: Mapping[str, str], work: Path
) -> Iterator[tuple[str, str]]:
    target = install.target
    command = [find_uv(), "pip", "install", *arguments, *_DRY, "--no-config", "--no-cache"]
    command += ["--python", sys.executable, "--python-version", f"{target.python}.99"]
    command += ["--python-platform", f"{target.machine}-manylinux_2_{NEWEST_GLIBC}"]
    said = _run("uv", [*command, "--color", "never"], install, env, work)
    for name, version, url in re.findall(r"(?m)^ \+ ([\w.-]+)(?:==(\S+)| @ ([^\s#]+))", said):
        yield canonicalize_name(name), version or unquote(url.rpartition("/")[2])


def _run(
    name: str, command: list[str], install: Install, env: Mapping[str, str], work: Path
) -> str:
    done = process.run(command, env=env, cwd=work, timeout=_TIMEOUT)
    if not done.ok:
        error = ServiceError if _OUTAGE.search(done.errors) else KilnError
        complaint = hide_login(done.complaint)
        raise error(
            f"for {install.target}, {name} cannot install what was published:\n    {complaint}",
            f"{_UNMOVED} Fix the cause and run this again, or pass "
            f"{hints().option('--no-rehearse')}.",
        )
    return done.errors
