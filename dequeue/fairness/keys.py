"""Shares a function's time among its keys.

Keys are too many to keep in line, so they are chosen among as the database lists them, and only
their recent use is remembered.
"""

import heapq
from collections.abc import Sequence

from fairlane.dequeue.fairness.shares import Node, Share
from fairlane.fdb_layer.queue.claim import FRONT_CHILDREN
from fairlane.fdb_layer.queue.visits import Candidate

_MAX_KEYS = 5_000
_FAVOURED_KEYS = 8
_FAVOURED_COST = 0.6  # of a usual key's lease


def share_among_keys(
    function: Node, candidates: Sequence[Candidate], count: int, oldest: int
) -> dict[bytes, int]:
    """Choose queues for `count` leases, `oldest` of them by age. Changes nothing."""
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
            lead = max(0.0, node.used - used) * node.weight / each.weight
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
    return {queue: share for queue, share in shares.items() if share}


def share_by_age(candidates: Sequence[Candidate], count: int) -> dict[bytes, int]:
    shares = {}
    for each in sorted(candidates, key=lambda each: each.oldest_ms) if count else ():
        shares[each.queue] = share = min(each.ready, count)
        count -= share
    return shares


def advance_keys(function: Node, candidates: Sequence[Candidate]) -> None:
    """Move a function's clock up to the least served of the keys that wanted a lease."""
    nodes = [function.keys.get(each.queue) for each in candidates]
    least = min((node.used if node else 0.0 for node in nodes), default=0.0)
    function.clock = max(function.clock, least)
    function.visits += 1
    if len(candidates) > FRONT_CHILDREN:
        costs = sorted(
            ((node or function).estimate_ms / each.weight, each.queue)
            for node, each in zip(nodes, candidates, strict=True)
        )
        cheap = _FAVOURED_COST * costs[len(costs) // 2][0]
        function.favoured = [queue for cost, queue in costs[:_FAVOURED_KEYS] if cost < cheap]


def key_share(function: Node, queue: bytes, weight: float | None) -> Share:
    """The share of a key that is being given leases."""
    if not function.keys:
        function.keys = {}  # until now it had the empty dict that all nodes share
    key = function.keys.get(queue)
    if key is None:
        key = function.keys[queue] = Share(function.clock, function.estimate_ms, 1.0)
    key.used = max(key.used, function.clock)
    key.reweigh(weight or key.weight, function.clock)
    return key


def bill_key(
    function: Node, key: Share, used_ms: float, prepaid_ms: float, running: int, now_ms: int
) -> None:
    """The same as `Node.charge` does at each level above."""
    used = used_ms / key.weight
    key.used += used
    if used < 0 and key.used < function.clock:
        function.clock = max(key.used, function.clock + used)
    key.running += running
    key.prepaid_ms = key.prepaid_ms + prepaid_ms if key.running else 0.0
    key.seen_ms = now_ms


def trim_keys(function: Node) -> None:
    if len(function.keys) > 2 * _MAX_KEYS + function.running:
        for queue, key in list(function.keys.items())[:-_MAX_KEYS]:
            if not key.running:
                del function.keys[queue]
