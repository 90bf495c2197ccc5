"""Shares a function's time among its keys.

The database lists a function's keys a page at a time, in turns, and leases go to the least served
on that page. Turns alone would treat all keys alike. So when there is more than a page, the keys
that were last seen with work are also ranked in memory, and those that are owed time are
*favoured*: the claim reads them wherever they are in the database's line.
"""

import heapq
from collections.abc import Sequence

from fairlane.dequeue.fairness.shares import KeyRanking, KeyShare, Node
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue.queue_claim import FRONT_CHILDREN
from fairlane.fdb_layer.queue.visits import Candidate

_MAX_KEYS = 5_000
_MAX_FAVOURED = 100

# The database's line moves on by a key for this many leases, even if favoured keys take them all.
_LEASES_PER_TURN = 4


def favoured_keys(function: Node, ranking: KeyRanking, count: int) -> list[bytes]:
    """Those that should come before any at the front of the database's line, for `count` leases."""
    found: dict[bytes, float] = {}
    while len(found) < min(count, _MAX_FAVOURED) and _least_served(function, ranking):
        if ranking.heap[0][0] >= ranking.front:
            break
        rank, queue = heapq.heappop(ranking.heap)
        found[queue] = rank
    for queue, rank in found.items():
        heapq.heappush(ranking.heap, (rank, queue))
    return list(found)


def share_among_keys(
    function: Node, candidates: Sequence[Candidate], count: int, oldest: int
) -> dict[bytes, int]:
    """Choose queues for `count` leases, `oldest` of them by age. Changes nothing.

    A queue with a share of 0 is sent to the back of the line.
    """
    turns = -(-count // _LEASES_PER_TURN)
    shares = dict.fromkeys((each.queue for each in candidates), 0)
    aged = share_by_age(candidates, min(oldest, count))
    shares |= aged
    count -= sum(aged.values())
    heap = []
    ranks = [0, 0]
    for each in candidates:
        node = function.keys.get(each.queue)
        used, prepaid_ms, estimate_ms = function.clock, 0.0, function.estimate_ms
        if node:
            lead = (_used(function, node) - used) * node.weight / each.weight
            used, prepaid_ms, estimate_ms = used + lead, node.prepaid_ms, node.estimate_ms
        step = max(1.0, estimate_ms) / each.weight
        order = used + prepaid_ms / each.weight + step * shares[each.queue]
        # Among equals the two ends take turns, so that a crowd of keys cannot hide a new one.
        ranks[each.newest] += 1
        if shares[each.queue] < each.ready:
            second = each.newest == function.visits % 2
            heap.append((order, ranks[each.newest], second, step, each))
    heapq.heapify(heap)
    while heap and count > 0:
        order, rank, second, step, each = heapq.heappop(heap)
        shares[each.queue] += 1
        count -= 1
        if shares[each.queue] < each.ready:
            heapq.heappush(heap, (order + step, rank, second, step, each))
    # A key that is passed over goes on waiting at the front; one that is chosen goes to the back.
    chosen = {queue: share for queue, share in shares.items() if share}
    if any(each.favoured and each.queue in chosen for each in candidates):
        # Or a page of keys that are far ahead would hide the keys that have never had a lease.
        front = [each.queue for each in _front(function, candidates)]
        turns -= sum(queue in chosen for queue in front)
        ahead = [queue for queue in front if queue not in chosen and queue in function.keys]
        chosen |= dict.fromkeys(ahead[: max(0, turns)], 0)
    return chosen


def share_by_age(candidates: Sequence[Candidate], count: int) -> dict[bytes, int]:
    shares = {}
    for each in sorted(candidates, key=lambda each: each.oldest_ms) if count else ():
        shares[each.queue] = share = min(each.ready, count)
        count -= share
    return shares


def advance_keys(
    function: Node, candidates: Sequence[Candidate], favoured: Sequence[bytes]
) -> None:
    """Move a function's clock up to the least served of the keys that wanted a lease."""
    keys = [function.keys.get(each.queue) for each in candidates]
    least = min((key.used if key else 0.0 for key in keys), default=0.0)
    function.visits += 1
    if len(candidates) <= FRONT_CHILDREN:
        function.ranking = None
    else:
        if function.ranking is None:
            function.ranking = KeyRanking([])
            for known in function.keys.values():
                known.rank = None
        for queue in set(favoured).difference(each.queue for each in candidates):
            if idle := function.keys.get(queue):
                idle.rank = None
        for key in filter(None, keys):
            key.backlogged = True
            _rerank(function, key)
        if first := _least_served(function, function.ranking):
            least = min(least, first.used)
    function.clock = max(function.clock, least)


def note_front(function: Node, candidates: Sequence[Candidate]) -> None:
    """After a claim's leases have been charged: what a key must be under to be favoured."""
    if function.ranking is not None:
        keys = (function.keys.get(each.queue) for each in _front(function, candidates))
        function.ranking.front = min((_order(key) if key else 0.0 for key in keys), default=0.0)


def key_share(function: Node, queue: bytes, name: str | None, weight: float | None) -> KeyShare:
    """The share of a key that is being given leases."""
    if not function.keys:
        function.keys = {}  # until now it had the empty dict that all nodes share
    key = function.keys.get(queue)
    if key is None:
        key = function.keys[queue] = KeyShare(
            function.clock, function.estimate_ms, 1.0, queue=queue, name=name
        )
    key.used = _used(function, key)
    key.reweigh(weight or key.weight, function.clock)
    return key


def bill_key(
    function: Node, key: KeyShare, used_ms: float, prepaid_ms: float, running: int, now_ms: int
) -> None:
    """The same as `Node.charge` does at each level above."""
    used = used_ms / key.weight
    key.used += used
    if used < 0 and key.used < function.clock:
        function.clock = max(key.used, function.clock + used)
    key.running += running
    key.prepaid_ms = key.prepaid_ms + prepaid_ms if key.running else 0.0
    key.seen_ms = now_ms
    if running:
        _rerank(function, key)


def trim_keys(function: Node) -> None:
    if len(function.keys) > 2 * _MAX_KEYS + function.running:
        for queue, key in list(function.keys.items())[:-_MAX_KEYS]:
            if not key.running:
                del function.keys[queue]


def _front(function: Node, candidates: Sequence[Candidate]) -> list[Candidate]:
    own = function.id[: layout.FUNCTION_BYTES]
    return [each for each in candidates if not (each.newest or each.favoured or each.queue == own)]


def _used(function: Node, key: KeyShare) -> float:
    """Idle time earns nothing, but a ranked key has had work all along."""
    waited = function.ranking is not None and key.rank is not None
    return key.used if waited else max(key.used, function.clock)


def _order(key: KeyShare) -> float:
    return key.used + key.prepaid_ms / key.weight


def _rerank(function: Node, key: KeyShare) -> None:
    """A rank that is out of date stays in the heap until it is at the top, or they are many."""
    ranking = function.ranking
    # The function's own queue is a candidate in every claim.
    if ranking is None or not key.backlogged or key.name is None:
        key.rank = None
        return
    key.used = _used(function, key)
    if (rank := _order(key)) != key.rank:
        key.rank = rank
        heapq.heappush(ranking.heap, (rank, key.queue))
        if len(ranking.heap) > 3 * len(function.keys):
            keys = function.keys.values()
            ranking.heap = sorted((each.rank, each.queue) for each in keys if each.rank is not None)


def _least_served(function: Node, ranking: KeyRanking) -> KeyShare | None:
    while ranking.heap:
        rank, queue = ranking.heap[0]
        if (key := function.keys.get(queue)) and key.rank == rank:
            return key
        heapq.heappop(ranking.heap)
    return None
