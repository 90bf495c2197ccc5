"""The scheduling state that a dequeue service's threads share, under one lock."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fairlane.dequeue.fairness.accounting import LeaseAccounting
from fairlane.dequeue.fairness.due_index import DueIndex
from fairlane.dequeue.inbox import InboxIndex
from fairlane.fdb_layer.queue.endings import SERVICE_BYTES
from fairlane.runtime.clock import Clock

logger = logging.getLogger(__name__)

_WARNING_MS = 30_000


class SchedulerState:
    def __init__(self, clock: Clock, sequential_share: float, service: bytes) -> None:
        self.claim_prefix = service[:SERVICE_BYTES]
        self.due_index = DueIndex(sequential_share, service)
        self.inbox = InboxIndex(self.due_index)
        self.accounting = LeaseAccounting()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.changed: Callable[[], object] = lambda: None  # there may be more to lease
        self._clock = clock
        self._lock = threading.Lock()
        self._quiet_until_ms = 0

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Hold the lock, with the due index brought up to the time that this yields."""
        with self._lock:
            now_ms = self._clock.now_ms()
            self.due_index.tick(now_ms)
            yield now_ms

    def warn(self, message: str) -> None:
        if self._clock.now_ms() >= self._quiet_until_ms:
            self._quiet_until_ms = self._clock.now_ms() + _WARNING_MS
            logger.warning("%s", message)
