"""Renews the leases that an executor holds, and reports their results.

It works on threads of its own, so that a blocked event loop loses no lease. Renewals, new results
and repeated results have a thread each, so that a database that is slow to refuse some of them
does not hold up the others.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from random import Random

from fairlane.executor.client import TIMEOUT_SECONDS, LeaseCalls
from fairlane.executor.handlers import Item, label, logger, progress_listeners
from fairlane.executor.jobs import Job
from fairlane.executor.waiting import LONGEST_PAUSE_SECONDS, pause_seconds
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import RETRY, Result, ResultStatus
from fairlane.schemas.limits import MAX_RESULTS

# Renewals also carry news of a cancel, so even long leases are renewed this often.
_LONGEST_RENEWAL_SECONDS = 10.0
_INTERRUPTIBLE_RENEWAL_SECONDS = 1.0

# The least time between two sendings of progress, however often handlers save it.
_PROGRESS_SECONDS = 0.1

# Told of each run that has ended: its function, its outcome and its seconds.
Observer = Callable[[str, str, float], None]

_End = tuple[Job, Result]


class LeaseRenewer:
    def __init__(
        self,
        calls: LeaseCalls,
        slots: int,
        ttl: float,
        random: Random,
        on_failure: Callable[[BaseException], None],
        observer: Observer | None,
    ) -> None:
        self._observer = observer
        self._calls = calls
        self._slots = slots
        self._ttl = ttl
        self._random = random
        self._on_failure = on_failure
        self._renewal_seconds = min(ttl / 3, _LONGEST_RENEWAL_SECONDS)
        self._longest_pause = min(self._renewal_seconds, LONGEST_PAUSE_SECONDS)

        self._lock = threading.Lock()
        self._has_room = threading.Condition(self._lock)
        self._has_new = threading.Condition(self._lock)
        self._has_repeats = threading.Condition(self._lock)
        self._closed = threading.Event()
        self._has_progress = threading.Event()
        self._sent_progress: dict[Job, str] = {}
        self._running: dict[Job, float] = {}  # with when each took its slot
        self._lost: set[Job] = set()
        self._new: list[_End] = []
        self._repeats: list[_End] = []
        self._unreported = 0
        # Results that pause keep their slots until sent, or the next lease could overtake them.
        self._pausing = 0
        self._slots_wanted = 1
        self._renewal_failures = 0
        self._repeat_failures = 0
        self._next_renewal = 0.0  # of every lease; interruptible ones are renewed in between

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def unreported(self) -> int:
        with self._lock:
            return self._unreported

    def start(self) -> None:
        self._next_renewal = time.monotonic() + self._renewal_seconds
        progress_listeners.add(self._hear_progress)
        for step in (self._renew, self._send_progress, self._report_new, self._report_again):
            name = f"fairlane{step.__name__}"
            threading.Thread(target=self._repeat, args=[step], name=name, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            progress_listeners.discard(self._hear_progress)
            self._has_progress.set()
            self._has_new.notify()
            self._has_repeats.notify()

    def wait_for_slots(self, wanted: int, timeout: float) -> int:
        """Return how many slots are free, once `wanted` are or the time is up."""
        with self._lock:
            self._slots_wanted = wanted
            self._has_room.wait_for(lambda: self._free() >= wanted, timeout)
            return self._free()

    def hold(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._running.update(dict.fromkeys(jobs, time.monotonic()))

    def holds(self, job: Job) -> bool:
        return job in self._running

    def earliest_start(self, but: Collection[Job]) -> float | None:
        """When the oldest of the other jobs took its slot, if there are any."""
        with self._lock:
            return min((at for job, at in self._running.items() if job not in but), default=None)

    def say_alone(self, job: Job, alone: bool) -> str:
        """Tell the service whether the job has this executor to itself, and return its status."""
        renewal = Result(job.lease.token, "extend", ttl=self._ttl, alone=alone)
        return self._extend([job], [renewal])[0].status

    def finish(self, job: Job, result: Result) -> None:
        """Free the job's slot and report its result. Only a job's first result counts."""
        with self._lock:
            began = self._running.pop(job, None)
            if began is None:
                return
            if result.held is None:
                result.held = int((time.monotonic() - began) * 1000 + 0.5) / 1000  # round() is slow
            self._unreported += 1
            self._pausing += result.pause is not None
            self._new.append((job, job.with_progress(result)))
            if len(self._new) == 1:
                self._has_new.notify()
            if self._slots - len(self._running) - self._pausing == self._slots_wanted:
                self._has_room.notify()

    def release(self, job: Job) -> None:
        self.finish(job, Result(job.lease.token, "release"))

    def release_all(self) -> None:
        with self._lock:
            jobs = list(self._running)
        for job in jobs:
            self.release(job)

    def _free(self) -> int:
        # Leasing must not outrun reporting. Repeats get far more room than new results, because
        # those of one stopped database must not keep the work of the others out.
        if len(self._new) > self._slots or len(self._repeats) > MAX_RESULTS:
            return 0
        return self._slots - len(self._running) - self._pausing

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._closed.is_set():
            try:
                step()
            except BaseException as error:
                self._on_failure(error)  # Carry on: handlers are still running during the stop.

    def _renew(self) -> None:
        failures, self._renewal_failures = self._renewal_failures, 0
        pause = pause_seconds(failures, self._longest_pause, self._random)
        if not failures:
            pause = min(self._next_renewal - time.monotonic(), _INTERRUPTIBLE_RENEWAL_SECONDS)
        if self._closed.wait(pause):
            return
        with self._lock:
            self._lost.intersection_update(self._running)
            jobs = list(self._running.keys() - self._lost)
        everything = failures or time.monotonic() >= self._next_renewal
        if not everything:
            jobs = [job for job in jobs if job.handler.interruptible]
        for job in jobs:
            job.detach()
        renewals = [Result(job.lease.token, "extend", ttl=self._ttl) for job in jobs]
        if any(reply.status == "retry" for reply in self._extend(jobs, renewals)):
            self._renewal_failures = failures + 1
        if everything:
            self._next_renewal = time.monotonic() + self._renewal_seconds

    def _hear_progress(self, _: Item) -> None:
        if not self._has_progress.is_set():
            self._has_progress.set()

    def _send_progress(self) -> None:
        self._has_progress.wait()
        self._has_progress.clear()
        with self._lock:
            saved = {job: job.item._saved for job in self._running if job.item._saved}
        jobs = [job for job in saved if saved[job] != self._sent_progress.get(job)]
        renewals = [job.with_progress(Result(job.lease.token, "extend")) for job in jobs]
        pause = _PROGRESS_SECONDS
        for job, reply in zip(jobs, self._extend(jobs, renewals), strict=True):
            if reply.status == "retry":
                del saved[job]
                pause = self._longest_pause
                self._has_progress.set()
        self._sent_progress = saved
        self._closed.wait(pause)

    def _extend(self, jobs: list[Job], renewals: list[Result]) -> list[ResultStatus]:
        replies = self.send(renewals, timeout=max(self._renewal_seconds, 1))
        for job, reply in zip(jobs, replies, strict=True):
            if reply.cancelled:
                job.item.cancelled = True
                job.forced |= reply.status == "lost"
            elif reply.status == "lost" and job in self._running:  # Else its result came first.
                job.item.cancelled = True
                self._lost.add(job)
                logger.warning("lost the lease on %s; it may run elsewhere", label(job.lease))
        return replies

    def _report_new(self) -> None:
        with self._lock:
            self._has_new.wait_for(lambda: self._new or self._closed.is_set())
            ends, self._new = self._new, []
            self._has_room.notify()
        try:
            self._report(ends)
        finally:
            if pausing := self._pausing and sum(result.pause is not None for _, result in ends):
                with self._lock:
                    self._pausing -= pausing
                    self._has_room.notify()
        if self._observer:
            for job, result in ends:
                self._observer(job.lease.function, result.outcome, result.held or 0)

    def _report_again(self) -> None:
        with self._lock:
            self._has_repeats.wait_for(lambda: self._repeats or self._closed.is_set())
        pause = pause_seconds(self._repeat_failures, self._longest_pause, self._random)
        if self._closed.wait(pause):
            return
        with self._lock:
            ends, self._repeats = self._repeats, []
        self._repeat_failures = 0 if self._report(ends) else self._repeat_failures + 1

    def _report(self, ends: list[_End]) -> bool:
        """Return whether every result got a final answer."""
        repeats = []
        try:
            replies = self.send([result for _, result in ends])
            for end, reply in zip(ends, replies, strict=True):
                if reply.status == "retry":
                    repeats.append(end)
                elif reply.status == "lost" and not end[0].forced:
                    job, result = end
                    job.item.cancelled = True
                    logger.warning(
                        "lost the lease on %s before its `%s` arrived",
                        label(job.lease),
                        result.outcome,
                    )
        finally:
            with self._lock:
                self._unreported -= len(ends) - len(repeats)
                if repeats:
                    self._repeats += repeats
                    self._has_repeats.notify()
        return not repeats

    def send(self, results: list[Result], timeout: float = TIMEOUT_SECONDS) -> list[ResultStatus]:
        try:
            replies = self._calls.report(results, timeout)
        except Unavailable as error:
            logger.info("will send %d results again: %s", len(results), error)
            return [RETRY] * len(results)
        for reply in replies:
            if reply.error:
                logger.error("the service refused a result, so its lease will end: %s", reply.error)
        return replies
