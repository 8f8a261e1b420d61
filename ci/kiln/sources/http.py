"""Downloads through the proxies and the CA bundle of the settings."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
from urllib3.exceptions import ReadTimeoutError

from kiln.settings import Settings
from kiln.sources import waiting


def proxies(settings: Settings) -> dict[str, str]:
    return {name: url for name, url in settings.env.items() if name.endswith("_proxy")}


@contextmanager
def ca_file(settings: Settings) -> Iterator[str | None]:
    with tempfile.NamedTemporaryFile("w", suffix=".pem", encoding="utf-8") as file:
        file.write(settings.ca_bundle)
        file.flush()
        yield file.name if settings.ca_bundle else None


@contextmanager
def session(settings: Settings) -> Iterator[requests.Session]:
    with ca_file(settings) as file, requests.Session() as opened:
        opened.verify = file or True
        opened.proxies = {name.removesuffix("_proxy"): v for name, v in proxies(settings).items()}
        yield opened


@contextmanager
def limited(what: str) -> Iterator[float]:
    """Yields the timeout for a request, which counts from the last byte that came."""
    try:
        with waiting.waiting_for(what):
            yield waiting.SILENCE_SECONDS
    except requests.RequestException as error:
        # In the middle of a body, requests reports a timeout as a lost connection.
        if isinstance(error, requests.Timeout) or isinstance(error.__context__, ReadTimeoutError):
            raise waiting.NoAnswerError(what, waiting.SILENCE_SECONDS) from None
        raise


def download(session: requests.Session, url: str, target: Path) -> str:
    """Returns the file's hash."""
    # Some servers would otherwise send a .tar.gz as a compressed .tar, which has another hash.
    headers, digest = {"Accept-Encoding": "identity"}, hashlib.sha256()
    # A query may hold a token.
    with (
        limited(url.partition("?")[0]) as timeout,
        session.get(url, headers=headers, stream=True, timeout=timeout) as response,
    ):
        response.raise_for_status()
        with target.open("wb") as stream:
            for chunk in response.iter_content(1 << 20):
                digest.update(chunk)
                stream.write(chunk)
    return digest.hexdigest()
