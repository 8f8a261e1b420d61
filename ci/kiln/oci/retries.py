"""When a request to a registry is made again, and after how long."""

import httpx
from tenacity import RetryCallState, retry, retry_if_exception_type

from kiln.errors import ServiceError

_LONGEST_WAIT = 60


class BusyError(ServiceError):
    """The service answered 429 or 5xx."""

    def __init__(self, cause: str, response: httpx.Response) -> None:
        super().__init__(cause, "Try again later.")
        asked = response.headers.get("Retry-After", "")
        self.seconds = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0


def is_busy(response: httpx.Response) -> bool:
    return response.status_code == 429 or response.status_code >= 500


def _busy(state: RetryCallState) -> BusyError | None:
    error = state.outcome.exception() if state.outcome else None
    return error if isinstance(error, BusyError) else None


def _stop(state: RetryCallState) -> bool:
    # A service that does not answer at all is more often a wrong address than an outage.
    return state.attempt_number >= (5 if _busy(state) else 3)


def _wait(state: RetryCallState) -> float:
    busy = _busy(state)
    return max(0.25 * 2.0**state.attempt_number, busy.seconds if busy else 0)


retrying = retry(retry=retry_if_exception_type(ServiceError), stop=_stop, wait=_wait, reraise=True)
