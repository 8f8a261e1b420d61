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
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    NoSuchProjectError,
    ProjectPage,
    PyPISimple,
)
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import ReadTimeoutError

from kiln import process, resources
from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import replacing, sha256_file
from kiln.settings import CONDA_CHANNEL, INDEX_VARIABLE, Settings
from kiln.sources import declared, timeouts

CHECK_MIRROR = "Check pip's index-url, your proxy and your CA bundle, then try again."

# A busy index is asked again. A silent one is not, as its timeout is long.
_RETRY = Retry(
    connect=0,
    read=False,
    other=0,
    status=3,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    respect_retry_after_header=False,
    raise_on_status=False,
)
_UNSOLVABLE = 2
_SMALL_WHEEL = 32 << 20


class Index:
    def __init__(self, settings: Settings, name: str = "", address: str = "") -> None:
        """Without a name, this is the index that the machine's pip uses, with its extra ones."""
        self._settings = settings
        main = settings.env.get("PIP_INDEX_URL", PYPI_SIMPLE_ENDPOINT)
        self.urls = [main, *settings.env.get("PIP_EXTRA_INDEX_URL", "").split()]
        if name:
            variable = INDEX_VARIABLE + re.sub("[-.]", "_", name.upper())
            self.urls = [settings.env.get(variable, address)]
            if not self.urls[0]:
                raise InputError(
                    f'the index "{name}" has no address',
                    f"Add it to the stack's `indexes`, or set {variable}.",
                )
        self._open: requests.Session | None = None
        self._hashes: dict[str, str] = {}
        # Like `project`, but each page is read once.
        self.cached_project = cache(self.project)

    def __str__(self) -> str:
        return _named(" or ".join(self.urls))

    def project(self, name: str) -> list[DistributionPackage]:
        """Returns a project's files on every index, in the order of the indexes."""
        with self.session() as session:
            return [file for url in self.urls for file in self._page(session, url, name)]

    def release_files(self, release: str, kind: str) -> list[DistributionPackage]:
        """Returns a release's files of one kind: "sdist" or "wheel".

        As for pip, NAME==1.0 also matches 1.0+cpu.
        """
        wanted = Requirement(release)
        if found := [
            file
            for file in self.cached_project(wanted.name)
            if file.package_type == kind
            and (version := version_of(file.version))
            and wanted.specifier.contains(version, prereleases=True)
        ]:
            return found
        raise InputError(
            f"the package index has no {kind} of {release}",
            "Check the name and the version, or use a git source.",
        )

    def files(self, release: str, kind: str) -> dict[str, str]:
        """Returns the name and hash of each of `release_files`. As in pip, a later index wins."""
        files = sorted(self.release_files(release, kind), key=lambda file: not file.is_yanked)
        return {name: self.sha256_of(file) for name, file in by_name(files).items()}

    def download(self, release: str, filename: str, sha256: str, target: Path) -> None:
        """Downloads a pinned file from whichever index has it with this hash."""
        named = [f for f in self.project(release.partition("==")[0]) if f.filename == filename]
        if not named:
            raise InputError(
                f"the package index no longer has {filename}",
                "Choose another version, or a mirror that has this one.",
            )
        likely = [file for file in named if file.digests.get("sha256", sha256) == sha256]
        with self.session() as session, replacing(target) as temporary:
            for file in reversed(likely or named[-1:]):
                if (actual := download(session, file.url, temporary)) == sha256:
                    return
            raise KilnError(
                f"{filename} has the hash {actual}, but the lock says {sha256}",
                "Find out why the file changed. To accept it, remove its entry from the lock.",
            )

    def requires_python(self, wheel: DistributionPackage) -> str | None:
        """Reads Requires-Python from a wheel's metadata, for an index whose pages leave it out.

        A large wheel is not downloaded for this.
        """
        with self.session() as session, tempfile.TemporaryDirectory() as work:
            file = Path(work, "file")
            if wheel.has_metadata:
                download(session, wheel.metadata_url, file)
                text = file.read_text("utf-8", "replace")
            elif download(session, wheel.url, file, limit=_SMALL_WHEEL):
                text = declared.in_archive(file, wheel.filename)(declared.METADATA) or ""
            else:
                return None
        return parse_email(text)[0].get("requires_python")

    def sha256_of(self, package: DistributionPackage) -> str:
        if known := package.digests.get("sha256") or self._hashes.get(package.url):
            return known
        with self.session() as session, tempfile.TemporaryDirectory() as work:
            self._hashes[package.url] = download(session, package.url, Path(work) / "file")
        return self._hashes[package.url]

    @contextmanager
    def variables(self) -> Iterator[dict[str, str]]:
        """Yields the variables that give pip, uv and twine this index and the CA bundle."""
        env = proxies(self._settings)
        main, *extra = self.urls
        env |= {"UV_DEFAULT_INDEX": main, "PIP_INDEX_URL": main}
        if extra:
            # Of two files with one name, pip takes the last and uv the first.
            env |= {"UV_INDEX": " ".join(extra[::-1]), "PIP_EXTRA_INDEX_URL": " ".join(extra)}
        with _ca_bundle_file(self._settings) as ca_file:
            trust = ("SSL_CERT_FILE", "PIP_CERT", "TWINE_CERT")
            yield env | (dict.fromkeys(trust, ca_file) if ca_file else {})

    @contextmanager
    def session(self) -> Iterator[requests.Session]:
        """Yields a session. Blocks inside this one share it, and so its connections."""
        outer = self._open
        try:
            with nullcontext(outer) if outer else http_session(self._settings) as self._open:
                for scheme in () if outer else ("http://", "https://"):
                    self._open.mount(scheme, HTTPAdapter(max_retries=_RETRY))
                yield self._open
        except requests.RequestException as error:
            raise ServiceError(f"the package index failed: {error}", CHECK_MIRROR) from None
        finally:
            self._open = outer

    def _page(self, session: requests.Session, url: str, name: str) -> list[DistributionPackage]:
        client = PyPISimple(url, session=session)
        if url.startswith("file:"):
            address = client.get_project_url(name)
            if not (page := _path_of(address) / "index.html").is_file():
                return []
            return ProjectPage.from_html(name, page.read_bytes(), address).packages
        try:
            with _request_timeout(_named(url)) as timeout:
                return client.get_project_page(name, timeout=timeout).packages
        except NoSuchProjectError:
            return []
        except requests.HTTPError as error:
            # An index in a bucket, such as PyTorch's, answers so for a project that it lacks.
            if len(self.urls) > 1 and getattr(error.response, "status_code", 0) == 403:
                return []
            raise


def by_name(files: Iterable[DistributionPackage]) -> dict[str, DistributionPackage]:
    """Keeps the last file of each name, so that one index decides its address and its hash."""
    return {file.filename: file for file in files}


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


def download(session: requests.Session, url: str, target: Path, limit: float = math.inf) -> str:
    """Downloads a file, and returns its SHA-256, or "" if it has more than `limit` bytes."""
    if url.startswith("file:"):
        try:
            return sha256_file(shutil.copyfile(_path_of(url), target))
        except OSError as error:
            raise requests.ConnectionError(error) from None
    # Some servers would otherwise send a .tar.gz as a compressed .tar, which has another hash.
    headers, digest = {"Accept-Encoding": "identity"}, hashlib.sha256()
    # A query may hold a token.
    with (
        _request_timeout(url.partition("?")[0]) as timeout,
        session.get(url, headers=headers, stream=True, timeout=timeout) as response,
    ):
        response.raise_for_status()
        if (size := response.headers.get("Content-Length", "")).isdecimal() and int(size) > limit:
            return ""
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
    # The solver's process can fail as it exits, after it has printed its whole answer.
    if done.ok or (command is not install and done.output.endswith("}\n")):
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


def _path_of(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


def _named(url: str) -> str:
    return f"the package index {url}"
