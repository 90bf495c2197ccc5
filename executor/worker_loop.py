"""The loop of a running executor: it leases items, starts their handlers and drains at a stop."""

import asyncio
import atexit
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from queue import SimpleQueue
from random import Random
from typing import Any

from msgspec.structs import replace

from fairlane.executor.client import LeaseCalls
from fairlane.executor.handlers import Handler, Job, logger
from fairlane.executor.lease_renewer import LONGEST_PAUSE_SECONDS, LeaseRenewer, pause_seconds
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import LeaseRequest, Result
from fairlane.schemas.limits import MAX_LEASES

# A stop waits out the open poll, in order to release what that brings.
_POLL_SECONDS = 1.0

# Under load, how long a free slot waits for others to share a lease request with.
_GATHER_SECONDS = 0.01

# Splitting a smaller batch costs more in requests than the overlap gains.
_SMALLEST_SPLIT = 100

# After the grace period: for cancelled handlers to unwind, and again for the last results.
_WIND_UP_SECONDS = 4.0
_TICK_SECONDS = 0.02


class WorkerLoop:
    """A thread leases, the loop and a pool of threads run handlers, and the renewer reports."""

    def __init__(
        self,
        calls: LeaseCalls,
        handlers: Mapping[str, Handler],
        request: LeaseRequest,
        concurrency: int,
        grace: float,
        random: Random,
    ) -> None:
        self._calls = calls
        self._handlers = handlers
        self._request = request
        self._concurrency = concurrency
        self._grace = grace
        self._random = random
        self._loop = asyncio.get_running_loop()
        self._renewer = LeaseRenewer(calls, concurrency, request.ttl, random, self._fail)
        self._fetcher = self._thread(self._fetch)
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._thread_jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._threads = 0
        self._stopping = False
        self._stopped = asyncio.Event()
        self._out_of_grace = False
        self._failure: BaseException | None = None

    async def run(self) -> None:
        try:
            self._renewer.start()
            self._fetcher.start()
            await self._stopped.wait()
        finally:
            self._stopping = True
            try:
                await _until(lambda: self._out_of_grace or not self._renewer.running, self._grace)
            finally:
                await self._wind_up()
        if self._failure is not None:
            raise self._failure

    def stop(self, *, at_once: bool = False) -> None:
        """Takes no lock, so that a signal handler may call it."""
        self._stopping = True
        self._out_of_grace |= at_once
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stopped.set)

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error
            logger.error("stopping: %s", error)
        self.stop()

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._fail(error)

        # Daemons, unlike a ThreadPoolExecutor's, so that a stuck handler cannot prevent the exit.
        return threading.Thread(target=guarded, name=f"fairlane{work.__name__}", daemon=True)

    def _fetch(self) -> None:
        # Half the slots at a time: one half is being leased while the other runs.
        batch = min(max((self._concurrency + 1) // 2, _SMALLEST_SPLIT), MAX_LEASES)
        worthwhile = min(max(self._concurrency // 4, 1), batch)
        failures, loaded = 0, False
        while not self._stopping:
            free = self._renewer.wait_for_slots(1, _POLL_SECONDS / 10)
            if loaded and 0 < free < worthwhile:
                free = self._renewer.wait_for_slots(worthwhile, _GATHER_SECONDS)
            if not free or self._stopping:
                continue
            request = replace(self._request, max=min(free, batch), wait=_POLL_SECONDS)
            asked_at = time.monotonic()
            try:
                leases = self._calls.lease(request)
            except Unavailable as error:
                if not failures:
                    logger.warning("cannot lease, and will keep trying: %s", error)
                pause = pause_seconds(failures, LONGEST_PAUSE_SECONDS, self._random)
                _block_until(lambda: self._stopping, pause)
                failures += 1
                continue
            if failures:
                logger.warning("leasing again")
            failures, loaded = 0, len(leases) == request.max
            self._dispatch([Job(self._handlers[lease.function], lease) for lease in leases])
            if not leases and time.monotonic() - asked_at < _TICK_SECONDS:
                time.sleep(_TICK_SECONDS)  # A service that is stopping may not hold polls open.

    def _dispatch(self, jobs: list[Job]) -> None:
        self._renewer.hold(jobs)
        for_loop = []
        for job in jobs:
            if self._stopping:
                self._renewer.release(job)
            elif job.handler.is_async:
                for_loop.append(job)
            else:
                self._thread_jobs.put(job)
                if not self._idle_threads.acquire(blocking=False):
                    self._threads += 1
                    self._thread(self._work).start()
        if for_loop:
            self._loop.call_soon_threadsafe(self._start_tasks, for_loop)

    def _start_tasks(self, jobs: list[Job]) -> None:
        for job in jobs:
            task = self._loop.create_task(self._run_task(job))
            if not task.done():  # A loop may start its tasks eagerly.
                self._tasks[job] = task

    async def _run_task(self, job: Job) -> None:
        if self._stopping or job.item.cancelled:
            self._renewer.release(job)
        else:
            result = await job.run_async()
            if self._out_of_grace and (task := asyncio.current_task()) and task.cancelling():
                self._renewer.release(job)  # We cut it short, however it took that.
            else:
                self._renewer.finish(job, result)
        self._tasks.pop(job, None)

    def _work(self) -> None:
        while job := self._thread_jobs.get():
            unwanted = self._stopping or job.item.cancelled
            result = Result(job.item.token, "release") if unwanted else job.run(self._drive)
            if self._out_of_grace and result.outcome == "fail":
                result = Result(job.item.token, "release")  # The exit itself may be the cause.
            self._idle_threads.release()  # Before the slot, so that threads never outnumber slots.
            self._renewer.finish(job, result)

    def _drive(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _wind_up(self) -> None:
        self._out_of_grace = True
        try:
            await asyncio.sleep(0)  # A task that has yet to start now releases its own item.
            for task in self._tasks.values():
                task.cancel()
            await _until(lambda: not (self._tasks or self._fetcher.is_alive()), _WIND_UP_SECONDS)
            await _until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)
        finally:
            if self._renewer.running:
                # A thread cannot be stopped, and its item must not start elsewhere while it runs.
                logger.warning(
                    "%d handlers outlasted the grace period; their items are released at exit",
                    self._renewer.running,
                )
                atexit.register(self._release_at_exit)
                self._thread(self._outwait_handlers).start()
            else:
                self._close()

    def _outwait_handlers(self) -> None:
        _block_until(lambda: not self._renewer.running, float("inf"))
        _block_until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)
        atexit.unregister(self._release_at_exit)
        self._close()

    def _release_at_exit(self) -> None:
        self._renewer.release_all()
        _block_until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)

    def _close(self) -> None:
        if unreported := self._renewer.unreported:
            logger.warning("%d results were not delivered; those items will run again", unreported)
        for _ in range(self._threads):
            self._thread_jobs.put(None)
        self._renewer.close()
        self._calls.close()


async def _until(done: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        await asyncio.sleep(_TICK_SECONDS)


def _block_until(done: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
