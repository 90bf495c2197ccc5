"""Charges the time of running leases to their accounts, environments and functions."""

from msgspec import Struct

from fairlane.dequeue.scheduler.shares.pool import Pick, Pool, database_of
from fairlane.dequeue.scheduler.shares.tree import ByAge, Node, accrued

_TICK_MS = 20
_TICK_MS_PER_CHARGE = 0.2  # keeps charging to a small part of a core, however many leases run


class Charge(Struct, gc=False, eq=False):
    """The leases of one pick that still run."""

    pool: Pool
    leaf: Node
    by_age: ByAge
    started_ms: int
    charged_ms: int
    ahead_ms: float  # prepaid for each, and not yet used
    count: int


def refund(pool: Pool, pick: Pick, now_ms: int) -> None:
    """Give back the prepayment for what is left of a pick."""
    items, by_age = pick.items, (*pick.by_age, pick.oldest / pick.items)
    pick.items = pick.oldest = 0
    pick.leaf.charge(0.0, -pick.estimate_ms * items, -items, by_age, pool.sequential_share, now_ms)


class Charges:
    def __init__(self) -> None:
        self._open: dict[Charge, None] = {}
        self._ticked_ms = 0

    def start(self, pool: Pool, pick: Pick, count: int, aged: bool, now_ms: int) -> Charge:
        """Take some leases out of a pick, with their prepayment."""
        by_age = (*pick.by_age, float(aged))
        charge = Charge(pool, pick.leaf, by_age, now_ms, now_ms, pick.estimate_ms, count)
        pick.oldest -= count * aged
        self._open[charge] = None
        pick.items -= count
        return charge

    def end(self, charge: Charge, count: int, lasted_ms: float, now_ms: int, whole: bool) -> None:
        """`lasted_ms` is their mean. Only jobs that are `whole` say how long others will take."""
        charge.count -= count
        if not charge.count:
            del self._open[charge]
        if whole:
            charge.leaf.learn(lasted_ms, count)
        # At least a millisecond, so that even instant jobs take turns.
        used_ms = charge.started_ms - charge.charged_ms + max(1.0, lasted_ms)
        _bill(charge, used_ms * count, -charge.ahead_ms * count, -count, now_ms)

    def end_all(self, database: str, now_ms: int) -> None:
        for charge in [x for x in self._open if database_of(x.leaf.id) == database]:
            del self._open[charge]
            _bill(charge, 0.0, -charge.ahead_ms * charge.count, -charge.count, now_ms)

    def tick(self, now_ms: int) -> None:
        if abs(now_ms - self._ticked_ms) < max(_TICK_MS, _TICK_MS_PER_CHARGE * len(self._open)):
            return
        self._ticked_ms = now_ms
        for charge in self._open:
            used_ms, more_ms = accrued(now_ms - charge.charged_ms, charge.ahead_ms)
            if used_ms or more_ms >= _TICK_MS:
                charge.ahead_ms += more_ms
                charge.charged_ms += used_ms
                _bill(charge, used_ms * charge.count, more_ms * charge.count, 0, now_ms)


def _bill(charge: Charge, used_ms: float, prepaid_ms: float, running: int, now_ms: int) -> None:
    share = charge.pool.sequential_share
    charge.leaf.charge(used_ms, prepaid_ms, running, charge.by_age, share, now_ms)
