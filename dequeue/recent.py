"""What a service has lately seen of executors and of limits, until it is reported."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from heapq import nlargest
from math import exp
from typing import Literal

from fairlane.dequeue.asks import Ask
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.fdb_layer.activity import RECENT_MS, Poll, ReachedLimit
from fairlane.runtime.clock import Clock

_KEPT_MS = 30_000
_FILTER_CHARS = 5_000  # a longer list of names is reported as "any", so that it fits a row
_REPORTED_LIMITS = 1_000
_FADE_MS = 2_000  # a limit's use is an average over about this long


@dataclass(slots=True)
class _Asking:
    open: set[Ask] = field(default_factory=set)
    asked_ms: int = 0
    spare_ms: int = 0
    left_spare: bool = False  # by the last answer, which stands while the next is on its way


class RecentPolls:
    """Safe to share between threads."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._polls: dict[tuple[str, PoolFilter], _Asking] = defaultdict(_Asking)

    def asked(self, executor: str, wanted: PoolFilter) -> None:
        with self._lock:
            self._polls[executor, wanted].asked_ms = self._clock.now_ms()

    def answered(self, executor: str, wanted: PoolFilter, *, in_vain: bool) -> None:
        with self._lock:
            poll = self._polls[executor, wanted]
            poll.asked_ms, poll.left_spare = self._clock.now_ms(), in_vain
            if in_vain:
                poll.spare_ms = poll.asked_ms

    @contextmanager
    def waiting(self, executor: str, wanted: PoolFilter, ask: Ask) -> Iterator[None]:
        """For as long as a poll is held open."""
        with self._lock:
            poll = self._polls[executor, wanted]
            poll.open.add(ask)
        try:
            yield
        finally:
            with self._lock:
                poll.open.remove(ask)
                poll.asked_ms = self._clock.now_ms()

    def since(self, since_ms: int) -> list[Poll]:
        with self._lock:
            now_ms = self._clock.now_ms()
            for key, poll in list(self._polls.items()):
                if poll.open:
                    poll.asked_ms = now_ms
                    if not all(ask.parts or ask.leases for ask in poll.open):  # for lack of work
                        poll.spare_ms = now_ms
                elif poll.asked_ms < now_ms - _KEPT_MS:
                    del self._polls[key]
                if poll.left_spare:
                    poll.spare_ms = poll.asked_ms
            return [
                Poll(executor, _cut(functions), _cut(envs), shards, poll.asked_ms, poll.spare_ms)
                for (executor, (functions, envs, shards)), poll in self._polls.items()
                if poll.asked_ms >= since_ms
            ]


def _cut(names: frozenset[str] | None) -> frozenset[str] | None:
    return None if names is None or sum(map(len, names)) > _FILTER_CHARS else names


def _is_serial(scope: Scope) -> bool:
    """Whether it is a key that runs one item at a time, whatever its limits."""
    return isinstance(scope, Queue) and (
        scope.ordered or bool(scope.exclusives and scope.exclusives.serial)
    )


class RecentLimits:
    """One database's. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: dict[tuple[bytes, str], ReachedLimit] = {}

    def add(self, used_up: Iterable[tuple[Scope, int, float]], now_ms: int) -> None:
        """Each has how many items it started, and how long one is expected to run."""
        with self._lock:
            for scope, starts, job_ms in used_up:
                if (throttle := scope.throttle) and scope.next_start_ms() > now_ms:
                    taken_ms = starts * throttle.period * 1000
                    self._add(scope, "throttled", throttle.limit, throttle.period, taken_ms, now_ms)
                if scope.concurrency and scope.full and not _is_serial(scope):
                    self._add(scope, "concurrency", scope.concurrency, 0, starts * job_ms, now_ms)

    def most_used(self, now_ms: int) -> list[ReachedLimit]:
        with self._lock:
            self._limits = {k: x for k, x in self._limits.items() if x.at_ms > now_ms - RECENT_MS}
            return nlargest(_REPORTED_LIMITS, self._limits.values(), key=lambda each: each.use)

    def _add(
        self,
        scope: Scope,
        reason: Literal["throttled", "concurrency"],
        limit: int,
        period: float,
        taken_ms: float,
        now_ms: int,
    ) -> None:
        use = taken_ms / limit / _FADE_MS
        if old := self._limits.get((scope.id, reason)):
            use += old.use * exp(min(0, old.at_ms - now_ms) / _FADE_MS)
        self._limits[scope.id, reason] = ReachedLimit(scope.id, reason, limit, period, now_ms, use)
