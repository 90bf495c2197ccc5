"""Shares a function's time among its keys. Its items with no key count as one more.

Of the queues that have due work of the highest priority, the next lease goes to the one that has
used the least time for its weight, or by the sequential scan to the one with the oldest work.
Among equals the first and the last to come take turns, so that a crowd cannot hide a new key.
"""

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import Any

from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function, Ranks, Running
from fairlane.dequeue.scheduler.shares.tree import QUANTUM_MS, accrued

_CHARGE_MS = 20
_CHARGE_MS_PER_LEASE = 0.2  # keeps charging to a small part of a core, however many leases run
_SPARE_TICKETS = 64

_tickets = count(1)


def enlist(queue: Queue, priority: int, due_ms: int) -> None:
    """It could start an item now."""
    function, share = queue.function, queue.share
    ready = function.ready
    if queue not in ready:
        ready[queue] = None
        # Idle time earns nothing, but a key that only waited for its own job to end was not idle.
        least = function.clock - (QUANTUM_MS / share.weight if queue.owed else 0)
        queue.owed = False
        if share.used < least:
            share.rejoin(least, queue.running)
        if len(ready) > 1:
            function.ranks = function.ranks or Ranks(newcomers=list(ready)[:-1])
            function.ranks.newcomers.append(queue)
    queue.priority, queue.due_ms = priority, due_ms
    if (ranks := function.ranks) is None:
        return
    if not 0 < len(ranks.by_age) < 3 * len(ready) + _SPARE_TICKETS > len(ranks.by_share):
        ranks.by_share, ranks.by_age = [], []
        del ranks.newcomers[:-_SPARE_TICKETS]
        for each in sorted(ready, key=attrgetter("ticket")):
            _rank(ranks, each)
    else:
        _rank(ranks, queue)


def delist(queue: Queue) -> None:
    function = queue.function
    if queue in function.ready:
        del function.ready[queue]
        queue.ticket, queue.owed = 0, bool(queue.running and queue.lines)
        if len(function.ready) < 2:
            function.ranks = None


def oldest_queue(function: Function) -> Queue:
    return _first(function.ranks.by_age) if function.ranks else next(iter(function.ready))


def choose(function: Function, by_age: bool) -> Queue:
    """Of a function that has a queue ready."""
    ranks = function.ranks
    if ranks and by_age:
        queue = _first(ranks.by_age)
        queue.share.forgive(function.clock)
        return queue
    queue = _first(ranks.by_share) if ranks else next(iter(function.ready))
    if queue.share.used > function.clock:
        function.clock = queue.share.used
    if ranks:
        ranks.newest_next = not ranks.newest_next
        while ranks.newest_next and ranks.newcomers:
            newest = ranks.newcomers.pop()
            if newest in function.ready and _standing(newest) <= _standing(queue):
                return newest
    return queue


def prepay(queue: Queue, lease: Running) -> None:
    lease.ahead_ms = estimate_ms if (estimate_ms := queue.share.estimate_ms) > 1.0 else 1.0
    queue.share.prepaid_ms += lease.ahead_ms


def charge_running(function: Function, now_ms: int) -> Iterable[Queue]:
    """For the time that its leases have run so far. Returns the queues to rank again."""
    if now_ms - function.charged_ms < max(_CHARGE_MS, _CHARGE_MS_PER_LEASE * function.running):
        return ()
    function.charged_ms, charged = now_ms, dict[Queue, None]()
    for lease in function.leases.values():
        elapsed_ms = now_ms - lease.holder.started_ms - lease.charged_ms
        used_ms, more_ms = accrued(elapsed_ms, lease.ahead_ms)
        if used_ms or more_ms >= _CHARGE_MS:
            queue = function.queues[lease.entry.queue]
            lease.charged_ms += used_ms
            lease.ahead_ms += more_ms
            queue.share.prepaid_ms += more_ms
            queue.share.used += used_ms / queue.share.weight
            charged[queue] = None
    return charged


def charge_end(queue: Queue, lease: Running, lasted_ms: float, whole: bool) -> None:
    function, share = queue.function, queue.share
    share.use((lasted_ms if lasted_ms > 1.0 else 1.0) - lease.charged_ms, function.clock)
    share.seen_ms = function.seen_ms
    if not function.ready and share.used > function.clock:  # lone use is no debt
        function.clock = share.used
    share.prepaid_ms = share.prepaid_ms - lease.ahead_ms if queue.running else 0.0
    if whole:
        share.learn(lasted_ms, 1)
        function.estimate_ms = share.estimate_ms


def _rank(ranks: Ranks, queue: Queue) -> None:
    """An entry whose ticket is out of date stays in its heap until it is at the top."""
    queue.ticket = ticket = next(_tickets)
    heappush(ranks.by_share, (*_standing(queue), queue.due_ms, ticket, queue))
    heappush(ranks.by_age, (-queue.priority, queue.due_ms, ticket, queue))


def _standing(queue: Queue) -> tuple[int, float]:
    share = queue.share
    return -queue.priority, share.used + share.prepaid_ms / share.weight


def _first(heap: list[Any]) -> Queue:
    while heap[0][-2] != heap[0][-1].ticket:
        heappop(heap)
    first: Queue = heap[0][-1]
    return first
