"""Names an S3 server that does not answer, and gives up on it once, for all requests."""

import logging
import time
from typing import TYPE_CHECKING

from botocore.exceptions import ConnectTimeoutError, ReadTimeoutError

from kiln.errors import ServiceError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# How long a request may go without a byte, and how often it is sent.
SECONDS, ATTEMPTS = 30.0, 3
_TIMEOUTS = (ConnectTimeoutError, ReadTimeoutError)


class Watch:
    """Without it, every queued part and every clean-up would wait as long again."""

    def __init__(self, client: "S3Client", location: str) -> None:
        self._server = f"{location}: the S3 server at {client.meta.endpoint_url}"
        self._quiet_until = self._given_up_until = 0.0
        client.meta.events.register("response-received.s3", self._after_attempt)
        client.meta.events.register("after-call-error.s3", self._after_last_attempt)
        client.meta.events.register("before-send.s3", self._before_attempt)

    def _after_attempt(self, exception: Exception | None, **_: object) -> None:
        if not isinstance(exception, _TIMEOUTS):
            return
        is_new = time.monotonic() > self._quiet_until
        self._quiet_until = time.monotonic() + SECONDS * ATTEMPTS
        if is_new:
            logging.getLogger(__name__).warning("%s does not answer. Trying again.", self._server)

    def _after_last_attempt(self, exception: Exception, **_: object) -> None:
        if isinstance(exception, _TIMEOUTS):
            self._given_up_until = time.monotonic() + SECONDS * 2
            self._before_attempt()

    def _before_attempt(self, **_: object) -> None:
        if time.monotonic() < self._given_up_until:
            raise ServiceError(
                f"{self._server} gave no answer in {ATTEMPTS} tries",
                "Check the endpoint and your network, then try again.",
            )
