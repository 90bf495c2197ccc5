"""Retrying background work while a server is unavailable."""

import logging
import threading
import time
from collections.abc import Callable

from fairlane.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class RetryPacer:
    """Paces the retries of one activity, and reports its trouble once in a while."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._seconds = 0.0
        self._next_report = 0.0

    def failed(self, error: Unavailable) -> float:
        """Return how long to wait."""
        if time.monotonic() >= self._next_report:
            logger.warning("%s: %s; retrying", self._activity, error)
            self._next_report = time.monotonic() + 30
        self._seconds = min(2.0, self._seconds * 2 or 0.02)
        return self._seconds

    def succeeded(self) -> None:
        self._seconds = 0.0


def repeat(title: str, step: Callable[[], object], halted: threading.Event) -> None:
    """Call `step` until `halted`, with a pause after each failure."""
    pacer = RetryPacer(title)
    while not halted.is_set():
        try:
            step()
            pacer.succeeded()
        except Unavailable as error:
            halted.wait(min(_RETRY_SECONDS, pacer.failed(error)))
