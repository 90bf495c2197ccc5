"""Gathers the delivery reports of one send."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from confluent_kafka import KafkaError, Message

from fairlane.schemas.errors import Unavailable


class Delivery:
    """Ends a future when every record is confirmed, or the first is not."""

    def __init__(self, count: int, explain: Callable[[KafkaError], Unavailable]) -> None:
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()
        self._left = count
        self._explain = explain
        self._lock = threading.Lock()
        if not count:
            self.future.set_result(None)

    def report(self, error: KafkaError | None, message: Message | None = None) -> None:
        with self._lock:
            self._left -= 1
            if self.future.done():
                return
            if error is not None:
                self.future.set_exception(self._explain(error))
            elif not self._left:
                self.future.set_result(None)
