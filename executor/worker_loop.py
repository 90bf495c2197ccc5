"""One run of an executor: it starts the parts that lease, run and report, and drains at a stop."""

import asyncio
import atexit
import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from random import Random

from fairlane.executor.admission import Admission, most_leases
from fairlane.executor.client import LeaseCalls
from fairlane.executor.fetcher import Fetcher
from fairlane.executor.handlers import logger
from fairlane.executor.lease_renewer import LeaseRenewer, Observer
from fairlane.executor.lifespan import LifespanSource
from fairlane.executor.registration import Handler
from fairlane.executor.runner import Runner, guarded_thread
from fairlane.executor.waiting import block_until, until
from fairlane.executor.watchdog import LoopStuck
from fairlane.schemas.leases import LeaseRequest

# After the grace period: for cancelled handlers to unwind, and again for the last results.
_WIND_UP_SECONDS = 4.0


class WorkerLoop:
    """A thread leases, the runner runs handlers, and the renewer reports."""

    def __init__(
        self,
        calls: LeaseCalls,
        handlers: Mapping[str, Handler],
        request: LeaseRequest,
        *,
        concurrency: int,
        reserve: int,
        grace: float,
        lifespan: LifespanSource | None,
        observer: Observer | None,
        owns_process: bool,
    ) -> None:
        self._calls = calls
        self._grace = grace
        self._owns_process = owns_process
        self._loop = asyncio.get_running_loop()
        random = Random()
        limited = reserve or any(each.concurrency or each.batch_size for each in handlers.values())
        # With batches there are more leases than slots, and it is Admission that counts the slots.
        leases = most_leases(handlers.values(), concurrency) if limited else concurrency
        self._renewer = LeaseRenewer(calls, leases, request.ttl, random, self._fail, observer)
        self._admission: Admission | None = None
        finish = self._renewer.finish
        if limited:
            self._admission = Admission(
                handlers, concurrency, reserve, lambda jobs: self._runner.start(jobs), finish
            )
            finish = self._admission.finish
        self._runner: Runner = Runner(
            handlers, lifespan, concurrency, finish, self._fail, self._renewer.send
        )
        fetcher = Fetcher(
            calls,
            request,
            handlers,
            concurrency,
            self._renewer,
            self._runner,
            self._admission,
            random,
        )
        self._fetching = guarded_thread(fetcher.fetch, self._fail)
        self._stopped = asyncio.Event()
        self._out_of_grace = False
        self._failure: BaseException | None = None

    @property
    def running(self) -> int:
        return (self._admission or self._renewer).running

    @property
    def abandoned(self) -> int:
        return self._runner.watchdog.abandoned

    async def run(self, on_started: Callable[[], None]) -> None:
        try:
            await self._runner.open()
            self._renewer.start()
            if self._admission:
                guarded_thread(self._admission.keep_time, self._fail).start()
            self._fetching.start()
            on_started()
            await self._stopped.wait()
        finally:
            self._stop_starting()
            try:
                await until(lambda: self._out_of_grace or not self._renewer.running, self._grace)
            finally:
                await self._wind_up()
        if self._failure is not None:
            raise self._failure

    def stop(self, *, at_once: bool = False) -> None:
        """Takes no lock, so that a signal handler may call it."""
        self._runner.stopping = True
        self._out_of_grace |= at_once
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stopped.set)

    def release_all(self) -> None:
        """For a process that is about to end, with whatever handlers still run in it."""
        self._renewer.release_all()
        block_until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)

    def _stop_starting(self) -> None:
        self._runner.stopping = True
        if self._admission:
            self._admission.close()

    def _fail(self, error: BaseException) -> None:
        if self._failure is None or isinstance(error, LoopStuck):
            self._failure = error
            logger.error("stopping: %s", error)
        self.stop()
        if isinstance(error, LoopStuck):
            self._drain_without_the_loop()

    def _drain_without_the_loop(self) -> None:
        self._stop_starting()
        for job in self._runner.tasks():
            job.verdict = job.verdict or job.released()
            for member in job.members:
                self._renewer.release(member)
        block_until(lambda: not (self._renewer.running or self._fetching.is_alive()), self._grace)
        if self._owns_process and not self._stopped.is_set():
            # The main thread is inside the handler, so `run` can neither return nor raise.
            self._runner.close_children()
            self.release_all()
            sys.stderr.flush()
            os._exit(1)

    async def _wind_up(self) -> None:
        runner = self._runner
        try:
            await runner.interrupt()
            await until(
                lambda: not (runner.unwinding or self._fetching.is_alive()), _WIND_UP_SECONDS
            )
            await until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)
        finally:
            if self._renewer.running:
                # A thread cannot be stopped, and its item must not start elsewhere while it runs.
                logger.warning(
                    "%d handlers outlasted the grace period; their items are released at exit",
                    self._renewer.running,
                )
                atexit.register(self.release_all)
                guarded_thread(self._outwait_handlers, self._fail).start()
            else:
                self._close()
            await runner.close()

    def _outwait_handlers(self) -> None:
        block_until(lambda: not self._renewer.running, math.inf)
        block_until(lambda: not self._renewer.unreported, _WIND_UP_SECONDS)
        atexit.unregister(self.release_all)
        self._close()

    def _close(self) -> None:
        if unreported := self._renewer.unreported:
            logger.warning("%d results were not delivered; those items will run again", unreported)
        self._runner.watchdog.close()
        self._renewer.close()
        self._calls.close()
