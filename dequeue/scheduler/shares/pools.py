"""Keeps a pool for each filter in use, and knows which pools want which work.

Whatever takes longer with more accounts (filling a pool, pruning it, ending it) is a generator, run
a step at a time so that the scheduler's lock is never held for long.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf

from msgspec import Struct

from fairlane.dequeue.scheduler.shares.pool import Pool, PoolFilter
from fairlane.schemas.records import FunctionName

STEP = 250  # places or nodes
_CATEGORIES_PER_PLACE = 10  # for the same time
FORGET_MS = 60_000
_FAIR_STEPS = 40  # after so many, a pool that has work is picked from while it fills

# Beyond this many pools, quiet ones are dropped early. One that is in use is never dropped.
_MANY_POOLS = 200
_QUIET_MS = 10_000


class Category(Struct, eq=False):
    """The places that no filter can tell apart: those of one function name, env and shard."""

    name: FunctionName  # with no account
    shard: str
    database: str
    pools: list[Pool]
    places: dict[bytes, None]


class Pools:
    def __init__(self, sequential_share: float, service: bytes) -> None:
        self.by_filter: dict[PoolFilter, Pool] = {}  # the least recently used first
        self._sequential_share = sequential_share
        self._service = service
        self._categories: dict[str, dict[tuple[str, str], Category]] = {}  # by function name
        self._by_function: dict[str | None, dict[Pool, None]] = {}  # None: they take any function
        self._filling: dict[Pool, tuple[Iterator[None], int]] = {}  # with the steps taken
        self._cleaning: deque[Iterator[None]] = deque()
        self._pruned_ms = 0

    def get(self, wanted: PoolFilter, show: Callable[[bytes, Pool], None], now_ms: int) -> Pool:
        """Until the pool has them all, each call has `show` put a step's worth of places in it."""
        pool = self.by_filter.pop(wanted, None)
        if pool is None:
            pool = Pool(wanted, self._sequential_share, self._service)
            for function in _functions(wanted):
                self._by_function.setdefault(function, {})[pool] = None
            self._filling[pool] = self._fill(pool, show), 0
        self.by_filter[wanted] = pool
        pool.seen_ms = now_ms
        if pool in self._filling:
            work, steps = self._filling.pop(pool)
            if not (done := _step(work)):
                self._filling[pool] = work, steps + 1
            pool.filled = done or (steps >= _FAIR_STEPS and bool(pool.root.line))
        return pool

    def category(self, name: FunctionName, shard: str, database: str) -> Category:
        _, env, function = name
        categories = self._categories.get(function)
        if categories is None:
            categories = self._categories[function] = {}
        category = categories.get((env, shard))
        if category is None:
            pools = [
                pool
                for wanted in (function, None)
                for pool in self._by_function.get(wanted, ())
                if pool.filter.admits(name, shard)
            ]
            name = FunctionName("", env, function)
            category = categories[env, shard] = Category(name, shard, database, pools, {})
        return category

    def drop_category(self, category: Category) -> None:
        _, env, function = category.name
        del self._categories[function][env, category.shard]
        if not self._categories[function]:
            del self._categories[function]

    def categories(self, functions: frozenset[str] | None = None) -> Iterator[Category]:
        """Categories may come and go while this is being read."""
        for function in list(self._categories) if functions is None else sorted(functions):
            yield from list(self._categories.get(function, {}).values())

    def clean(self, now_ms: int) -> None:
        """Take a step in forgetting the pools and nodes that are no longer used."""
        if self.by_filter:
            pool = next(iter(self.by_filter.values()))
            quiet_ms = _QUIET_MS if len(self.by_filter) > _MANY_POOLS else 2 * FORGET_MS
            if pool.seen_ms < now_ms - quiet_ms:
                self._drop(pool)
        if not self._cleaning and now_ms - self._pruned_ms >= FORGET_MS:
            self._pruned_ms = now_ms
            self._cleaning.append(self._prune(now_ms - FORGET_MS))
        if self._cleaning and _step(self._cleaning[0]):
            self._cleaning.popleft()

    def _fill(self, pool: Pool, show: Callable[[bytes, Pool], None]) -> Iterator[None]:
        """It joins its categories first, so that what is offered meanwhile waits for nothing."""
        joined = []
        for number, category in enumerate(self.categories(pool.filter.functions), 1):
            # A category that was made after the pool has had it from the start.
            if pool.filter.admits(category.name, category.shard) and pool not in category.pools:
                category.pools.append(pool)
                joined.append(category)
            if not number % _CATEGORIES_PER_PLACE:
                yield
        joined.sort(key=lambda each: len(each.places))
        for category in joined:
            for place in list(category.places):
                if place in category.places:
                    show(place, pool)
                yield

    def _prune(self, before_ms: int) -> Iterator[None]:
        for pool in list(self.by_filter.values()):
            yield from pool.root.prune(before_ms)

    def _drop(self, pool: Pool) -> None:
        del self.by_filter[pool.filter]
        self._filling.pop(pool, None)
        for function in _functions(pool.filter):
            del self._by_function[function][pool]
            if not self._by_function[function]:
                del self._by_function[function]
        self._cleaning.append(self._empty(pool))

    def _empty(self, pool: Pool) -> Iterator[None]:
        for category in self.categories(pool.filter.functions):
            if pool in category.pools:
                category.pools.remove(pool)
            yield
        yield from pool.root.prune(inf, with_work=True)


def _functions(wanted: PoolFilter) -> frozenset[str | None]:
    return frozenset([None]) if wanted.functions is None else wanted.functions


def _step(work: Iterator[None]) -> bool:
    """Return whether the work is done."""
    return len(list(islice(work, STEP))) < STEP
