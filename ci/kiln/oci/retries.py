"""How long a registry may stay silent, and when a request to it is made again."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ssl import SSLError
from typing import Any
from weakref import WeakSet

import httpx
from tenacity import RetryCallState, retry, retry_if_exception

from kiln.errors import InputError, ServiceError

TIMEOUT_VARIABLE = "KILN_REGISTRY_TIMEOUT"
FIRST_WAIT = 0.5
_LONGEST_WAIT = 60
_SILENT_TRIES = 2
# A Python that was built against an old glibc, as conda's is, lacks the name. Linux has the option.
_NOTSENT_LOWAT: int = getattr(socket, "TCP_NOTSENT_LOWAT", 25)

_log = logging.getLogger(__name__)
# These have had all their tries, so a transfer that they end does not try again.
_given_up = WeakSet[BaseException]()


class BusyError(ServiceError):
    """The service answered 429 or 5xx."""

    def __init__(self, cause: str, response: httpx.Response) -> None:
        super().__init__(cause, "Try again later.")
        asked = response.headers.get("Retry-After", "")
        self.seconds = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


class SilentError(ServiceError):
    """The service took the connection, and then neither read nor wrote."""


def is_busy(response: httpx.Response) -> bool:
    return response.status_code == 429 or response.status_code >= 500


def timeout(*, committing: int = 0) -> httpx.Timeout:
    """The limits of one try. They count silence, so a slow transfer has no limit.

    A registry is silent while it checks and stores a blob of `committing` bytes.
    """
    text = os.environ.get(TIMEOUT_VARIABLE) or "120"
    try:
        seconds = float(text) / _SILENT_TRIES
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise InputError(f"{TIMEOUT_VARIABLE}={text} is no time", "Give seconds, such as 120.")
    read = seconds * (1 + committing // 10**9)
    return httpx.Timeout(connect=min(10, seconds), read=read, write=seconds, pool=None)


async def limit_send_queue(request: httpx.Request) -> None:
    """Keeps the kernel from queuing megabytes, whose slow way out would look like silence."""

    async def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            opened = details["return_value"].get_extra_info("socket")
            with suppress(OSError):
                opened.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, 1 << 18)

    request.extensions["trace"] = trace


@contextmanager
def reaching(registry: str) -> Iterator[None]:
    """Turns whatever a failing connection raises into kiln's own errors."""
    try:
        yield
    except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
        request = error.request
        limit = "read" if isinstance(error, httpx.ReadTimeout) else "write"
        raise SilentError(
            f"the registry {registry} was silent for {request.extensions['timeout'][limit]:g} s "
            f"in {request.method} {request.url.copy_with(query=None)}",
            f"Try again later, or raise {TIMEOUT_VARIABLE}.",
        ) from error
    except (httpx.RequestError, SSLError) as error:
        raise ServiceError(
            f"the registry {registry} cannot be reached: {str(error) or type(error).__name__}",
            "Check its address and your proxy settings, then try again.",
        ) from error


def _error(state: RetryCallState) -> ServiceError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ServiceError)
    return error


def _stop(state: RetryCallState) -> bool:
    error = _error(state)
    # A service that cannot be reached at all is more often a wrong address than an outage.
    tries = {BusyError: 5, SilentError: _SILENT_TRIES}.get(type(error), 3)
    if state.attempt_number >= tries:
        _given_up.add(error)
    return error in _given_up


def _wait(state: RetryCallState) -> float:
    error = _error(state)
    return max(FIRST_WAIT * 2.0 ** (state.attempt_number - 1), getattr(error, "seconds", 0))


def _say(state: RetryCallState) -> None:
    if isinstance(error := _error(state), SilentError) or _wait(state) >= 10:
        _log.warning("warning: %s. Trying again.", error.cause)


retrying = retry(
    retry=retry_if_exception(lambda error: isinstance(error, ServiceError)),
    stop=_stop,
    wait=_wait,
    before_sleep=_say,
    reraise=True,
)
