"""Decides when leased jobs start, for an executor with batches, a reserve or function limits."""

import math
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from fairlane.executor.jobs import Batch, Job
from fairlane.executor.registration import Handler
from fairlane.schemas.leases import Lease, Result

# A handler may have this many batches filling at once, or two for each slot if that is more.
_LEAST_FILLING = 32

BatchKey = tuple[str, str, str, str | None]


def batch_key(lease: Lease) -> BatchKey:
    return lease.account, lease.env, lease.function, lease.key


def most_leases(handlers: Iterable[Handler], slots: int) -> int:
    """Enough for full batches in every slot, and for those that are filling."""
    return (3 * slots + _LEAST_FILLING) * max(each.batch_size or 1 for each in handlers)


class _Filling(Struct):
    deadline: float
    jobs: list[Job]


class Admission:
    """A batch takes no slot while it fills. It then waits for one, like any job that finds none."""

    def __init__(
        self,
        handlers: Mapping[str, Handler],
        slots: int,
        reserve: int,
        start: Callable[[list[Job]], None],
        report: Callable[[Job, Result], None],
    ) -> None:
        self._handlers = handlers
        self._slots = slots
        self._reserve = reserve  # of those slots
        self._start = start
        self._report = report
        self._lock = threading.RLock()
        self._has_room = threading.Condition(self._lock)
        self._has_filling = threading.Condition(self._lock)
        self._filling: dict[Handler, OrderedDict[BatchKey, _Filling]] = {
            handler: OrderedDict() for handler in handlers.values() if handler.batch_size
        }
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, float] = {}  # with when each started
        self._taken: defaultdict[Handler, int] = defaultdict(int)  # slots in use or waited for
        self._in_use: defaultdict[Handler, int] = defaultdict(int)
        self._accounts: defaultdict[str, int] = defaultdict(int)  # running jobs, with a reserve
        self._reserved: set[Job] = set()  # those in reserved slots
        self._reserve_freed = False
        self._closed = False

    @property
    def running(self) -> int:
        return len(self._running)

    def room(self, timeout: float, wanted: str | None = None) -> dict[str, int]:
        """How many items each function may lease, once `wanted` or any may, or the time is up.

        It counts no reserved slot, but stops waiting when one has been freed.
        """
        with self._lock:
            self._has_room.wait_for(
                lambda: self._reserve_freed or (wanted in self._room() if wanted else self._room()),
                timeout,
            )
            self._reserve_freed = False
            return self._room()

    def reserved_room(self) -> tuple[dict[str, int], list[str]]:
        """Once the shared slots are taken: `room` in the reserve, and the busy accounts."""
        with self._lock:
            free = self._reserve - len(self._reserved)
            if not free or self._shared_free() > 0:
                return {}, []
            busy = {*self._accounts, *(job.lease.account for job in self._waiting)}
            busy.update(key[0] for batches in self._filling.values() for key in batches)
            room = {
                name: min(free, each.concurrency - self._taken[each]) if each.concurrency else free
                for name, each in self._handlers.items()
            }
            return {name: count for name, count in room.items() if count > 0}, sorted(busy)

    def shortfall(self, handler: Handler) -> int:
        """How many more items to ask for at once, to fill the handler's batches.

        No more than they have, since what comes may be of other accounts or keys.
        """
        with self._lock:
            sizes = [len(each.jobs) for each in self._filling[handler].values()]
            return min(sum(sizes), handler.batch_size * len(sizes) - sum(sizes))

    def add(self, jobs: Iterable[Job]) -> int:
        """Return how many of them joined a batch that was already filling."""
        joined = 0
        with self._lock:
            now = time.monotonic()  # Batches that begin together start, and report, together.
            for job in jobs:
                if not job.handler.batch_size:
                    self._queue(job)
                elif job.lease.alone:
                    self._queue(Batch([job]))
                else:
                    joined += self._fill(job, now)
        self._admit()
        return joined

    def finish(self, job: Job, result: Result) -> None:
        """Free the job's slot and report its items. Only a job's first result counts."""
        with self._lock:
            began = self._running.pop(job, None)
            if began is None:
                return
            self._taken[job.handler] -= 1
            self._in_use[job.handler] -= 1
            if self._reserve:
                self._accounts[job.lease.account] -= 1
                if not self._accounts[job.lease.account]:
                    del self._accounts[job.lease.account]
                self._reserve_freed |= job in self._reserved
                self._reserved.discard(job)
            self._has_room.notify()
        # The members of a batch shared one slot, and their account is charged for one.
        members = job.members
        held = int((time.monotonic() - began) / len(members) * 1e6 + 0.5) / 1e6  # round() is slow
        for member, own in zip(members, job.results(result), strict=True):
            own.held = held
            self._report(member, own)
        self._admit()

    def keep_time(self) -> None:
        """Until `close`, send each batch on when it has waited long enough."""
        while not self._closed:
            with self._lock:
                now = time.monotonic()
                first = min(map(self._first_deadline, self._filling), default=math.inf)
                if first > now and not self._closed:
                    self._has_filling.wait(min(first - now, threading.TIMEOUT_MAX))
                self._seal_due(time.monotonic())
            self._admit()

    def close(self) -> None:
        """Release all that has not started, now and from now on."""
        with self._lock:
            self._closed = True
            self._has_filling.notify()
        self._admit()

    def _limit(self, handler: Handler) -> int:
        return min(handler.concurrency or self._slots, self._slots)

    def _shared_free(self) -> int:
        # What waits for its own function's limit does not keep other functions from leasing.
        taken = sum(min(n, self._limit(each)) for each, n in self._taken.items())
        return self._slots - self._reserve - (taken - len(self._reserved))

    def _room(self) -> dict[str, int]:
        free = self._shared_free()
        room = {}
        for name, handler in self._handlers.items():
            own = min(free, self._limit(handler) - self._taken[handler])
            if own > 0:
                room[name] = free if handler.batch_size else own
        return room

    def _fill(self, job: Job, now: float) -> bool:
        handler, key = job.handler, batch_key(job.lease)
        batches = self._filling[handler]
        joined = key in batches
        if not joined:
            if not batches:  # Otherwise an older batch is due first.
                self._has_filling.notify()
            batches[key] = _Filling(now + handler.batch_wait, [])
        batches[key].jobs.append(job)
        if len(batches[key].jobs) == handler.batch_size:
            self._queue(Batch(batches.pop(key).jobs))
        elif len(batches) > max(2 * self._limit(handler), _LEAST_FILLING):
            self._seal_oldest(handler)
        return joined

    def _seal_oldest(self, handler: Handler) -> None:
        self._queue(Batch(self._filling[handler].popitem(last=False)[1].jobs))

    def _first_deadline(self, handler: Handler) -> float:
        batches = self._filling[handler]
        return batches[next(iter(batches))].deadline if batches else math.inf

    def _seal_due(self, now: float) -> None:
        for handler, batches in self._filling.items():
            while batches and self._first_deadline(handler) <= now:
                self._seal_oldest(handler)

    def _queue(self, job: Job) -> None:
        self._taken[job.handler] += 1
        self._waiting.append(job)

    def _admit(self) -> None:
        if self._closed:
            self._release_waiting()
            return
        if not self._waiting:
            return
        admitted: list[Job] = []
        with self._lock:
            passed_over: list[Job] = []
            while self._waiting and len(self._running) < self._slots:
                job = self._waiting.popleft()
                (admitted if self._take_slot(job) else passed_over).append(job)
            self._waiting.extendleft(reversed(passed_over))
        if admitted:
            self._start(admitted)

    def _take_slot(self, job: Job) -> bool:
        """Call it only while a slot of either kind is free."""
        if self._in_use[job.handler] >= self._limit(job.handler):
            return False
        if self._reserve:
            if len(self._running) - len(self._reserved) >= self._slots - self._reserve:
                if job.lease.account in self._accounts:
                    return False
                self._reserved.add(job)
            self._accounts[job.lease.account] += 1
        self._in_use[job.handler] += 1
        self._running[job] = time.monotonic()
        return True

    def _release_waiting(self) -> None:
        with self._lock:
            self._seal_due(math.inf)
            waiting, self._waiting = self._waiting, deque()
        for job in waiting:
            for member in job.members:
                self._report(member, member.released())
