"""Long polls, which wait on the event loop and take a thread only to lease."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from fairlane.dequeue.service import Delivery, DequeueService, busy_accounts
from fairlane.schemas.leases import LeaseRequest, Result, ResultStatus

# Many, since each may be stuck for a few seconds on a database that has just gone down.
_THREADS = 64

# A poll this short would otherwise miss what the scanner is just about to read.
_RESCAN_SECONDS = 0.1


class Poller:
    def __init__(self, service: DequeueService) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._leasing = ThreadPoolExecutor(_THREADS, "lease")
        self._settling = ThreadPoolExecutor(_THREADS, "settle")
        self._waiters: dict[asyncio.Future[None], None] = {}
        self._changes = 0
        self._closed = False
        service.scheduler.changed = self._changed

    async def lease(self, request: LeaseRequest) -> Delivery:
        service, loop = self._service, self._loop
        wanted = service.filter_of(request)
        deadline = loop.time() + request.wait
        # An executor asks for its reserve ten times a second, which is too often to scan for.
        rescan = request.wait < _RESCAN_SECONDS and request.busy is None
        busy = busy_accounts(request)
        service.polls.asked(request.executor, wanted)
        while not self._closed:
            changes = self._changes
            ready, next_ms = service.outlook(wanted, busy or ())
            if ready or rescan:
                future = self._leasing.submit(partial(service.lease, request, rescan=rescan))
                try:
                    delivery = await asyncio.wrap_future(future)
                except asyncio.CancelledError:
                    future.add_done_callback(self._take_back)
                    raise
                if delivery.leases:
                    return delivery
                rescan = False
            left = deadline - loop.time()
            if left <= 0:
                break
            if not ready:
                seconds = left if next_ms is None else min(left, next_ms / 1000)
                with service.polls.waiting(request.executor, wanted):
                    await self._wait(changes, seconds)
        return Delivery()

    async def settle(self, results: Sequence[Result]) -> list[ResultStatus]:
        return await self._loop.run_in_executor(self._settling, self._service.settle, results)

    def close(self) -> None:
        """End the polls under way. Results are still taken."""
        self._closed = True
        self._wake()

    async def _wait(self, changes: int, seconds: float) -> None:
        waiter = self._loop.create_future()
        self._waiters[waiter] = None
        timer = self._loop.call_later(seconds, _resolve, waiter)
        try:
            if changes == self._changes:
                await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    def _changed(self) -> None:
        self._changes += 1
        if self._waiters:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter)

    def _take_back(self, future: Future[Delivery]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._settling.submit(self._service.undelivered, future.result())


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
