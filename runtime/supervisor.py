"""Runs background threads, and stops them all when one fails."""

import logging
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 30.0


class Supervisor:
    """The threads of one run. The first to fail halts them all, and `finish` raises its error."""

    def __init__(self) -> None:
        self.halted = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failures: list[BaseException] = []
        self._wakers: list[Callable[[], None]] = []

    def start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self.fail(error)

        self._threads.append(threading.Thread(target=guarded, name=name, daemon=True))
        self._threads[-1].start()

    def wake_at_finish(self, wake: Callable[[], None]) -> None:
        self._wakers.append(wake)

    def fail(self, error: BaseException) -> None:
        self._failures.append(error)
        self.halted.set()

    def finish(self, seconds: float = _FINISH_SECONDS) -> None:
        """A thread that is stuck in a client of a server is left behind after `seconds`."""
        self.halted.set()
        for wake in self._wakers:
            wake()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                logger.warning("stopping without the thread `%s`, which is stuck", thread.name)
        if self._failures:
            raise self._failures[0]
