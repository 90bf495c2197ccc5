"""Group commit: what arrives while one batch is being written goes together in the next."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from fairlane.schemas.errors import FairlaneError, Unavailable

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 0.05  # starting a thread costs more than a small write does


class Batcher(Generic[T, R]):
    """Runs `write` on one batch at a time, in order. It has a thread only while work comes.

    Callers that have just been answered often call again at once. Once there are several, a batch
    waits up to `gather_seconds` for them, so that they share one write and do not take turns.
    """

    def __init__(self, write: Callable[[list[T]], R], gather_seconds: float = 0) -> None:
        self._write = write
        self._gather_seconds = gather_seconds
        self._expected = 0  # how many callers there were when the last write ended
        self._waiting: list[T] = []
        self._written: Future[R]  # shared by all that is waiting
        self._busy = False
        self._idle = False  # whether a thread is waiting to be given work
        self._closed = False
        self._changed = threading.Condition()

    def submit(self, part: T, *, may_block: bool = False) -> Future[R]:
        """With `may_block`, a caller that is alone writes its part on its own thread."""
        with self._changed:
            if self._closed:
                raise FairlaneError("cannot publish after close()")
            if not self._waiting:
                self._written = Future()
                self._written.set_running_or_notify_cancel()  # so that no one caller can cancel it
            self._waiting.append(part)
            future = self._written
            if self._busy:
                if len(self._waiting) == self._expected:
                    self._changed.notify_all()
                return future
            self._busy = True
        try:
            if may_block:
                self._write_waiting()
        finally:
            with self._changed:
                if self._stay_busy() and self._idle:
                    self._idle = False
                elif self._busy:
                    threading.Thread(target=self._drain, name="fairlane-batcher").start()
        return future

    def close(self) -> None:
        """Finish what was submitted, and accept no more."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._busy)

    def _drain(self) -> None:
        while self._gather():
            self._write_waiting()

    def _gather(self) -> bool:
        with self._changed:
            while True:
                self._changed.wait_for(
                    lambda: self._closed or len(self._waiting) >= self._expected,
                    self._gather_seconds,
                )
                if self._stay_busy():
                    return True
                self._idle = True
                self._changed.wait_for(lambda: self._closed or not self._idle, _IDLE_SECONDS)
                if self._idle:
                    self._idle = False
                    return False

    def _stay_busy(self) -> bool:
        with self._changed:
            self._busy = bool(self._waiting)
            if not self._busy:
                self._expected = 0
            self._changed.notify_all()
            return self._busy

    def _write_waiting(self) -> None:
        with self._changed:
            batch, future, self._waiting = self._waiting, self._written, []
        try:
            result = self._write(batch)
        except Exception as error:
            future.set_exception(error)
        except BaseException:
            future.set_exception(Unavailable("the write was interrupted"))
            raise
        else:
            self._expected = len(batch) + len(self._waiting)
            future.set_result(result)
