"""The timeouts for fetching a source, and the messages about a long wait."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from kiln.errors import ServiceError
from kiln.masking import hide_login

# How long a server may send nothing. A transfer that still moves has no limit.
SILENCE_SECONDS: float = 120
# For a program or an engine whose progress kiln cannot see.
TOTAL_SECONDS: float = 3600


class NoAnswerError(ServiceError):
    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(
            f"{what} gave no answer in {seconds:g} s",
            "Check that it is up, and your network and proxy settings, then try again.",
        )


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Names `what` on stderr while the block lasts, so that no long wait is silent."""
    done, interval = threading.Event(), SILENCE_SECONDS / 4

    def remind() -> None:
        for turn in count(1):
            if done.wait(interval):
                return
            print(f"Waiting for {hide_login(what)} ({turn * interval:g} s)", file=sys.stderr)

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()
