"""The tree that shares out executor time: account, environment, function.

Each node has a virtual time: the executor milliseconds that it has used, over its weight. The next
lease goes to the sibling with the lowest. A lease is prepaid at an estimate, and for more as it
runs; its end says what it used. A node that has had no work joins at its parent's clock, so idle
time earns nothing. A clock never goes back, or the nodes that had joined at it would be in debt for
nothing.

The sequential scan works at every level: a part of each node's time goes to its child with the
oldest work. One scan over the whole tree could take all of a small node's time, and so starve its
newer children.

A level with one child has nothing to choose, and so gets no node. An account with one function is
a single node, which stands for the account, the environment and the function. It is split when a
second function comes. No history is lost by that: an only child is never ahead of its parent's
clock.
"""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import Struct, structs

from fairlane.fdb_layer import layout

_FIRST_ESTIMATE_MS = 100.0
_SMOOTHING = 0.2

# The most executor time that one pick hands out, unless a single job is longer.
QUANTUM_MS = 20_000

# So much of a running lease stays prepaid, since its job may be over and only its result be late.
_DOUBTFUL_MS = 5_000

ROOT, ACCOUNT, ENVIRONMENT, FUNCTION = range(4)

# By a node's level: the part of a descendant's id that says which child it is under.
CHILD_ID = (slice(layout.ACCOUNT_BYTES), slice(layout.ENVIRONMENT_BYTES), slice(None))

# By level: the part of some leases that a node gave by age, and not by virtual time.
ByAge = tuple[float, float, float, float]

# A rank is one integer, a time above a lot, since heaps compare integers faster than tuples.
_LOT_BITS = 60
LOT = (1 << _LOT_BITS) - 1
_RANKS_PER_MS = float(1 << 30)
_SPARE_RANKS = 16
_RANK, _AGE = attrgetter("rank"), attrgetter("age")
_serials = count()

# Shared by the nodes that have nothing to put in them. Never written to.
_NO_ENTRIES: dict[Any, Any] = {}
_NO_RANKS: list[int] = []


class Share(Struct, gc=False, eq=False):
    """The time that one of several siblings has had."""

    used: float
    estimate_ms: float
    weight: float
    seen_ms: int = 0
    prepaid_ms: float = 0.0
    running: int = 0

    def reweigh(self, weight: float, clock: float) -> None:
        """What it has used beyond its siblings is repaid at the new rate."""
        self.used += max(0.0, self.used - clock) * (self.weight / weight - 1)
        self.weight = weight

    def forgive(self, clock: float) -> None:
        """Or a light node would owe, without end, for time that the sequential scan gave it."""
        self.used = min(self.used, clock + max(QUANTUM_MS, 4 * self.estimate_ms) / self.weight)

    def rejoin(self, clock: float, running: int) -> None:
        """The clock has moved on while its leases ran, so their time so far is not added to it."""
        ran_ms = min(self.prepaid_ms, running * _DOUBTFUL_MS) if running else 0
        self.used = max(self.used, clock - ran_ms / self.weight)

    def use(self, used_ms: float, clock: float) -> None:
        """A refund cancels debt, but earns no credit."""
        used = self.used + used_ms / self.weight
        self.used = used if used_ms >= 0 else max(used, min(self.used, clock))

    def learn(self, lasted_ms: float, count: int) -> None:
        self.estimate_ms += (1 - (1 - _SMOOTHING) ** count) * (lasted_ms - self.estimate_ms)


class Node(Share, kw_only=True):
    """It stands for every level below its parent's, down to its own.

    The garbage collector does not see nodes, so a tree must be ended with `dismantle`.
    """

    id: bytes
    level: int
    parent: "Node | None"
    lot: int  # breaks ties differently in each service, so that they go for different functions
    children: "dict[bytes, Node]"
    line: "dict[int, Node]"  # the children that have work, by lot
    line_heap: list[int]  # their ranks by virtual time
    age_heap: list[int]  # and by the age of that work
    rank: int | None = None  # in its parent's `line_heap`
    age: int | None = None  # in its parent's `age_heap`
    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # by level; `weight` is its top level's
    blocked: int = 0  # a bit for each level
    clock: float = 0.0
    sequential_ms: float = 0.0  # what it may still give to its oldest work
    # Of a function only.
    ready: int = 0
    oldest_ms: int = 0

    def add_function(self, place: bytes) -> "Node":
        own = place[CHILD_ID[self.level]]
        node = self.children[own] = Node(
            self.clock,
            self.estimate_ms,
            1.0,
            id=place,
            level=FUNCTION,
            parent=self,
            lot=_lot(own, self.lot),
            children=_NO_ENTRIES,
            line=_NO_ENTRIES,
            line_heap=_NO_RANKS,
            age_heap=_NO_RANKS,
        )
        return node

    def split(self, child: "Node", level: int) -> "Node":
        """Give the child's levels down to `level` a node of their own, which takes its place."""
        upper = structs.replace(
            child,
            id=child.id[CHILD_ID[level - 1]],
            level=level,
            blocked=child.blocked & ((2 << level) - 1),
            clock=0.0,
            sequential_ms=0.0,
            ready=0,
            **_branches(),
        )
        self.children[child.id[CHILD_ID[self.level]]] = upper
        if child.rank is not None:
            self.line[child.lot] = upper
        own = child.id[CHILD_ID[level]]
        upper.children[own] = child
        child.parent, child.lot = upper, _lot(own, upper.lot)
        child.used, child.weight = 0.0, child.weights[level + 1]
        child.blocked ^= upper.blocked
        child.rank = child.age = None
        child.sync()
        return upper

    def set_weight(self, level: int, weight: float) -> None:
        """Of itself or of an ancestor."""
        node = self
        while node.parent is not None and node.parent.level >= level:
            node = node.parent
        if node.weights[level] != weight:
            node.weights = (*node.weights[:level], weight, *node.weights[level + 1 :])
            if node.parent is not None and node.parent.level == level - 1:
                node.reweigh(weight, node.parent.clock)
                node.sync()

    def in_order(self) -> Iterator["Node"]:
        """Its children that have work, each once, the least served first. They may be charged."""
        heap, seen = self.line_heap.copy(), set()
        while heap:
            rank = heappop(heap)
            child = self.line.get(rank & LOT)
            if child is not None and child.rank == rank and child.lot not in seen:
                seen.add(child.lot)
                yield child

    def sync(self) -> None:
        """Bring its ranks, and its ancestors', up to date."""
        node = self
        while (parent := node.parent) is not None:
            node._rerank(parent)
            node = parent

    def charge(
        self,
        used_ms: float,
        prepaid_ms: float,
        running: int,
        by_age: ByAge,
        sequential_share: float,
        now_ms: int,
    ) -> None:
        """Bill a function and its ancestors."""
        node, total_ms = self, used_ms + prepaid_ms
        while True:
            node.sequential_ms += (sequential_share - by_age[node.level]) * total_ms
            parent = node.parent
            if parent is None:
                return
            if used_ms:
                node.use(used_ms, parent.clock)
            node.running += running
            node.prepaid_ms = node.prepaid_ms + prepaid_ms if node.running else 0.0
            node.seen_ms = now_ms
            if node.rank is not None or node.ready > 0 or node.line:
                node._rerank(parent)
            # Time used while no sibling wanted any is not a debt.
            first = parent.line[parent.line_heap[0] & LOT] if parent.line else node
            if first.used > parent.clock and node.used > parent.clock:
                # Nor may a node that is out of the line, at its limit, lose its lead by running.
                parent.clock = first.used if first.used < node.used else node.used
            node = parent

    def learn(self, lasted_ms: float, count: int) -> None:
        """Its ancestors learn too, since a new node starts with its parent's estimate."""
        share = _SMOOTHING if count == 1 else 1 - (1 - _SMOOTHING) ** count
        node: Node | None = self
        while node is not None:
            node.estimate_ms += share * (lasted_ms - node.estimate_ms)
            node = node.parent

    def prune(self, before_ms: float, *, with_work: bool = False) -> Iterator[None]:
        """Forget the descendants that have had no work and no lease since then.

        It yields after each, and the tree may be used in between.
        """
        for own in list(self.children):
            child = self.children[own]
            if child.children:
                yield from child.prune(before_ms, with_work=with_work)
            if with_work and child.ready:
                child.ready = 0
                child.sync()
            busy = child.children or child.running or child.ready
            if not busy and child.seen_ms < before_ms and child.parent is not None:
                del child.parent.children[child.id[CHILD_ID[child.parent.level]]]
            yield

    def dismantle(self) -> None:
        for child in self.children.values():
            child.dismantle()
        self.parent = None

    def _rerank(self, parent: "Node") -> None:
        line, old_rank, old_age = parent.line, self.rank, self.age
        if (self.ready > 0 or self.line) and not self.blocked:
            if old_rank is None:
                line[self.lot] = self
                if self.used < parent.clock:
                    self.rejoin(parent.clock, self.running)
            order = self.used + self.prepaid_ms / self.weight
            rank = int(order * _RANKS_PER_MS) << _LOT_BITS | self.lot
            if rank != old_rank:
                self.rank = rank
                heappush(parent.line_heap, rank)
            oldest_ms = self.age_heap[0] >> _LOT_BITS if self.line else self.oldest_ms
            age = oldest_ms << _LOT_BITS | self.lot
            if age != old_age:
                self.age = age
                heappush(parent.age_heap, age)
        elif old_rank is not None:
            del line[self.lot]
            self.rank = self.age = None
        if old_rank is None:
            return
        line_heap, age_heap = parent.line_heap, parent.age_heap
        if not line:
            line_heap.clear()
            age_heap.clear()
            return
        # A rank that is out of date stays in its heap until it is at the top, or they are many.
        most = 2 * len(line) + _SPARE_RANKS
        if len(line_heap) > most or len(age_heap) > most:
            line_heap[:], age_heap[:] = map(_RANK, line.values()), map(_AGE, line.values())
            heapify(line_heap)
            heapify(age_heap)
            return
        if line_heap[0] == old_rank:
            while (node := line.get(line_heap[0] & LOT)) is None or node.rank != line_heap[0]:
                heappop(line_heap)
        if age_heap[0] == old_age:
            while (node := line.get(age_heap[0] & LOT)) is None or node.age != age_heap[0]:
                heappop(age_heap)


def accrued(elapsed_ms: int, ahead_ms: float) -> tuple[int, float]:
    """Of a running lease's time that is not used yet: what is now, and the change in `ahead_ms`."""
    used_ms = max(0, elapsed_ms - _DOUBTFUL_MS)
    return used_ms, max(0.0, elapsed_ms - ahead_ms) - used_ms


def new_root(service: bytes) -> Node:
    return Node(
        0.0,
        _FIRST_ESTIMATE_MS,
        1.0,
        id=b"",
        level=ROOT,
        parent=None,
        lot=_lot(service, 0),
        **_branches(),
    )


def _branches() -> dict[str, Any]:
    return {"children": {}, "line": {}, "line_heap": [], "age_heap": []}


def _lot(node: bytes, parents: int) -> int:
    """The serial number keeps apart the siblings whose checksums are equal."""
    return crc32(node, parents >> 28) << 28 | next(_serials) & 0xFFFFFFF
