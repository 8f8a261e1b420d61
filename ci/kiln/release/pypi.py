"""Uploads a release's engine wheels and sdist to PyPI, after checking that PyPI takes them all."""

import re
import sys
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import InvalidSdistFilename, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage

from kiln import process
from kiln.binaries.elf import printable
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import sha256_file
from kiln.masking import without_logins
from kiln.plan.steps import SDIST
from kiln.receipt import RECEIPT, read
from kiln.release import identity
from kiln.release.channel import require_tag
from kiln.release.index.wheel_set import Wheel, WheelSet, is_local, unsupported_systems
from kiln.settings import Settings
from kiln.sources.index import Index, version_of
from kiln.stack.fields import PLATFORMS
from kiln.wheels.tags import Target

_UPLOAD_URL = "https://upload.pypi.org/legacy/"
_PYPI_HOSTS = ("upload.pypi.org", "test.pypi.org")
# PyPI's limits. A project can ask it for larger files.
_LARGEST_FILE, _LONGEST_SUMMARY, _LONGEST_LABEL = 100 << 20, 512, 32


@dataclass(frozen=True)
class Sdist:
    """An sdist that is about to be published."""

    path: Path
    project: str
    version: Version
    sha256: str
    metadata: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Sdist":
        try:
            project, version = parse_sdist_filename(path.name)
            with tarfile.open(path) as archive:
                found = [m for m in archive if re.fullmatch(r"[^/]+/PKG-INFO", m.name)]
                if len(found) != 1 or not (stream := archive.extractfile(found[0])):
                    raise ValueError("an sdist needs one PKG-INFO at its top")
                metadata = stream.read()
            if (stated := Version(parse_email(metadata)[0].get("version", ""))) != version:
                raise ValueError(f"it says it is version {stated}")
        except (ValueError, OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise InputError(f"{path} cannot be read: {error}", "Build it again.") from None
        return cls(path, project, version, sha256_file(path), metadata)


@dataclass
class Uploaded:
    dry_run: bool
    uploaded: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    # Where the wheels will not install.
    limits: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        verb = "would upload" if self.dry_run else "uploaded"
        lines = [f"already there: {name}" for name in self.present]
        lines += [f"{verb} {name}" for name in self.uploaded]
        return "".join(f"{line}\n" for line in (*lines, *self.limits))


class Pypi:
    def __init__(
        self,
        settings: Settings,
        upload_url: str | None,
        index_url: str | None,
        variables: Mapping[str, str],
    ) -> None:
        """Pins are checked against PyPI itself, as a mirror may also serve private packages.

        `variables` are those of the CI job, which may have an identity for trusted publishing.
        """
        if upload_url and not index_url:
            # PyPI takes uploads on a host of their own.
            site = upload_url.replace("://upload.", "://").removesuffix("/")
            index_url = site.removesuffix("/legacy") + "/simple/"
        self._index = Index(settings, "pypi-upload", index_url or PYPI_SIMPLE_ENDPOINT)
        self._upload_url, self._variables = upload_url, variables
        # Another server has rules of its own for names, metadata and sizes.
        self._is_pypi = urlsplit(upload_url or _UPLOAD_URL).hostname in _PYPI_HOSTS
        self._files = cache(self._index.project)

    def publish(
        self,
        wheel_sets: Sequence[WheelSet],
        folders: Sequence[Path],
        tags: Sequence[str],
        *,
        dry_run: bool,
    ) -> Uploaded:
        """`folders` are searched for the sdist."""
        if find_spec("twine") is None:
            raise KilnError("twine is not installed", "Install it beside kiln: pip install twine")
        done, wheels = Uploaded(dry_run), _chosen(wheel_sets, tags)
        for wheel, platforms in wheels.items():
            self._check(wheel, platforms)
        sdists = _sdists(folders, list(wheels), wheel_sets[0].commit)
        # The largest is the likeliest to be refused. The sdist comes last, so that pip never
        # compiles it for want of a wheel that is still on its way.
        files: list[Wheel | Sdist] = [
            *sorted(wheels, key=lambda w: -w.path.stat().st_size),
            *sdists,
        ]
        due = [file for file in files if not self._is_present(file)]
        done.present = [file.path.name for file in files if file not in due]
        for file in due if self._is_pypi else ():
            if problems := list(_refusals(file)):
                raise InputError(
                    f"PyPI would refuse {file.path.name}: {printable('; '.join(problems))}",
                    "Correct that in the project, and build again.",
                )
        if due:
            self._twine("check", *(str(file.path.absolute()) for file in due))
        for file in due:
            if not dry_run:
                self._upload(file.path)
            done.uploaded.append(file.path.name)
        done.limits = unsupported_systems(wheel.path.name for wheel in wheels)
        done.limits += [
            f"{file.path.name} is over 100 MiB, which PyPI takes only if it has raised the limit."
            for file in due
            if dry_run and self._is_pypi and file.path.stat().st_size > _LARGEST_FILE
        ]
        if not sdists:
            done.limits.append(
                "There is no sdist, so pip installs nothing where no wheel fits. "
                f"Build the target {SDIST} into another folder, and name that one too."
            )
        return done

    def _is_present(self, file: Wheel | Sdist) -> bool:
        """Whether the index has this file. Raises if another file has taken its place."""
        for held in self._files(file.project):
            # A release has one sdist, however its name is spelled.
            is_sdist = isinstance(file, Sdist) and not held.filename.endswith(".whl")
            if held.filename == file.path.name or (
                is_sdist and version_of(held.version) == file.version
            ):
                if self._index.sha256_of(held) == file.sha256:
                    return True
                raise KilnError(
                    f"the index already has {held.filename}, with other bytes",
                    "A file there never changes. Release a new version.",
                )
        return False

    def _upload(self, path: Path) -> None:
        """Without a password, a job that has an identity uses trusted publishing."""
        login, refusal = {}, None
        if self._variables.get(identity.GITHUB_URL) and not self._variables.get("TWINE_PASSWORD"):
            # Each file gets a token of its own, as the uploads before it may have outlasted one.
            with self._index.session() as session:
                try:
                    url = self._upload_url or _UPLOAD_URL
                    token = identity.upload_token(session, url, self._variables)
                    login = {"TWINE_USERNAME": "__token__", "TWINE_PASSWORD": token}
                except identity.UntrustedPublisherError as error:
                    # The runner may still have a login in .pypirc or in its keyring.
                    refusal = error
        options = ["--non-interactive", "--disable-progress-bar"]
        options += ["--repository-url", self._upload_url] if self._upload_url else []
        try:
            self._twine("upload", *options, str(path.absolute()), login=login)
        except KilnError as error:
            if refusal is None or "HTTPError" in error.cause:
                raise
            raise refusal from None

    def _check(self, wheel: Wheel, platforms: Sequence[str]) -> None:
        name = wheel.path.name
        if any(tag.platform.startswith("linux") for tag in parse_wheel_filename(name)[3]):
            raise InputError(
                f"PyPI takes no wheel without a manylinux tag, such as {name}",
                "Fix what the build's warning about the tag names.",
            )
        for requirement in wheel.requires:
            if requirement.url or is_local(requirement):
                raise _unmet(wheel, requirement, "anyone")
        for platform in platforms:
            targets = Target.all_on(PLATFORMS.get(platform, "x86_64"), sys.version_info.minor)
            gaps = [
                (target, [r for r in wheel.requires if not self._has(r, target)])
                for target in targets
                if target.takes(name, wheel.requires_python)
            ]
            # A wheel for any Python need not work on those that its dependencies lack.
            if gaps and all(unmet for _, unmet in gaps):
                raise _unmet(wheel, gaps[0][1][0], str(gaps[0][0]))

    def _has(self, requirement: Requirement, target: Target) -> bool:
        def meets(file: DistributionPackage) -> bool:
            version = version_of(file.version)
            return (
                version is not None
                and not (file.is_yanked or version.local)
                and requirement.specifier.contains(version, prereleases=True)
                and target.takes(file.filename, file.requires_python)
            )

        return not target.needs(requirement) or any(map(meets, self._files(requirement.name)))

    def _twine(self, *arguments: str, login: Mapping[str, str] | None = None) -> None:
        with self._index.variables() as env:
            # Another repository name would send the upload to an index that was not checked.
            env |= {"TWINE_REPOSITORY": "pypi", **(login or {})}
            done = process.run([sys.executable, "-m", "twine", "--no-color", *arguments], env=env)
        if not done.ok:
            said = done.output + done.errors
            is_refused = arguments[0] == "check" or any(
                sign in said for sign in ("HTTPError: 40", "HTTPError: 413", "NonInteractive")
            )
            raise (KilnError if is_refused else ServiceError)(
                f"twine {arguments[0]} failed: {done.complaint}",
                "Check that, and TWINE_PASSWORD. A second run uploads only what is missing.",
            )


def _chosen(wheel_sets: Sequence[WheelSet], tags: Sequence[str]) -> dict[Wheel, list[str]]:
    """The engine's wheels, and the platforms that each is for."""
    chosen: dict[str, tuple[Wheel, list[str]]] = {}
    for wheel_set in wheel_sets:
        wheel_set.require_clean()
        version = require_tag(tags, wheel_set.top_level.values(), wheel_set.commit)
        for platform, wheels in wheel_set.platforms.items():
            for wheel in (w for w in wheels if wheel_set.top_level.get(w.project) == version):
                if wheel.version.local:
                    raise InputError(
                        f"{wheel.path.name} has a local version, which PyPI refuses",
                        "Set default_variant in the stack, and name that variant's output.",
                    )
                first, platforms = chosen.setdefault(wheel.path.name, (wheel, []))
                if first.sha256 != wheel.sha256:
                    raise InputError(f"{first.path} and {wheel.path} differ", "Name one of them.")
                platforms.append(platform)
    declared = {
        name
        for wheel_set in wheel_sets
        if wheel_set.receipt
        for name in wheel_set.receipt.platforms
    }
    if missing := declared - {name for wheel_set in wheel_sets for name in wheel_set.platforms}:
        raise InputError(f"there is no wheel for {min(missing)}", "Name its build's output too.")
    for receipt in (wheel_set.receipt for wheel_set in wheel_sets if wheel_set.receipt):
        for python in receipt.pythons:
            target = Target.of(python, PLATFORMS[receipt.platform])
            if not any(target.takes(name, None) for name in chosen):
                raise InputError(f"there is no wheel for {target}", "Name its build's output too.")
    return dict(chosen[name] for name in sorted(chosen))


def _sdists(folders: Sequence[Path], wheels: Sequence[Wheel], commit: str | None) -> list[Sdist]:
    """The sdist of each of these projects, from builds' outputs or from beside the wheels."""
    versions, found = {wheel.project: wheel.version for wheel in wheels}, dict[str, Sdist]()
    outputs = [f.parent if f.name == "wheels" else f for f in map(Path.resolve, folders)]
    places = dict.fromkeys([*map(Path.resolve, folders), *(out / SDIST for out in outputs)])
    for place in places:
        for path in _sdist_files(place, commit):
            try:
                is_ours = parse_sdist_filename(path.name)[0] in versions
            except InvalidSdistFilename:
                is_ours = False
            if not is_ours:
                continue
            sdist = Sdist.read(path)
            if sdist.version != versions[sdist.project]:
                raise InputError(
                    f"{path} is not of the wheels' version {versions[sdist.project]}",
                    "Remove it, or build again.",
                )
            if (first := found.setdefault(sdist.project, sdist)).sha256 != sdist.sha256:
                raise InputError(f"{first.path} and {path} differ", "Name one of them.")
    return list(found.values())


def _sdist_files(folder: Path, commit: str | None) -> list[Path]:
    """The archives in a folder. In a build's output, those that its receipt lists, verified."""
    if not (folder / RECEIPT).is_file():
        return sorted(folder.glob("*.tar.gz"))
    if not is_sdist_output(folder):
        return []
    receipt = read(folder)
    if receipt.dirty or (commit and receipt.commit != commit):
        raise InputError(
            f"the sdist in {folder} was not built from the wheels' commit as it stands",
            "Remove that folder, or build again from a clean checkout.",
        )
    listed = {folder / Path(n).name: sha for n, sha in receipt.steps[-1].outputs.items()}
    for path, sha256 in listed.items():
        if not path.is_file() or sha256_file(path) != sha256:
            raise InputError(f"{path} is missing, or is not the receipt's", "Build again.")
    return list(listed)


def is_sdist_output(folder: Path) -> bool:
    """Whether this is the output of a build whose target was the sdist."""
    receipt = read(folder) if (folder / RECEIPT).is_file() else None
    return bool(receipt and receipt.target == SDIST and not receipt.wheels)


def _refusals(file: Wheel | Sdist) -> Iterator[str]:
    """What PyPI refuses in a file's name and metadata, and `twine check` lets pass."""
    start = f"{file.project.replace('-', '_')}-"
    if not file.path.name.startswith(start):
        yield f"its name must start with {start}, as a newer build back end writes it"
    raw, _ = parse_email(file.metadata)
    if len(raw.get("summary", "")) > _LONGEST_SUMMARY:
        yield f"its summary has over {_LONGEST_SUMMARY} characters"
    for label in raw.get("project_urls", {}):
        if len(label) > _LONGEST_LABEL:
            yield f'the label "{label}" of a URL has over {_LONGEST_LABEL} characters'
    for name in raw.get("classifiers", ()):
        if name.startswith("Private ::"):
            yield f'it has the classifier "{name}"'
        elif not _is_classifier(name):
            yield f'"{name}" is no classifier, by the installed trove-classifiers'
    for text in raw.get("requires_dist", ()):
        if "@" in text.partition(";")[0]:
            yield f"it requires a direct URL, in {without_logins(text)}"


def _is_classifier(name: str) -> bool:
    """PyPI's list is in the extra `pypi`. With twine alone, only PyPI can tell."""
    try:
        from trove_classifiers import classifiers
    except ImportError:
        return True
    return name in classifiers


def _unmet(wheel: Wheel, requirement: Requirement, user: str) -> KilnError:
    return KilnError(
        f"{wheel.path.name} requires {requirement}, which PyPI cannot give to {user}",
        "Build against a release that PyPI has, or publish to your own index only.",
    )
