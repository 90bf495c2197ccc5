"""Lease requests and results on the event loop. They wait for rounds, which other threads run."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from fairlane.dequeue.asks import Ask
from fairlane.dequeue.service import Delivery, DequeueService
from fairlane.schemas.leases import LeaseRequest, Result, ResultStatus

# Many, since each may be stuck for a few seconds on a database that has just gone down.
_THREADS = 64

# A poll this short would otherwise miss what its owner is just about to read.
_RESCAN_SECONDS = 0.1


class Poller:
    def __init__(self, service: DequeueService) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._short = ThreadPoolExecutor(_THREADS, "lease")
        self._open: set[Ask] = set()
        self._closed = False

    async def lease(self, request: LeaseRequest) -> Delivery:
        service = self._service
        if self._closed:
            return Delivery()
        # An executor asks for its reserve ten times a second, which is too often to read for.
        if request.wait < _RESCAN_SECONDS and (request.busy is None or not request.wait):
            short = self._short.submit(partial(service.lease, request, rescan=request.busy is None))
            try:
                return await asyncio.wrap_future(short)
            except asyncio.CancelledError:
                short.add_done_callback(self._take_back)
                raise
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

    async def settle(self, results: Sequence[Result]) -> list[ResultStatus]:
        reports = self._service.report(results)
        for _, answer in reports.values():
            await asyncio.wrap_future(answer)
        return self._service.statuses(results, reports)

    def close(self) -> None:
        """End the polls under way. Results are still taken."""
        self._closed = True
        for ask in list(self._open):
            self._service.asks.close(ask)

    def _take_back(self, future: Future[Delivery]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._service.undelivered(future.result())
