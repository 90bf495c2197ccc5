"""Lease requests and results on the event loop. They wait for rounds, which other threads run."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

from fairlane.dequeue.asks import Ask
from fairlane.dequeue.service import Delivery, DequeueService
from fairlane.dequeue.spreading import Meter
from fairlane.schemas.leases import LeaseRequest, Result, ResultStatus, Waiting

# Many, since each may be stuck for a few seconds on a database that has just gone down.
_THREADS = 64

# A poll this short would otherwise miss what its owner is just about to read.
SHORT_SECONDS = 0.1


class Poller:
    def __init__(self, service: DequeueService) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._short = ThreadPoolExecutor(_THREADS, "lease")
        self._open: set[Ask] = set()
        self._closed = False
        self._meter: Meter | None = None  # once a request has been spread over owners
        self._watchers: set[asyncio.Event] = set()
        service.after_round = self._after_round

    async def lease(self, request: LeaseRequest) -> Delivery:
        service = self._service
        if self._closed:
            return Delivery()
        # An executor asks for its reserve ten times a second, which is too often to read for.
        if request.wait < SHORT_SECONDS and (request.busy is None or not request.wait):
            short = self._short.submit(partial(service.lease, request, rescan=request.busy is None))
            try:
                delivery = await asyncio.wrap_future(short)
            except asyncio.CancelledError:
                short.add_done_callback(self._take_back)
                raise
            if self._meter:
                self._measure(Ask(request, service.filter_of(request)))  # the slots just taken
            return delivery
        ask = service.ask(request)
        self._open.add(ask)
        timer = self._loop.call_later(request.wait, service.asks.close, ask)
        try:
            with service.polls.waiting(request.executor, ask.wanted, ask):
                await asyncio.wrap_future(ask.answer)
        except asyncio.CancelledError:
            service.asks.close(ask)
            ask.answer.add_done_callback(lambda _: service.undelivered(Delivery(ask.leases)))
            raise
        finally:
            timer.cancel()
            self._open.remove(ask)
        return service.answered(ask)

    async def waiting(self, request: LeaseRequest) -> Waiting:
        """Wait for work as `lease` does, but take none."""
        service, woken = self._service, asyncio.Event()
        ask = Ask(request, service.filter_of(request))
        polls, executor = service.polls, request.executor
        polls.asked(executor, ask.wanted)
        self._watchers.add(woken)
        try:
            with (
                polls.waiting(executor, ask.wanted, ask) if request.wait else nullcontext(),
                suppress(TimeoutError),
            ):
                async with asyncio.timeout(request.wait):
                    while not (waiting := self._measure(ask)).weight and not self._closed:
                        await woken.wait()
                        woken.clear()
        finally:
            self._watchers.remove(woken)
        return waiting

    async def settle(self, results: Sequence[Result]) -> list[ResultStatus]:
        reports = self._service.report(results)
        for _, answer in reports.values():
            await asyncio.wrap_future(answer)
        return self._service.statuses(results, reports)

    def close(self) -> None:
        """End the polls under way. Results are still taken."""
        self._closed = True
        self.interrupt()
        self._wake_watchers()

    def interrupt(self) -> None:
        for ask in list(self._open):
            self._service.asks.close(ask)

    def _measure(self, ask: Ask) -> Waiting:
        service = self._service
        self._meter = self._meter or Meter()
        with service.shares.lock:
            pool = service.shares.pool(ask.wanted)
            waiting = self._meter.read(pool, service.backend.clock.now_ms())
            if not service.asks.has_work(ask):
                return Waiting(served=waiting.served)
        return waiting if waiting.weight else Waiting(1.0)  # its pool is still being filled

    def _after_round(self) -> None:
        if self._watchers:
            self._loop.call_soon_threadsafe(self._wake_watchers)

    def _wake_watchers(self) -> None:
        for woken in self._watchers:
            woken.set()

    def _take_back(self, future: Future[Delivery]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._service.undelivered(future.result())
