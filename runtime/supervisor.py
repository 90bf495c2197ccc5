"""Runs background threads, and stops them all when one fails."""

import threading
from collections.abc import Callable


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

    def finish(self) -> None:
        self.halted.set()
        for wake in self._wakers:
            wake()
        for thread in self._threads:
            thread.join()
        if self._failures:
            raise self._failures[0]
