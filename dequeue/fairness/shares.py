"""The tree that shares out executor time: account, environment, function, key.

Each node has a virtual time: the executor milliseconds that it has used, over its weight. The next
lease goes to the sibling with the lowest. A lease is prepaid at an estimate, charged as it runs,
and put right when it ends. A node that has had no work joins at its parent's clock, so idle time
earns nothing.

The sequential scan works at every level: a part of each node's time goes to its child with the
oldest work. One scan over the whole tree could take all of a small node's time, and so starve its
newer children.
"""

import heapq
from collections.abc import Iterator, Sequence
from zlib import crc32

from sortedcontainers import SortedList

from fairlane.fdb_layer.queue.claim import FRONT_CHILDREN, Candidate

_FIRST_ESTIMATE_MS = 100.0
_SMOOTHING = 0.2

# The most executor time that one pick hands out, unless a single job is longer.
QUANTUM_MS = 20_000

_FAVOURED_KEYS = 8
_FAVOURED_COST = 0.6  # of a usual key's lease


class Node:
    __slots__ = (
        *("age", "ages", "blocked", "children", "clock", "estimate_ms", "id", "line", "lot"),
        *("oldest_ms", "owed", "parent", "place", "prepaid_ms", "ready", "running", "seen_ms"),
        *("favoured", "sequential_ms", "used", "visits", "weight"),
    )

    def __init__(self, node: bytes, parent: "Node | None", branches: bool) -> None:
        self.id = node
        self.parent = parent
        # Breaks ties differently in each service, so that they don't all go for the same function.
        self.lot: int = crc32(node, parent.lot if parent else 0)
        self.weight = 1.0
        self.used: float = parent.clock if parent else 0.0
        self.prepaid_ms = 0.0
        self.estimate_ms: float = parent.estimate_ms if parent else _FIRST_ESTIMATE_MS
        self.running = 0
        self.seen_ms = 0
        self.clock: float = 0.0
        self.sequential_ms = 0.0  # what it may still give to its oldest work
        self.children: dict[bytes, Node] = {}
        # The children that have work, by virtual time and by the age of that work. A function has
        # neither: its keys are too many to keep, and are chosen among as the database lists them.
        self.line = SortedList() if branches else None
        self.ages = SortedList() if branches else None
        self.place: tuple[float, int, bytes] | None = None  # in its parent's line
        self.age: tuple[int, int, bytes] | None = None
        self.ready = 0  # of a function
        self.visits = 0
        self.favoured: Sequence[bytes] = ()  # keys that are owed more than a turn in each round
        self.oldest_ms = 0
        self.blocked = False
        self.owed = False  # it had to step aside, and keeps its virtual time when it returns

    @property
    def order(self) -> float:
        return self.used + self.prepaid_ms / self.weight

    def child(self, node: bytes, branches: bool = False) -> "Node":
        if node not in self.children:
            self.children[node] = Node(node, self, branches)
        return self.children[node]

    def path(self) -> Iterator["Node"]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def reweigh(self, weight: float) -> None:
        """What it has used beyond its siblings is repaid at the new rate. Call `sync` after."""
        if weight != self.weight and self.parent:
            lead = max(0.0, self.used - self.parent.clock)
            self.used += lead * (self.weight / weight - 1)
            self.weight = weight

    def sync(self) -> None:
        """Bring its places, and its ancestors', up to date."""
        for node in self.path():
            parent = node.parent
            if parent is None or parent.line is None or parent.ages is None:
                continue
            place = age = None
            if (node.line or node.ready > 0) and not node.blocked:
                if node.place is None and not node.owed:
                    node.used = max(node.used, parent.clock)
                node.owed = False
                place = (node.order, node.lot, node.id)
                age = (node.ages[0][0] if node.ages else node.oldest_ms, node.lot, node.id)
            if place != node.place:
                _replace(parent.line, node.place, place)
                node.place = place
            if age != node.age:
                _replace(parent.ages, node.age, age)
                node.age = age

    def bill(self, used_ms: float, prepaid_ms: float, running: int, now_ms: int) -> None:
        self.used += used_ms / self.weight
        if used_ms < 0 and self.parent and self.used < self.parent.clock:
            # The clock had followed the time that is being refunded.
            self.parent.clock = max(self.used, self.parent.clock + used_ms / self.weight)
        self.running += running
        self.prepaid_ms = self.prepaid_ms + prepaid_ms if self.running else 0.0
        self.seen_ms = now_ms

    def charge(self, used_ms: float, prepaid_ms: float, running: int, now_ms: int) -> None:
        """Bill it and its ancestors."""
        for node in self.path():
            node.bill(used_ms, prepaid_ms, running, now_ms)
        self.sync()
        for node in self.path():
            parent = node.parent
            if parent is not None and parent.line is not None:
                # Time used while no sibling wanted any is not a debt.
                first = parent.children[parent.line[0][-1]] if parent.line else node
                parent.clock = max(parent.clock, first.used)

    def learn(self, lasted_ms: float, count: int) -> None:
        share = 1 - (1 - _SMOOTHING) ** count
        node: Node | None = self
        while node:
            node.estimate_ms += share * (lasted_ms - node.estimate_ms)
            node = node.parent

    def next_child(self, by_age: bool) -> "Node":
        """Of a node that has children with work."""
        waiting = (self.ages if by_age else self.line) or ()
        first = self.children[next(iter(waiting))[-1]]
        if by_age:
            first.forgive(self.clock)
        else:
            self.clock = max(self.clock, first.used)
        return first

    def forgive(self, clock: float) -> None:
        """Or a light node would owe, without end, for time that the sequential scan gave it."""
        self.used = min(self.used, clock + max(QUANTUM_MS, 4 * self.estimate_ms) / self.weight)

    def prune(self, before_ms: int) -> None:
        """Forget the descendants that have had no work and no lease since then."""
        for child in list(self.children.values()):
            child.prune(before_ms)
            busy = child.children or child.running or child.ready or child.blocked
            if not busy and child.seen_ms < before_ms:
                del self.children[child.id]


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
        node = function.children.get(each.queue)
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
    nodes = [function.children.get(each.queue) for each in candidates]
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


def _replace(line: SortedList, old: object, new: object) -> None:
    if old is not None:
        line.remove(old)
    if new is not None:
        line.add(new)
