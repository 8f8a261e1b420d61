"""Looks up and downloads releases on the package index that the settings name."""

import math
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from packaging.version import InvalidVersion, Version
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    NoSuchProjectError,
    PyPISimple,
)

from kiln import process
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import replacing
from kiln.settings import INDEX_VARIABLE, Settings
from kiln.sources import http, waiting

_CHECK_MIRROR = "Check pip's index-url, your proxy and your CA bundle, then try again."


class Index:
    def __init__(self, settings: Settings, name: str = "", address: str = "") -> None:
        """Without a name, it is this machine's own."""
        self._settings = settings
        self._main = settings.env.get("PIP_INDEX_URL", PYPI_SIMPLE_ENDPOINT)
        self._extra = settings.env.get("PIP_EXTRA_INDEX_URL", "").split()
        if name:
            variable = INDEX_VARIABLE + re.sub("[-.]", "_", name.upper())
            self._main, self._extra = settings.env.get(variable, address), []
            if not self._main:
                raise InputError(
                    f'the index "{name}" has no address',
                    f"Add it to the stack's `indexes`, or set {variable}.",
                )

    def files(self, release: str, kind: str) -> dict[str, str]:
        """The names and hashes of a release's files of one kind: "sdist" or "wheel"."""
        packages = (each for each in self._packages(release) if each.package_type == kind)
        found = {package.filename: self.sha256_of(package) for package in packages}
        if not found:
            raise InputError(
                f"the package index has no {kind} of {release}",
                "Check the name and the version, or use a git source.",
            )
        return found

    def download(self, release: str, filename: str, sha256: str, target: Path) -> None:
        with self.session() as session, replacing(target) as temporary:
            packages = (p for p in self._packages(release) if p.filename == filename)
            if (package := next(packages, None)) is None:
                raise InputError(
                    f"the package index no longer has {filename}",
                    "Choose another version, or a mirror that has this one.",
                )
            if (actual := http.download(session, package.url, temporary)) != sha256:
                raise KilnError(
                    f"{filename} has the hash {actual}, but the lock says {sha256}",
                    "Find out why the file changed. To accept it, remove its entry from the lock.",
                )

    def resolve(
        self,
        python: str,
        requirements: Sequence[str],
        bounds: Sequence[str],
        provided: Sequence[str],
    ) -> dict[str, list[str]]:
        """Pin requirements and their dependencies, for any platform: requirement -> hashes.

        What is `provided` is left out, with all that only it would bring.
        """
        command = [find_uv(), "pip", "compile", "-", "--no-config", "--quiet", "--universal"]
        command += ["--python-version", python, "--generate-hashes", "--no-header", "--no-annotate"]
        # Reading the metadata of a source release would run its code outside a container.
        command += ["--only-binary", ":all:", "--no-python-downloads"]
        never = [f"{name}; sys_platform == 'never'" for name in provided]
        with self.variables() as env, tempfile.TemporaryDirectory() as work:
            for option, lines in (("constraints", bounds), ("overrides", never)):
                if lines:
                    Path(work, option).write_text("\n".join(lines), encoding="utf-8")
                    command += [f"--{option}", option]
            command += [f"--no-emit-package={name}" for name in provided]
            # Its four tries share the limit.
            env |= {
                "UV_HTTP_TIMEOUT": str(math.ceil(waiting.SILENCE_SECONDS / 4)),
                "UV_HTTP_RETRIES": "3",
            }
            with waiting.waiting_for(what := _named(" or ".join([self._main, *self._extra]))):
                result = process.run(
                    command,
                    env=env,
                    cwd=Path(work),
                    stdin="\n".join(requirements),
                    timeout=waiting.TOTAL_SECONDS,
                )
        if result.code == 124:
            raise waiting.NoAnswerError(what, waiting.TOTAL_SECONDS)
        if not result.ok and re.search("timed out|network timeout", result.errors):
            raise waiting.NoAnswerError(what, waiting.SILENCE_SECONDS)
        if not result.ok:
            cause = f"{', '.join(requirements)} cannot be resolved: {result.complaint}"
            if "No solution" in result.errors:
                raise InputError(cause, "Correct these python_packages. Each must have a wheel.")
            raise ServiceError(cause, _CHECK_MIRROR)
        entries = [
            line.split("--hash=sha256:") for line in result.output.replace("\\\n", "").splitlines()
        ]
        return {name.strip(): sorted(map(str.strip, hashes)) for name, *hashes in entries if hashes}

    def project(self, name: str) -> list[DistributionPackage]:
        found = []
        with self.session() as session:
            for url in (self._main, *self._extra):
                with suppress(NoSuchProjectError), http.limited(_named(url)) as timeout:
                    client = PyPISimple(url, session=session)
                    found += client.get_project_page(name, timeout=timeout).packages
        return found

    def sha256_of(self, package: DistributionPackage) -> str:
        if known := package.digests.get("sha256"):
            return known
        with self.session() as session, tempfile.TemporaryDirectory() as work:
            return http.download(session, package.url, Path(work) / "file")

    @contextmanager
    def variables(self) -> Iterator[dict[str, str]]:
        """What points pip and uv to this index, and has them and twine trust the CA bundle."""
        env = http.proxies(self._settings)
        env |= {"UV_DEFAULT_INDEX": self._main, "PIP_INDEX_URL": self._main}
        if extra := " ".join(self._extra):
            env |= {"UV_INDEX": extra, "PIP_EXTRA_INDEX_URL": extra}
        with http.ca_file(self._settings) as ca_file:
            trust = ("SSL_CERT_FILE", "PIP_CERT", "TWINE_CERT")
            yield env | (dict.fromkeys(trust, ca_file) if ca_file else {})

    @contextmanager
    def session(self) -> Iterator[requests.Session]:
        try:
            with http.session(self._settings) as session:
                yield session
        except requests.RequestException as error:
            raise ServiceError(f"the package index failed: {error}", _CHECK_MIRROR) from None

    def _packages(self, release: str) -> list[DistributionPackage]:
        name, _, version = release.partition("==")
        return [p for p in self.project(name) if version_of(p.version) == Version(version)]


def _named(url: str) -> str:
    return f"the package index {url}"


def find_uv() -> str:
    if found := shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv"):
        return found
    raise KilnError(
        "locking python_packages and testing an install need uv, which is not installed",
        "Install it beside kiln (pip install uv), or put it on PATH.",
    )


def version_of(text: str | None) -> Version | None:
    try:
        return Version(text or "")
    except InvalidVersion:
        return None
