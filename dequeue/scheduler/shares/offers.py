"""The work that a service's owners offer, and the pools that choose among all of it.

An offer may be too high. A pick is prepaid, and the owner gives back what it could not lease.
"""

from contextlib import AbstractContextManager

from msgspec import Struct
from msgspec.structs import replace

from fairlane.dequeue.scheduler.shares.charges import Charge, Charges, refund
from fairlane.dequeue.scheduler.shares.pool import Pick, Pool, PoolFilter
from fairlane.dequeue.scheduler.shares.pools import Category, Pools
from fairlane.dequeue.scheduler.shares.totals import TotalQueues
from fairlane.dequeue.scheduler.shares.tree import ACCOUNT, ENVIRONMENT, FUNCTION
from fairlane.fdb_layer import layout
from fairlane.schemas.records import FunctionName

_SET_ASIDE = 1_000  # functions that one call may leave waiting for a total limit


class Offer(Struct, gc=False, eq=False):
    place: bytes
    category: Category
    ready: int = 0
    oldest_ms: int = 0
    weights: tuple[float, ...] = ()  # by level


class Shares:
    """Hold `lock` for every call. Nothing is read or written under it."""

    def __init__(
        self, sequential_share: float, service: bytes, lock: AbstractContextManager[object]
    ) -> None:
        self.lock = lock
        self.pools = Pools(sequential_share, service)
        self.offers: dict[bytes, Offer] = {}  # by place
        self.charges = Charges()
        self.totals = TotalQueues(lambda place: self._show(self.offers[place]), self._is_blocked)
        self._blocked: dict[bytes, set[str]] = {}  # accounts, each with the databases that say so
        self.now_ms = 0

    def tick(self, now_ms: int) -> None:
        if now_ms != self.now_ms:
            self.now_ms = now_ms
            self.pools.clean(now_ms)
            self.charges.tick(now_ms)
        self.totals.tick(now_ms)

    def pool(self, wanted: PoolFilter) -> Pool:
        """A new pool takes in a step's worth of work at each call, until it is `filled`."""
        return self.pools.get(wanted, self._show_to, self.now_ms)

    def offer(
        self,
        database: str,
        place: bytes,
        name: FunctionName,
        shard: str,
        ready: int,
        oldest_ms: int,
        weights: tuple[float, ...],
    ) -> None:
        offer = self.offers.get(place)
        if offer is not None and offer.category.shard != shard:
            self.withdraw(place)
            offer = None
        if offer is None:
            offer = self.offers[place] = Offer(place, self.pools.category(name, shard, database))
            offer.category.places[place] = None
        offer.ready, offer.oldest_ms, offer.weights = ready, oldest_ms, weights
        self._show(offer)

    def withdraw(self, place: bytes) -> None:
        if (offer := self.offers.pop(place, None)) is not None:
            offer.ready, category = 0, offer.category
            self._show(offer)
            del category.places[place]
            if not category.places:
                self.pools.drop_category(category)

    def block(self, database: str, account: bytes, blocked: bool) -> None:
        """Hide all of an account's offers, or show them again."""
        databases = self._blocked.pop(account, set()) - {database}
        if blocked or databases:
            self._blocked[account] = databases | {database} if blocked else databases
        for pool in self.pools.by_filter.values():
            if node := pool.find(account):
                node.blocked = (account in self._blocked) << ACCOUNT
                node.sync()

    def forget(self, database: str) -> None:
        """Its owner has lost its memory."""
        for category in self.pools.categories():
            for place in list(category.places) if category.database == database else ():
                self.withdraw(place)
        for account in [x for x, databases in self._blocked.items() if database in databases]:
            self.block(database, account, False)
        self.charges.end_all(database, self.now_ms)
        self.totals.forget(database)

    def pick(self, pool: Pool, count: int, busy: set[bytes] | None) -> list[Pick]:
        """Each is cut to the room under its total limit, if it has one."""
        now_ms, set_aside = self.now_ms, 0
        while True:
            picks = pool.pick(count, now_ms, busy)
            if not self.totals.lines:
                return picks
            for pick in picks:
                items = self.totals.admit(pick, self.offers[pick.leaf.id].category, now_ms)
                if items < pick.items:
                    oldest = min(items, pick.oldest)
                    rest = replace(pick, items=pick.items - items, oldest=pick.oldest - oldest)
                    refund(pool, rest, now_ms)
                    pick.items, pick.oldest = items, oldest
            set_aside += len(picks)
            if not picks or any(pick.items for pick in picks) or set_aside >= _SET_ASIDE:
                return [pick for pick in picks if pick.items]
            self.totals.tick(now_ms)

    def started(self, pool: Pool, pick: Pick, count: int, now_ms: int) -> list[Charge]:
        """Say how many of a pick's items were leased, and get the charge of each.

        Its function must then be offered anew.
        """
        if self.totals.lines:
            self.totals.finish(pick, count, now_ms)
        charges, oldest = [], pick.oldest if pick.oldest < count else count
        if oldest:
            charges += [self.charges.start(pool, pick, oldest, True, now_ms)] * oldest
        if rest := count - oldest:
            charges += [self.charges.start(pool, pick, rest, False, now_ms)] * rest
        if pick.items:
            refund(pool, pick, now_ms)
        return charges

    def _show_to(self, place: bytes, pool: Pool) -> None:
        self._show(self.offers[place], [pool])

    def _show(self, offer: Offer, pools: list[Pool] | None = None) -> None:
        place, ready = offer.place, offer.ready
        if place in self.totals.waiting:
            ready = self.totals.offered(place, ready, self.now_ms)
        for pool in pools or offer.category.pools:
            if ready:
                leaf = pool.leaf(place, self._blocked)
                if leaf.weights != offer.weights:
                    for level in (ACCOUNT, ENVIRONMENT, FUNCTION):
                        leaf.set_weight(level, offer.weights[level])
                leaf.ready, leaf.oldest_ms, leaf.seen_ms = ready, offer.oldest_ms, self.now_ms
                leaf.sync()
            elif (found := pool.find(place)) is not None and found.ready:
                found.ready = 0
                found.sync()

    def _is_blocked(self, place: bytes) -> bool:
        return place[: layout.ACCOUNT_BYTES] in self._blocked
