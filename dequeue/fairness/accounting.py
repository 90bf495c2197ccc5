"""Charges the time of running leases to their accounts, functions and keys in the share tree."""

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, field

from fairlane.dequeue.fairness.keys import (
    advance_keys,
    bill_key,
    key_share,
    note_front,
    share_by_age,
    trim_keys,
)
from fairlane.dequeue.fairness.pool import Pick, Pool
from fairlane.dequeue.fairness.shares import ByAge, KeyShare, Node
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue.endings import Ending
from fairlane.fdb_layer.queue.grants import Settlement
from fairlane.fdb_layer.queue.scan import GrantStatus
from fairlane.fdb_layer.queue.visits import Candidate, Visit

_TICK_MS = 20
_TICK_MS_PER_GROUP = 0.2  # keeps charging to a small part of a core, however many leases run

# Results may go to another service. So a grant is looked up, less often as it gets older.
_FIRST_LOOK_MS = 250
_LAST_LOOK_MS = 10_000


class _LeaseGroup(Struct, gc=False, eq=False):
    """Leases of one grant, one function and one key."""

    pool: Pool
    leaf: Node
    key: KeyShare | None  # None where the function had no keys to choose among
    by_age: ByAge
    started_ms: int
    charged_ms: int
    ahead_ms: float  # prepaid for each, and not yet used
    count: int


class _Granted(Struct, gc=False, eq=False):
    reference: bytes
    leases: dict[bytes, _LeaseGroup]
    started_ms: int


class _Grants(Struct):
    """Those of one database."""

    by_reference: dict[bytes, _Granted] = field(default_factory=dict)
    new: deque[_Granted] = field(default_factory=deque)  # not yet looked up, the oldest first
    looks: list[tuple[int, bytes]] = field(default_factory=list)  # a heap, for the others


class LeaseAccounting:
    def __init__(self) -> None:
        self._grants: dict[str, _Grants] = defaultdict(_Grants)
        self._groups: dict[_LeaseGroup, None] = {}
        self._ticked_ms = 0

    def start(
        self,
        pool: Pool,
        pick: Pick,
        database: str,
        reference: bytes,
        digests: Collection[bytes],
        now_ms: int,
    ) -> None:
        """Take some leases out of a pick, with their prepayment. Picks may share a `reference`."""
        count = len(digests)
        if not count:
            return
        group = _LeaseGroup(
            pool, pick.leaf, None, pick.by_age, now_ms, now_ms, pick.estimate_ms, count
        )
        self._groups[group] = None
        leases = self._leases(database, reference, now_ms)
        for digest in digests:
            leases[digest] = group
        pick.items -= count
        if pick.oldest > pick.items:
            pick.oldest = pick.items

    def refund(self, pool: Pool, pick: Pick, now_ms: int) -> None:
        """Give back the prepayment for what is left of a pick."""
        if items := pick.items:
            prepaid_ms = pick.estimate_ms * items
            pick.leaf.charge(0.0, -prepaid_ms, -items, pick.by_age, pool.sequential_share, now_ms)
            pick.items = pick.oldest = 0

    def open(
        self,
        pool: Pool,
        pick: Pick,
        database: str,
        visit: Visit,
        candidates: Sequence[Candidate],
        now_ms: int,
    ) -> None:
        """Start the leases that a visit granted, and refund the rest of the pick."""
        if candidates:
            self._open_keys(pool, pick, database, visit, candidates, now_ms)
        else:
            pick.leaf.visits += 1
            for reference, grant in visit.grants.items():
                self.start(pool, pick, database, reference, grant.leases, now_ms)
        if pick.items:
            self.refund(pool, pick, now_ms)

    def close(self, database: str, settlements: Iterable[Settlement], now_ms: int) -> None:
        """End leases. Unknown ones are ignored."""
        grants = self._grants[database].by_reference
        ended: dict[_LeaseGroup, list[float]] = defaultdict(list)
        for reference, digest, result in settlements:
            group = _remove(grants, reference, digest)
            if group is None:
                continue
            lasted_ms: float = now_ms - group.started_ms
            # Round trips would otherwise weigh on short jobs.
            if result is not None and result.held is not None and 1000 * result.held < lasted_ms:
                lasted_ms = 1000 * result.held
            if group.count == 1 and group.key is None:
                used_ms, share = self._end(group, 1, lasted_ms), group.pool.sequential_share
                group.leaf.charge(used_ms, -group.ahead_ms, -1, group.by_age, share, now_ms)
            else:
                ended[group].append(lasted_ms)
        self._end_all(
            [(each, len(own), sum(own) / len(own)) for each, own in ended.items()], now_ms
        )

    def to_look_up(self, database: str, limit: int, now_ms: int) -> list[bytes]:
        """Grants that another service may have settled in the meantime."""
        grants = self._grants[database]
        new, looks = grants.new, grants.looks
        while new and new[0].started_ms + _FIRST_LOOK_MS <= now_ms:
            if (first := new.popleft()).leases:
                heapq.heappush(looks, (first.started_ms + _FIRST_LOOK_MS, first.reference))
        references: list[bytes] = []
        while looks and looks[0][0] <= now_ms and len(references) < limit:
            _, reference = heapq.heappop(looks)
            if grant := grants.by_reference.get(reference):
                references.append(reference)
                wait_ms = min(_LAST_LOOK_MS, max(_FIRST_LOOK_MS, (now_ms - grant.started_ms) // 4))
                heapq.heappush(looks, (now_ms + wait_ms, reference))
        return references

    def close_reported(self, database: str, endings: Iterable[Ending], now_ms: int) -> None:
        """End leases whose results went to another service, and refund what they did not use."""
        grants = self._grants[database].by_reference
        ended: dict[_LeaseGroup, list[float]] = defaultdict(list)
        for reference, digest, at_ms, held in endings:
            if group := _remove(grants, reference, digest):
                # The other service's clock may differ, so `held` is checked against this one's.
                lasted_ms = at_ms - group.started_ms if held is None else 1000 * held
                ended[group].append(max(0, min(lasted_ms, now_ms - group.started_ms)))
        self._end_all(
            [(each, len(own), sum(own) / len(own)) for each, own in ended.items()], now_ms
        )

    def reconcile(self, database: str, found: Iterable[GrantStatus], now_ms: int) -> None:
        """End the leases that are gone with no result, as after an expiry or a forced move."""
        grants = self._grants[database].by_reference
        gone = [
            Settlement(reference, digest, None)
            for reference, running in found
            if reference in grants
            for digest in grants[reference].leases
            if digest not in running
        ]
        self.close(database, gone, now_ms)

    def tick(self, now_ms: int) -> None:
        if now_ms - self._ticked_ms < max(_TICK_MS, _TICK_MS_PER_GROUP * len(self._groups)):
            return
        self._ticked_ms = now_ms
        charges = []
        for group in self._groups:
            elapsed_ms = now_ms - group.charged_ms
            if elapsed_ms >= _TICK_MS:
                spent_ms = min(group.ahead_ms, elapsed_ms)
                group.ahead_ms -= spent_ms
                group.charged_ms = now_ms
                charges.append((group, float(elapsed_ms * group.count), -spent_ms * group.count, 0))
        _charge(charges, now_ms)

    def _leases(self, database: str, reference: bytes, now_ms: int) -> dict[bytes, _LeaseGroup]:
        grants = self._grants[database]
        grant = grants.by_reference.get(reference)
        if grant is None:
            grant = grants.by_reference[reference] = _Granted(reference, {}, now_ms)
            grants.new.append(grant)
        return grant.leases

    def _open_keys(
        self,
        pool: Pool,
        pick: Pick,
        database: str,
        visit: Visit,
        candidates: Sequence[Candidate],
        now_ms: int,
    ) -> None:
        """Prepay each lease anew, at its own key's estimate."""
        leaf, function = pick.leaf, visit.function
        aged = share_by_age(candidates, pick.oldest)
        advance_keys(leaf, candidates, pick.favoured)
        listed = {each.queue: each for each in candidates}
        for reference, grant in visit.grants.items():
            leases = self._leases(database, reference, now_ms)
            by_key: dict[str | None, list[bytes]] = defaultdict(list)
            for digest, lease in grant.leases.items():
                by_key[lease.item.key].append(digest)
            charges = []
            for name, digests in by_key.items():
                queue = function if name is None else layout.key_queue_id(function, name)
                seen, count = listed.get(queue), len(digests)
                key = key_share(leaf, queue, name, seen.weight if seen else None)
                key.backlogged |= seen is not None and seen.ready > count
                part = min(1, aged.get(queue, 0) / count)
                if part:
                    key.forgive(leaf.clock)
                by_age, ahead_ms = (*pick.by_age[:3], part), max(1.0, key.estimate_ms)
                group = _LeaseGroup(pool, leaf, key, by_age, now_ms, now_ms, ahead_ms, count)
                self._groups[group] = None
                for digest in digests:
                    leases[digest] = group
                charges.append((group, 0.0, ahead_ms * count, count))
            _charge(charges, now_ms)
        note_front(leaf, candidates)
        trim_keys(leaf)

    def _end(self, group: _LeaseGroup, count: int, lasted_ms: float) -> float:
        """Return the time that is still to be charged for these leases."""
        group.count -= count
        if not group.count:
            del self._groups[group]
        if group.key is not None:
            group.key.learn(lasted_ms, count)
        group.leaf.learn(lasted_ms, count)
        # At least a millisecond, so that even instant jobs take turns.
        return (group.started_ms - group.charged_ms + max(1.0, lasted_ms)) * count

    def _end_all(self, endings: Iterable[tuple[_LeaseGroup, int, float]], now_ms: int) -> None:
        charges = [
            (group, self._end(group, count, lasted_ms), -group.ahead_ms * count, -count)
            for group, count, lasted_ms in endings
        ]
        _charge(charges, now_ms)


def _remove(grants: dict[bytes, _Granted], reference: bytes, digest: bytes) -> _LeaseGroup | None:
    grant = grants.get(reference)
    if grant is None:
        return None
    group = grant.leases.pop(digest, None)
    if not grant.leases:
        del grants[reference]
    return group


def _charge(charges: Iterable[tuple[_LeaseGroup, float, float, int]], now_ms: int) -> None:
    """Charge keys one by one, and their functions once for all."""
    totals: dict[tuple[Pool, Node, ByAge], list[float]] = {}
    for group, used_ms, prepaid_ms, running in charges:
        if group.key is not None:
            bill_key(group.leaf, group.key, used_ms, prepaid_ms, running, now_ms)
        total = totals.setdefault((group.pool, group.leaf, group.by_age), [0, 0, 0])
        total[0] += used_ms
        total[1] += prepaid_ms
        total[2] += running
    for (pool, leaf, by_age), (used_ms, prepaid_ms, count) in totals.items():
        leaf.charge(used_ms, prepaid_ms, int(count), by_age, pool.sequential_share, now_ms)
