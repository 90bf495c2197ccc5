"""Charges the time of running leases to their accounts, functions and keys in the share tree."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from fairlane.dequeue.fairness.pool import ByAge, Pick, Pool
from fairlane.dequeue.fairness.shares import Node, advance_keys, share_by_age
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue.claim import Candidate, Visit
from fairlane.fdb_layer.queue.scan import GrantStatus, RunTotals
from fairlane.fdb_layer.queue.settle import Settlement

_TICK_MS = 20
_TICK_MS_PER_GROUP = 0.2  # keeps charging to a small part of a core, however many leases run

# Keys' nodes are only a memory of recent use.
_MAX_KEYS = 5_000

# Results may go to another service. So a grant is looked up, less often as it gets older.
_FIRST_LOOK_MS = 250
_LAST_LOOK_MS = 10_000


@dataclass(slots=True, eq=False)
class _LeaseGroup:
    """Leases of one grant and one node."""

    pool: Pool
    node: Node
    by_age: ByAge
    started_ms: int
    charged_ms: int
    ahead_ms: float  # prepaid for each, and not yet used
    count: int = 0


@dataclass(slots=True)
class _Granted:
    leases: dict[bytes, _LeaseGroup]
    usage: RunTotals  # its function's, when it was made
    started_ms: int
    seen_ms: int  # when those leases were last known to be running


class LeaseAccounting:
    def __init__(self) -> None:
        self._grants: dict[tuple[str, bytes], _Granted] = {}
        self._looks: dict[str, list[tuple[int, bytes]]] = defaultdict(list)
        self._groups: dict[_LeaseGroup, None] = {}
        self._ticked_ms = 0

    def open(
        self,
        pool: Pool,
        pick: Pick,
        database: str,
        visit: Visit,
        candidates: Sequence[Candidate],
        now_ms: int,
    ) -> None:
        """Replace a pick's prepayment with one for what was really granted."""
        leaf = pick.leaf
        by_age = pick.by_age(pick.oldest / pick.items)
        aged = share_by_age(candidates, pick.oldest)
        advance_keys(leaf, candidates)
        weights = {each.queue: each.weight for each in candidates}
        for reference, grant in visit.grants.items():
            groups: dict[str | None, _LeaseGroup] = {}
            leases: dict[bytes, _LeaseGroup] = {}
            self._grants[database, reference] = _Granted(leases, visit.usage, now_ms, now_ms)
            heapq.heappush(self._looks[database], (now_ms + _FIRST_LOOK_MS, reference))
            for digest, lease in grant.leases.items():
                key = lease.item.key
                group = groups.get(key)
                if group is None:
                    node = _key_node(leaf, visit.function, key, weights) if weights else leaf
                    group = _LeaseGroup(
                        pool, node, by_age, now_ms, now_ms, max(1.0, node.estimate_ms)
                    )
                    groups[key] = group
                group.count += 1
                leases[digest] = group
            for group in groups.values():
                self._groups[group] = None
                if pick.oldest and weights:
                    group.by_age = pick.by_age(min(1, aged.get(group.node.id, 0) / group.count))
                    if group.by_age[0]:
                        group.node.forgive(leaf.clock)
            _charge(
                (
                    (group, 0, group.ahead_ms * group.count, group.count)
                    for group in groups.values()
                ),
                now_ms,
            )
        pool.charge(leaf, 0, -pick.estimate_ms * pick.items, -pick.items, by_age, now_ms)
        if len(leaf.children) > 2 * _MAX_KEYS + leaf.running:
            for node in list(leaf.children.values())[:-_MAX_KEYS]:
                if not node.running:
                    del leaf.children[node.id]

    def close(self, database: str, settlements: Iterable[Settlement], now_ms: int) -> None:
        """End leases. Unknown ones are ignored."""
        ended: dict[_LeaseGroup, list[float]] = defaultdict(list)
        for reference, digest, result in settlements:
            if group := self._remove(database, reference, digest):
                # Round trips would otherwise weigh on short jobs.
                held_ms = 1000 * result.held if result and result.held is not None else inf
                ended[group].append(min(held_ms, now_ms - group.started_ms))
        self._end([(group, len(own), sum(own) / len(own)) for group, own in ended.items()], now_ms)

    def to_look_up(self, database: str, limit: int, now_ms: int) -> list[bytes]:
        """Grants that another service may have settled in the meantime."""
        looks = self._looks[database]
        references: list[bytes] = []
        while looks and looks[0][0] <= now_ms and len(references) < limit:
            _, reference = heapq.heappop(looks)
            if grant := self._grants.get((database, reference)):
                references.append(reference)
                wait_ms = min(_LAST_LOOK_MS, max(_FIRST_LOOK_MS, (now_ms - grant.started_ms) // 4))
                heapq.heappush(looks, (now_ms + wait_ms, reference))
        return references

    def reconcile(self, database: str, found: Iterable[GrantStatus], now_ms: int) -> None:
        """End the leases that have ended elsewhere, and refund what they did not use.

        When each ended is not stored, so it counts as its function's average since it began.
        """
        endings = []
        for reference, running, usage in found:
            grant = self._grants.get((database, reference))
            if grant is None:
                continue
            ended = max(1, usage.ended - grant.usage.ended)
            end_ms = grant.started_ms + (usage.spent_ms - grant.usage.spent_ms) / ended
            lasted_ms = min(now_ms, max(grant.seen_ms, end_ms)) - grant.started_ms
            grant.seen_ms = now_ms
            gone = sorted(grant.leases.keys() - running)
            groups = Counter(self._remove(database, reference, digest) for digest in gone)
            endings += [(group, count, lasted_ms) for group, count in groups.items() if group]
        self._end(endings, now_ms)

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

    def _remove(self, database: str, reference: bytes, digest: bytes) -> _LeaseGroup | None:
        grant = self._grants.get((database, reference))
        group = grant.leases.pop(digest, None) if grant else None
        if grant and not grant.leases:
            del self._grants[database, reference]
        return group

    def _end(self, endings: Iterable[tuple[_LeaseGroup, int, float]], now_ms: int) -> None:
        charges = []
        for group, count, lasted_ms in endings:
            group.count -= count
            if not group.count:
                del self._groups[group]
            group.node.learn(lasted_ms, count)
            # At least a millisecond, so that even instant jobs take turns.
            used_ms = group.started_ms - group.charged_ms + max(1.0, lasted_ms)
            charges.append((group, used_ms * count, -group.ahead_ms * count, -count))
        _charge(charges, now_ms)


def _key_node(leaf: Node, function: bytes, key: str | None, weights: dict[bytes, float]) -> Node:
    queue = function if key is None else layout.key_queue_id(function, key)
    node = leaf.child(queue)
    node.used = max(node.used, leaf.clock)
    node.reweigh(weights.get(queue, node.weight))
    return node


def _charge(charges: Iterable[tuple[_LeaseGroup, float, float, int]], now_ms: int) -> None:
    """Charge keys one by one, and their functions once for all."""
    totals: dict[tuple[Pool, Node, ByAge], list[float]] = {}
    for group, used_ms, prepaid_ms, running in charges:
        node = group.node
        if node.parent is not None and node.parent.line is None:
            node.bill(used_ms, prepaid_ms, running, now_ms)
            node = node.parent
        total = totals.setdefault((group.pool, node, group.by_age), [0, 0, 0])
        total[0] += used_ms
        total[1] += prepaid_ms
        total[2] += running
    for (pool, node, by_age), (used_ms, prepaid_ms, count) in totals.items():
        pool.charge(node, used_ms, prepaid_ms, int(count), by_age, now_ms)
