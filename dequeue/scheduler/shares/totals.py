"""Shares out the room under a total limit among the accounts that wait for it, by weight.

While a total has room, its functions are picked like any others. One that is picked and finds none
leaves the pools, and waits here for a turn: the right to one start. Each turn goes to the account
that has had the least of the total for its weight. So a full total costs no work,
however many accounts wait. The owner enforces the limit; this only decides who gets there.
"""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from msgspec import Struct

from fairlane.dequeue.scheduler.limits import UNLIMITED, Total
from fairlane.dequeue.scheduler.shares.pool import Pick, database_of
from fairlane.dequeue.scheduler.shares.pools import Category
from fairlane.dequeue.scheduler.shares.tree import ROOT, Node
from fairlane.fdb_layer import layout
from fairlane.schemas.defaults import TierFunction
from fairlane.schemas.fields import Throttle
from fairlane.schemas.settings import Bucket, next_start_ms, starts_allowed

# A turn that no executor has taken by then goes to another. Its function returns to the pools.
_TURN_MS = 250
_MOST_TURNS = 1_000  # at one time, so that the scheduler's lock is not held for long
_ACCRUE_MS = 100
_SPARE_SHARES = 100

_serials = count()


class TotalState(NamedTuple):
    """A total as its owner last showed it."""

    name: TierFunction
    concurrency: int | None
    throttle: Throttle | None
    running: int
    bucket: Bucket | None

    @classmethod
    def of(cls, total: Total) -> "TotalState":
        return cls(total.name, total.concurrency, total.throttle, total.running, total.bucket)

    def room(self, now_ms: int) -> int:
        free = UNLIMITED if self.concurrency is None else max(0, self.concurrency - self.running)
        if self.throttle is None:
            return free
        return min(free, starts_allowed(self.throttle, self.bucket, now_ms))

    def next_start_ms(self) -> int:
        return next_start_ms(self.throttle, self.bucket) if self.throttle else 0


class _Share(Struct, eq=False):
    """What an account has had, in milliseconds of the whole total, over its weight."""

    used: float
    weight: float
    places: dict[bytes, None] = {}  # its functions that want a turn, the next one first
    leaves: dict[Node, None] = {}  # where its running leases are counted
    prepaid: float = 0.0  # charged for turns, and not yet run
    rank: int = -1  # the serial number of its current entry in the line


class _Waiting(Struct, eq=False):
    """A function that is kept out of the pools, apart from its turns."""

    line: "_Line"
    share: _Share
    leaf: Node
    ready: int = 0
    turns: int = 0
    cost: float = 0.0  # of each


def _account_weight(leaf: Node) -> float:
    while leaf.parent is not None and leaf.parent.level != ROOT:
        leaf = leaf.parent
    return leaf.weight


class _Line:
    """The accounts of one total."""

    def __init__(self, database: str, state: TotalState, now_ms: int) -> None:
        self.database = database
        self.state = state
        self.accrued_ms = now_ms
        self.promised = 0  # turns, and picks that have yet to be granted
        self.waiting: dict[bytes, _Waiting] = {}  # by place
        self.lapses: dict[bytes, int] = {}  # when each place's turns lapse, the earliest first
        self.shares: dict[bytes, _Share] = {}  # by account
        self.holders: dict[_Share, None] = {}  # those that may have leases running
        self.clock = 0.0
        self._heap: list[tuple[float, int, _Share]] = []
        self._prune_at = _SPARE_SHARES

    def free(self, now_ms: int) -> int:
        return max(0, self.state.room(now_ms) - self.promised)

    def cost(self, leaf: Node) -> float:
        """For how long one start uses up the scarcer of the two limits."""
        slots, throttle = self.state.concurrency, self.state.throttle
        return max(
            max(1.0, leaf.estimate_ms) / slots if slots else 0.0,
            1000 * throttle.period / throttle.limit if throttle else 0.0,
        )

    def share(self, leaf: Node) -> _Share:
        """An account that has not been waiting joins at the clock, so idle time earns nothing."""
        if len(self.shares) > self._prune_at:
            self.shares = {
                account: share
                for account, share in self.shares.items()
                if share.places or share in self.holders or share.used > self.clock
            }
            self._prune_at = 2 * len(self.shares) + _SPARE_SHARES
        share = self.shares.setdefault(
            leaf.id[: layout.ACCOUNT_BYTES], _Share(0.0, _account_weight(leaf))
        )
        if not share.places:
            share.used = max(share.used, self.clock)
        return share

    def charge(self, share: _Share, amount: float) -> None:
        share.used += amount / share.weight
        if share.places:
            share.rank = next(_serials)
            heappush(self._heap, (share.used, share.rank, share))

    def first(self) -> _Share | None:
        while self._heap:
            _, rank, share = self._heap[0]
            if rank == share.rank and share.places:
                return share
            heappop(self._heap)
        return None

    def hold(self, share: _Share, leaf: Node) -> None:
        share.leaves[leaf] = self.holders[share] = None

    def accrue(self, now_ms: int) -> None:
        """Charge for slots that are held longer than their turns had prepaid."""
        elapsed_ms, slots = now_ms - self.accrued_ms, self.state.concurrency
        if elapsed_ms < _ACCRUE_MS:
            return
        self.accrued_ms = now_ms
        overran = False
        for share in list(self.holders):
            share.leaves = {leaf: None for leaf in share.leaves if leaf.running or leaf.ready}
            if not share.leaves:
                share.prepaid = 0.0
                del self.holders[share]
            elif slots and self.waiting:
                share.prepaid -= sum(leaf.running for leaf in share.leaves) * elapsed_ms / slots
                if share.prepaid < 0:
                    self.charge(share, -share.prepaid)
                    share.prepaid, overran = 0.0, True
        # Time used while no other account wanted any is not a debt.
        if overran and (first := self.first()):
            self.clock = max(self.clock, first.used)


class _Admitted(Struct):
    """The starts that a pick has been promised."""

    line: _Line
    items: int
    share: _Share | None = None  # None if it did not have to wait
    cost: float = 0.0


class TotalQueues:
    """Not safe to share between threads. `show` offers a place again."""

    def __init__(self, show: Callable[[bytes], None], blocked: Callable[[bytes], bool]) -> None:
        self.next_ms: int | None = None  # when `tick` may next give a turn
        self.lines: dict[TierFunction, _Line] = {}
        self.waiting: dict[bytes, _Waiting] = {}  # by place
        self._admitted: dict[Pick, _Admitted] = {}
        self._show = show
        self._blocked = blocked

    def learn(self, database: str, states: Iterable[TotalState], now_ms: int) -> None:
        for state in states:
            if (line := self.lines.get(state.name)) is None:
                self.lines[state.name] = _Line(database, state, now_ms)
            elif line.state != state:
                line.state, self.next_ms = state, now_ms

    def forget(self, database: str) -> None:
        """Its totals may have changed, and are learned again as they are met."""
        for name, line in list(self.lines.items()):
            if line.database == database:
                del self.lines[name]
                for place in list(line.waiting):
                    self._return_to_pools(place)
        self._admitted = {x: y for x, y in self._admitted.items() if y.line.database != database}

    def admit(self, pick: Pick, category: Category, now_ms: int) -> int:
        """How many of a pick's items may be leased. If not all, its function waits."""
        line = self.lines.get(TierFunction.on(category.shard, category.name.function))
        place = pick.leaf.id
        if place in self.waiting and self.waiting[place].line is not line:
            self._return_to_pools(place)  # its account has moved to another tier
        if line is None or line.database != database_of(place):
            return pick.items
        if waiting := line.waiting.get(place):
            items = min(pick.items, waiting.turns)
            waiting.turns -= items
            line.lapses.pop(place, None)
            if waiting.turns:
                line.lapses[place] = now_ms + _TURN_MS
            admitted = _Admitted(line, items, waiting.share, waiting.cost)
        else:
            items = min(pick.items, line.free(now_ms))
            line.promised += items
            admitted = _Admitted(line, items)
            if items < pick.items:
                share = line.share(pick.leaf)
                self.waiting[place] = line.waiting[place] = _Waiting(line, share, pick.leaf)
                line.hold(share, pick.leaf)
        if items:
            self._admitted[pick] = admitted
        if place in line.waiting:
            self._show(place)
        return items

    def finish(self, pick: Pick, started: int, now_ms: int) -> None:
        """Charge for what really started."""
        admitted = self._admitted.pop(pick, None)
        if admitted is None:
            return
        line, share = admitted.line, admitted.share
        line.promised -= admitted.items
        if share:
            share.used -= admitted.items * admitted.cost / share.weight
            share.weight = _account_weight(pick.leaf)
            line.charge(share, started * admitted.cost)
        if line.waiting:
            self.next_ms = now_ms

    def offered(self, place: bytes, ready: int, now_ms: int) -> int:
        """Of a waiting function's `ready` items, how many the pools may see."""
        waiting = self.waiting[place]
        if not ready:
            self._remove(place)
            self.next_ms = now_ms
            return 0
        waiting.ready, share = ready, waiting.share
        if ready > waiting.turns and place not in share.places:
            share.places[place] = None
            waiting.line.charge(share, 0.0)
            self.next_ms = now_ms
        return min(ready, waiting.turns)

    def tick(self, now_ms: int) -> None:
        if self.next_ms is None or now_ms < self.next_ms:
            return
        wakes = []
        for line in self.lines.values():
            while line.lapses and (first := next(iter(line.lapses.items())))[1] <= now_ms:
                self._return_to_pools(first[0])
            line.accrue(now_ms)
            self._give_turns(line, now_ms)
            if line.lapses:
                wakes.append(next(iter(line.lapses.values())))
            if line.first() and line.state.next_start_ms() > now_ms:
                wakes.append(line.state.next_start_ms())
        self.next_ms = min(wakes, default=None)

    def _give_turns(self, line: _Line, now_ms: int) -> None:
        free = min(line.free(now_ms), _MOST_TURNS - line.promised)
        changed: dict[bytes, None] = {}
        while free > 0 and (share := line.first()):
            place = next(iter(share.places))
            waiting = line.waiting[place]
            if self._blocked(place):
                self._return_to_pools(place)
                continue
            del share.places[place]
            if not waiting.turns:
                waiting.cost = line.cost(waiting.leaf)
                line.lapses[place] = now_ms + _TURN_MS
            waiting.turns += 1
            if waiting.ready > waiting.turns:
                share.places[place] = None
            line.clock = max(line.clock, share.used)
            line.promised += 1
            line.hold(share, waiting.leaf)
            line.charge(share, waiting.cost)
            share.prepaid += waiting.cost
            changed[place] = None
            free -= 1
        for place in changed:
            self._show(place)

    def _return_to_pools(self, place: bytes) -> None:
        self._remove(place)
        self._show(place)

    def _remove(self, place: bytes) -> None:
        waiting = self.waiting.pop(place)
        line = waiting.line
        del line.waiting[place]
        line.lapses.pop(place, None)
        waiting.share.places.pop(place, None)
        if waiting.turns:
            line.promised -= waiting.turns
            line.charge(waiting.share, -waiting.turns * waiting.cost)
