"""Lease requests that are open. Whichever owner first has work for one takes it up."""

from collections.abc import Callable
from concurrent.futures import Future

from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.fdb_layer import layout
from fairlane.schemas.leases import Lease, LeaseRequest

_REPLY_BYTES = 4_000_000


class Ask:
    """One request. Its picks may go to several databases. It is answered when all are stored."""

    def __init__(self, request: LeaseRequest, wanted: PoolFilter) -> None:
        self.request = request
        self.wanted = wanted
        self.answer: Future[list[Lease]] = Future()
        self.answer.set_running_or_notify_cancel()  # only `Asks.close` may end it early
        self.leases: list[Lease] = []
        self.limited: set[bytes] = set()  # accounts whose limits have cut it short
        self.closed = False
        self.start_over()

    def start_over(self) -> None:
        busy = self.request.busy
        self.busy = None if busy is None else set(map(layout.account_id, busy))
        self.room = self.request.max
        self.bytes_left = _REPLY_BYTES
        self.parts = 0  # that owners have in hand
        self.granted = 0  # leases, committed or not
        self.passes = 0


class Asks:
    def __init__(self, shares: Shares, wake: Callable[[], object]) -> None:
        self.waiting: dict[Ask, None] = {}  # those that no owner has in hand, the oldest first
        self._shares = shares
        self._wake = wake

    def post(self, ask: Ask) -> None:
        with self._shares.lock:
            self.waiting[ask] = None
            has_work = self.has_work(ask)
        if has_work:
            self._wake()

    def has_work(self, ask: Ask) -> bool:
        """Holding the lock."""
        pool = self._shares.pool(ask.wanted)
        return not pool.filled or pool.has_work(ask.busy or ())

    def any_has_work(self) -> bool:
        with self._shares.lock:
            return bool(self._shares.offers) and any(map(self.has_work, self.waiting))

    def close(self, ask: Ask) -> None:
        """It is answered at once, unless an owner has it in hand."""
        with self._shares.lock:
            ask.closed, waiting = True, ask in self.waiting
            self.waiting.pop(ask, None)
        if waiting:
            ask.answer.set_result([])

    def end_parts(self, ask: Ask, parts: int, leases: list[Lease]) -> None:
        """Once their round has been committed, or has failed."""
        with self._shares.lock:
            ask.parts -= parts
            ask.leases += leases
            if ask.parts:
                return
            if again := not (ask.leases or ask.closed):
                ask.start_over()
                self.waiting[ask] = None
        if again:
            self._wake()
        else:
            ask.answer.set_result(ask.leases)
