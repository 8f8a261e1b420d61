"""The client of package indexes and of conda-forge.

Every request goes through the proxies and the CA bundle of the settings.
"""

import hashlib
import json
import math
import re
import shutil
import sys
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
from urllib3.exceptions import ReadTimeoutError

from kiln import process, resources
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import replacing
from kiln.settings import CONDA_CHANNEL, INDEX_VARIABLE, Settings
from kiln.sources import timeouts

_CHECK_MIRROR = "Check pip's index-url, your proxy and your CA bundle, then try again."

_UNSOLVABLE = 2


class Index:
    def __init__(self, settings: Settings, name: str = "", address: str = "") -> None:
        """Without a name, this is the index that the machine's pip uses, with its extra ones."""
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
            if (actual := download(session, package.url, temporary)) != sha256:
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
            # uv makes four tries, which share the timeout.
            env |= {
                "UV_HTTP_TIMEOUT": str(math.ceil(timeouts.SILENCE_SECONDS / 4)),
                "UV_HTTP_RETRIES": "3",
            }
            with timeouts.waiting_for(what := _named(" or ".join([self._main, *self._extra]))):
                result = process.run(
                    command,
                    env=env,
                    cwd=Path(work),
                    stdin="\n".join(requirements),
                    timeout=timeouts.TOTAL_SECONDS,
                )
        if result.code == 124:
            raise timeouts.NoAnswerError(what, timeouts.TOTAL_SECONDS)
        if not result.ok and re.search("timed out|network timeout", result.errors):
            raise timeouts.NoAnswerError(what, timeouts.SILENCE_SECONDS)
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
                with suppress(NoSuchProjectError), _request_timeout(_named(url)) as timeout:
                    client = PyPISimple(url, session=session)
                    found += client.get_project_page(name, timeout=timeout).packages
        return found

    def sha256_of(self, package: DistributionPackage) -> str:
        if known := package.digests.get("sha256"):
            return known
        with self.session() as session, tempfile.TemporaryDirectory() as work:
            return download(session, package.url, Path(work) / "file")

    @contextmanager
    def variables(self) -> Iterator[dict[str, str]]:
        """Yields the variables that give pip, uv and twine this index and the CA bundle."""
        env = proxies(self._settings)
        env |= {"UV_DEFAULT_INDEX": self._main, "PIP_INDEX_URL": self._main}
        if extra := " ".join(self._extra):
            env |= {"UV_INDEX": extra, "PIP_EXTRA_INDEX_URL": extra}
        with _ca_bundle_file(self._settings) as ca_file:
            trust = ("SSL_CERT_FILE", "PIP_CERT", "TWINE_CERT")
            yield env | (dict.fromkeys(trust, ca_file) if ca_file else {})

    @contextmanager
    def session(self) -> Iterator[requests.Session]:
        try:
            with http_session(self._settings) as session:
                yield session
        except requests.RequestException as error:
            raise ServiceError(f"the package index failed: {error}", _CHECK_MIRROR) from None

    def _packages(self, release: str) -> list[DistributionPackage]:
        name, _, version = release.partition("==")
        return [p for p in self.project(name) if version_of(p.version) == Version(version)]


def proxies(settings: Settings) -> dict[str, str]:
    return {name: url for name, url in settings.env.items() if name.endswith("_proxy")}


@contextmanager
def http_session(settings: Settings) -> Iterator[requests.Session]:
    with _ca_bundle_file(settings) as file, requests.Session() as opened:
        opened.verify = file or True
        opened.proxies = {name.removesuffix("_proxy"): v for name, v in proxies(settings).items()}
        yield opened


def download_archive(settings: Settings, url: str, name: str, target: Path) -> str:
    """Downloads the archive of a `url` source, and returns its SHA-256."""
    try:
        with http_session(settings) as session:
            return download(session, url, target)
    except requests.RequestException as error:
        status = error.response.status_code if error.response is not None else 0
        cause = f"{name} cannot be downloaded: {error}"
        if isinstance(error, ValueError) or (400 <= status < 500 and status not in (408, 429)):
            raise InputError(cause, "Correct the address. A login belongs in ~/.netrc.") from None
        raise ServiceError(cause, "Check your network and proxy, then try again.") from None


def download(session: requests.Session, url: str, target: Path) -> str:
    """Downloads a file, and returns its SHA-256."""
    # Some servers would otherwise send a .tar.gz as a compressed .tar, which has another hash.
    headers, digest = {"Accept-Encoding": "identity"}, hashlib.sha256()
    # A query may hold a token.
    with (
        _request_timeout(url.partition("?")[0]) as timeout,
        session.get(url, headers=headers, stream=True, timeout=timeout) as response,
    ):
        response.raise_for_status()
        with target.open("wb") as stream:
            for chunk in response.iter_content(1 << 20):
                digest.update(chunk)
                stream.write(chunk)
    return digest.hexdigest()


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


def resolve_conda(settings: Settings, subdir: str, specs: Sequence[str]) -> dict[str, str]:
    """Pins a conda-forge environment, as the hash of each file by its path in the channel.

    The solver is large, so it is installed only for this call.
    """
    with Index(settings).variables() as env, tempfile.TemporaryDirectory() as work:
        install = [find_uv(), "pip", "install", "--no-config", "--quiet", "--require-hashes"]
        install += ["--python", sys.executable, "--target", work, "--only-binary", ":all:"]
        install += ["--requirement", str(resources.DOCKER / "conda.txt")]
        solve = [sys.executable, "-B", "-P", str(resources.DOCKER / "conda_forge.py"), "solve"]
        env |= {"PYTHONPATH": work, CONDA_CHANNEL: settings.env.get(CONDA_CHANNEL, "")}
        with timeouts.waiting_for("conda-forge"):
            for command in (install, [*solve, subdir, *specs]):
                done = process.run(command, env=env, cwd=Path(work), timeout=timeouts.TOTAL_SECONDS)
                if not done.ok:
                    break
    if done.ok:
        return dict(json.loads(done.output))
    cause = f"{', '.join(specs)} cannot be resolved: {done.complaint}"
    if done.code == _UNSOLVABLE and command is not install:
        raise InputError(cause, "Correct these packages in conda_environments.")
    raise ServiceError(cause, f"Check ${CONDA_CHANNEL}, your proxy and your CA bundle.")


@contextmanager
def _ca_bundle_file(settings: Settings) -> Iterator[str | None]:
    with tempfile.NamedTemporaryFile("w", suffix=".pem", encoding="utf-8") as file:
        file.write(settings.ca_bundle)
        file.flush()
        yield file.name if settings.ca_bundle else None


@contextmanager
def _request_timeout(what: str) -> Iterator[float]:
    """Yields a request's timeout, which counts from the last byte that was received."""
    try:
        with timeouts.waiting_for(what):
            yield timeouts.SILENCE_SECONDS
    except requests.RequestException as error:
        # In the middle of a body, requests reports a timeout as a lost connection.
        if isinstance(error, requests.Timeout) or isinstance(error.__context__, ReadTimeoutError):
            raise timeouts.NoAnswerError(what, timeouts.SILENCE_SECONDS) from None
        raise


def _named(url: str) -> str:
    return f"the package index {url}"
