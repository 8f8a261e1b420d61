"""Fetches the archive of a `url` source."""

import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import requests

from kiln.errors import InputError, KilnError, ServiceError
from kiln.files import sha256_file
from kiln.settings import Settings, hide_login
from kiln.sources import http
from kiln.sources.kinds import ArchiveSource


def fetch(source: ArchiveSource, settings: Settings, downloads: Path) -> Path:
    """Put the archive in `downloads` under its hash, which must be its pin if it has one."""
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=downloads) as folder:
        file = Path(folder, "archive")
        is_local = source.url.startswith("/")
        sha256 = _copy(source, file) if is_local else _download(source, settings, file)
        if source.pin not in ("", sha256):
            raise KilnError(
                f"{source.name} has the hash {sha256}, but the lock says {source.pin}",
                "Find out why it changed. To accept it, run `kiln lock --update` with the step.",
            )
        if not (tarfile.is_tarfile(file) or zipfile.is_zipfile(file)):
            raise InputError(
                f"{source.name} is not an archive that kiln can unpack",
                "Name a zip file, or a tar file that is plain or compressed by gzip, bzip2 or xz.",
            )
        return file.replace(downloads / sha256)


def _copy(source: ArchiveSource, target: Path) -> str:
    if not Path(source.url).is_file():
        raise InputError(
            f"there is no file {source.name}", "Correct it. A path starts from the stack file."
        )
    return sha256_file(shutil.copyfile(source.url, target))


def _download(source: ArchiveSource, settings: Settings, target: Path) -> str:
    try:
        with http.session(settings) as session:
            return http.download(session, source.url, target)
    except requests.RequestException as error:
        status = error.response.status_code if error.response is not None else 0
        cause = f"{source.name} cannot be downloaded: {hide_login(str(error))}"
        if isinstance(error, ValueError) or (400 <= status < 500 and status not in (408, 429)):
            raise InputError(cause, "Correct the address. A login belongs in ~/.netrc.") from None
        raise ServiceError(cause, "Check your network and proxy, then try again.") from None
