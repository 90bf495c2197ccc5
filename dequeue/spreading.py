"""Shares one executor's slots among owners, when its databases are in several services.

Each owner says how many slots its waiting accounts hold for each unit of their weight. A free slot
goes to the owner for which that is least. Since slots are whole, the sum of that figure over time
settles the rest.
"""

from heapq import heapify, heapreplace
from itertools import islice
from typing import Generic, TypeVar

from fairlane.dequeue.scheduler.shares.pool import Pool, PoolFilter
from fairlane.schemas.leases import Waiting

K = TypeVar("K")

_SAMPLE = 2_000  # accounts; with more, the rest are taken to be like these
_POOLS = 200  # that are remembered
_SLOT_SECONDS = 1.0  # a slot that is held now counts as having been held this long


class Meter:
    """An owner's side. Hold the shares' lock."""

    def __init__(self) -> None:
        self._last: dict[PoolFilter, tuple[Waiting, int]] = {}

    def read(self, pool: Pool, now_ms: int) -> Waiting:
        last, at_ms = self._last.pop(pool.filter, (Waiting(), now_ms))
        seconds = max(0, now_ms - at_ms) / 1000
        served = last.served + (seconds * last.running / last.weight if last.weight else 0)
        sample = list(islice(pool.root.line.values(), _SAMPLE))
        scale = len(pool.root.line) / max(1, len(sample))
        weight, running = sum(x.weight for x in sample), sum(x.running for x in sample)
        waiting = Waiting(weight * scale, running * scale, served)
        _remember(self._last, pool.filter, (waiting, now_ms))
        return waiting


class Splitter(Generic[K]):
    """The side of the service that an executor asks. `K` names an owner."""

    def __init__(self) -> None:
        # What each owner last said, and how far it was ahead of the least served.
        self._last: dict[PoolFilter, dict[K, tuple[Waiting, float]]] = {}

    def split(self, wanted: PoolFilter, slots: int, owners: dict[K, Waiting]) -> dict[K, int]:
        """A part, perhaps 0, for each owner that has work."""
        last, leads = self._last.pop(wanted, {}), dict[K, float]()
        owners = {owner: now for owner, now in owners.items() if now.weight}
        for owner, (before, lead) in last.items():
            # An account that has just come must not wait for the debts of its neighbours.
            if (now := owners.get(owner)) and now.weight <= before.weight:
                leads[owner] = lead + max(0.0, now.served - before.served)
        least = min(leads.values(), default=0.0)
        state = {owner: (now, leads.get(owner, least) - least) for owner, now in owners.items()}
        _remember(self._last, wanted, state)
        names, parts = list(state), dict.fromkeys(state, 0)
        line = [
            (lead + now.running * _SLOT_SECONDS / now.weight, names[number] in leads, number)
            for number, (now, lead) in enumerate(state.values())
        ]
        heapify(line)
        for _ in range(slots if line else 0):
            rank, _, number = line[0]
            parts[names[number]] += 1
            heapreplace(line, (rank + _SLOT_SECONDS / owners[names[number]].weight, True, number))
        return parts


def _remember(pools: dict[PoolFilter, K], wanted: PoolFilter, value: K) -> None:
    pools[wanted] = value
    if len(pools) > _POOLS:
        del pools[next(iter(pools))]
