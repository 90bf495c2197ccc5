"""Leases as many items as the executor has room for, and hands them on."""

import time
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

from msgspec.structs import replace

from fairlane.executor.admission import Admission
from fairlane.executor.client import LeaseCalls
from fairlane.executor.handlers import logger
from fairlane.executor.jobs import Job
from fairlane.executor.lease_renewer import LeaseRenewer
from fairlane.executor.registration import Handler
from fairlane.executor.runner import Runner
from fairlane.executor.suspects import run_suspects
from fairlane.executor.waiting import (
    LONGEST_PAUSE_SECONDS,
    TICK_SECONDS,
    block_until,
    pause_seconds,
)
from fairlane.runtime.service_client import Oversized
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import LeaseRequest
from fairlane.schemas.limits import MAX_LEASES

# A stop waits out the open poll, in order to release what that brings.
_POLL_SECONDS = 1.0

# For a poll that leaves out a full function, and so delays that function's next item.
_SHORT_POLL_SECONDS = 0.1

# Under load, how long a free slot waits for others to share a lease request with.
_GATHER_SECONDS = 0.01
# Or this part of the last request's time, if it was large. Slow requests must each bring many.
_GATHER_SHARE, _GATHER_SECONDS_PER_ITEM = 0.2, 0.001

# Splitting a smaller batch costs more in requests than the overlap gains.
_SMALLEST_SPLIT = 250


class Fetcher:
    def __init__(
        self,
        calls: LeaseCalls,
        request: LeaseRequest,
        handlers: Mapping[str, Handler],
        concurrency: int,
        renewer: LeaseRenewer,
        runner: Runner,
        admission: Admission | None,
        random: Random,
    ) -> None:
        self._calls = calls
        self._request = request
        self._handlers = handlers
        self._renewer = renewer
        self._runner = runner
        self._admission = admission
        self._random = random
        self._start: Callable[[list[Job]], int | None] = (
            admission.add if admission else runner.start
        )
        # Many slots go by halves: one is being leased while the other runs.
        self._most = min(max((concurrency + 1) // 2, _SMALLEST_SPLIT), MAX_LEASES)
        self._worthwhile = min(max(concurrency // 4, 1), self._most)
        self._nearly_all = min(concurrency * 9 // 10, self._most)
        self._failures = 0

    def fetch(self) -> None:
        gather = 0.0
        while not self._runner.stopping:
            free = self._renewer.wait_for_slots(1, _SHORT_POLL_SECONDS)
            if free and self._admission:
                self._fetch_within_limits(self._admission)
                self._fetch_for_reserve(self._admission)
            elif free:
                wanted = self._nearly_all if gather > _GATHER_SECONDS else self._worthwhile
                if gather and free < wanted:
                    free = self._renewer.wait_for_slots(wanted, gather)
                count, began = min(free, self._most), time.monotonic()
                jobs = self._lease(count, _POLL_SECONDS)
                gather = _gather_after(time.monotonic() - began, len(jobs), count)
                self._hand_on(jobs)

    def _fetch_within_limits(self, admission: Admission) -> None:
        """One request names every function with room, so that the service chooses fairly.

        It can ask only for what the fullest of them could take. Further requests make up for that.
        """
        room = admission.room(_SHORT_POLL_SECONDS)
        count = min([self._most, *room.values()]) if room else 0
        wait = _POLL_SECONDS if len(room) == len(self._handlers) else _SHORT_POLL_SECONDS
        jobs = self._lease(count, wait, functions=list(room))
        self._hand_on(jobs)
        served = {job.lease.function: job.handler for job in jobs}
        if len(jobs) == count:
            for name, handler in served.items():
                if handler.batch_size:
                    self._fill_batches(admission, name, handler)
            unlimited = {
                name: free
                for name, free in admission.room(0).items()
                if not self._handlers[name].concurrency
            }
            if served.keys() & unlimited.keys() and count < max(room.values()):
                count = min(self._most, *unlimited.values())
                self._hand_on(self._lease(count, 0, functions=list(unlimited)))
        if limited := [name for name, handler in served.items() if handler.concurrency]:
            admission.room(_GATHER_SECONDS, limited[0])  # A quick job is soon done.

    def _fetch_for_reserve(self, admission: Admission) -> None:
        """It does not wait, since a shared slot that came free meanwhile would stand idle."""
        room, busy = admission.reserved_room()
        if room:
            count = min(self._most, *room.values())
            self._hand_on(self._lease(count, 0, functions=list(room), busy=busy))

    def _fill_batches(self, admission: Admission, name: str, handler: Handler) -> None:
        while name in admission.room(0):
            count = min(admission.shortfall(handler), MAX_LEASES)
            jobs = self._lease(count, 0, functions=[name])
            joined = self._hand_on(jobs)
            if not jobs or len(jobs) < count or 2 * joined < count:
                return

    def _lease(self, count: int, wait: float, **changes: Any) -> list[Job]:
        if not count or self._runner.stopping:
            return []
        asked_at = time.monotonic()
        try:
            leases = self._calls.lease(replace(self._request, max=count, wait=wait, **changes))
        except (Unavailable, Oversized) as error:
            if not self._failures:
                logger.warning("cannot lease, and will keep trying: %s", error)
            pause = pause_seconds(self._failures, LONGEST_PAUSE_SECONDS, self._random)
            block_until(lambda: self._runner.stopping, pause)
            self._failures += 1
            return []
        if self._failures:
            logger.warning("leasing again")
            self._failures = 0
        if wait and not leases and time.monotonic() - asked_at < TICK_SECONDS:
            time.sleep(TICK_SECONDS)  # A service that is stopping may not hold polls open.
        handlers = self._handlers
        return [Job(handlers[lease.function], lease) for lease in leases]

    def _hand_on(self, jobs: list[Job]) -> int:
        """Return how many joined a batch that was filling."""
        self._renewer.hold(jobs)
        suspects = [job for job in jobs if job.lease.alone]
        if not suspects:
            return self._start(jobs) or 0
        self._start([job for job in jobs if not job.lease.alone])
        run_suspects(suspects, self._renewer, self._runner, self._start)
        return 0


def _gather_after(seconds: float, leased: int, asked: int) -> float:
    if 2 * leased <= asked:
        return 0
    return max(_GATHER_SECONDS, min(_GATHER_SHARE * seconds, _GATHER_SECONDS_PER_ITEM * leased))
