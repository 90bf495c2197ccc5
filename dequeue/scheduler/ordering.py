"""`ordered` across routes: a key starts an item only once no earlier event can be on its way.

An event may still lie in another partition, lane or database. The scheduler only notes which
functions wait to know that; `dequeue/maintenance/order_watch.py` finds out.
"""

from typing import TYPE_CHECKING, NamedTuple

from fairlane.fdb_layer import layout

if TYPE_CHECKING:
    from fairlane.dequeue.scheduler.queues import Queue

_MOST_ACCOUNTS = 100_000


class Wanted(NamedTuple):
    """What a function waits to know."""

    stamp: bytes  # of its latest item that could otherwise start
    account: str
    since: int  # the epoch at which its account came here
    erased: bytes


class Ordering:
    def __init__(self) -> None:
        self.wanted: dict[bytes, Wanted] = {}
        self.news = False  # whether that has grown since it was last read
        self.queues: dict[bytes, dict[Queue, None]] = {}  # that wait, by function
        # By account and function: every event up to this stamp has been applied.
        self._applied: dict[bytes, dict[bytes, bytes]] = {}

    def lets_start(self, queue: "Queue") -> bool:
        """Whether its oldest item may. If not, it waits to be touched."""
        function, entry = queue.function, queue.oldest()
        if entry is None or entry.item.stamp <= self.applied(function.id):
            return True
        self.queues.setdefault(function.id, {})[queue] = None
        if (old := self.wanted.get(function.id)) is None or old.stamp < entry.item.stamp:
            home, erased = function.account.known_home, function.account.erased
            self.wanted[function.id] = Wanted(entry.item.stamp, home.account, home.since, erased)
            self.news = True
        return False

    def holds(self, queue: "Queue") -> bool:
        return queue in self.queues.get(queue.function.id, ())

    def applied(self, function: bytes) -> bytes:
        own = self._applied.get(function[: layout.ACCOUNT_BYTES])
        return own.get(function, b"") if own else b""

    def learn(self, function: bytes, stamp: bytes) -> "list[Queue]":
        """Returns the queues that have waited. Those that must wait on will ask again."""
        if len(self._applied) > _MOST_ACCOUNTS:
            self._applied.clear()
        self._applied.setdefault(function[: layout.ACCOUNT_BYTES], {})[function] = stamp
        self.wanted.pop(function, None)
        return list(self.queues.pop(function, ()))

    def forget(self, account: bytes) -> None:
        """It has left. An erase or a replay may bring its events again."""
        self._applied.pop(account, None)
        for function in [each for each in self.wanted if each.startswith(account)]:
            del self.wanted[function], self.queues[function]
