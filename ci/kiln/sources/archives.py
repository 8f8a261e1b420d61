"""Fetches the archive of a `url` source."""

import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import requests

from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import sha256_file
from kiln.settings import Settings
from kiln.sources import http
from kiln.sources.kinds import ArchiveSource


def fetch(source: ArchiveSource, settings: Settings, downloads: Path) -> Path:
    """Put the archive in `downloads` under its hash, which must be its pin if it has one."""
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=downloads) as folder:
        file = Path(folder, "archive")
        if source.is_local:
            sha256 = sha256_file(shutil.copyfile(_local_file(source), file))
        else:
            sha256 = _download(source, settings, file)
        _require_pin(source, sha256)
        if not (tarfile.is_tarfile(file) or zipfile.is_zipfile(file)):
            raise InputError(
                f"{source.name} is not an archive that kiln can unpack",
                "Name a zip file, or a tar file that is plain or compressed by gzip, bzip2 or xz.",
            )
        return file.replace(downloads / sha256)


def require_unchanged(source: ArchiveSource) -> None:
    _require_pin(source, sha256_file(_local_file(source)))


def _require_pin(source: ArchiveSource, sha256: str) -> None:
    if source.pin not in ("", sha256):
        raise KilnError(
            f"{source.name} has the hash {sha256}, but the lock says {source.pin}",
            "Find out why it changed. To accept it, run `kiln lock --update` with the step.",
        )


def _local_file(source: ArchiveSource) -> Path:
    if not Path(source.url).is_file():
        raise InputError(
            f"there is no file {source.name}", "Correct it. A path starts from the stack file."
        )
    return Path(source.url)


def _download(source: ArchiveSource, settings: Settings, target: Path) -> str:
    try:
        with http.session(settings) as session:
            return http.download(session, source.url, target)
    except requests.RequestException as error:
        status = error.response.status_code if error.response is not None else 0
        cause = f"{source.name} cannot be downloaded: {error}"
        if isinstance(error, ValueError) or (400 <= status < 500 and status not in (408, 429)):
            raise InputError(cause, "Correct the address. A login belongs in ~/.netrc.") from None
        raise ServiceError(cause, "Check your network and proxy, then try again.") from None
