"""Asks a server whether it is up. Needs no torch, so that a check is cheap."""

import http.client
from contextlib import closing

from ember.errors import EmberError

_TIMEOUT_SECONDS = 10
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def ask(host: str, port: int) -> str:
    """Return the answer to `GET /health`. Unlike urllib, http.client goes through no proxy."""
    host = _LOOPBACK.get(host, host)
    try:
        with closing(http.client.HTTPConnection(host, port, _TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/health")
            response = connection.getresponse()
            if response.status == http.HTTPStatus.OK:
                return response.read().decode(errors="replace")
            problem = f"status {response.status}"
    except (OSError, OverflowError, UnicodeError, http.client.HTTPException) as error:
        problem = str(error)
    raise EmberError(
        f"no healthy server is at {host}:{port}: {problem}\n"
        "  It may be loading. If it listens elsewhere, set EMBER_HTTP_HOST or EMBER_HTTP_PORT."
    )
