"""An in-memory index of the functions that have due work, and of blocked accounts.

It may be out of date. A claim checks everything in the database, and then corrects the index.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile

from msgspec import Struct

from fairlane.dequeue.fairness.pool import Pick, Pool, PoolFilter, level_of, place_of
from fairlane.dequeue.fairness.pools import FORGET_MS, Category, Pools
from fairlane.dequeue.fairness.shares import ACCOUNT, ENVIRONMENT, FUNCTION, ROOT, Node
from fairlane.dequeue.fairness.totals import TotalQueues
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queue import notices
from fairlane.fdb_layer.queue.function import FoundPointer
from fairlane.fdb_layer.queue.visits import Block, Visit
from fairlane.schemas.records import FunctionName

# A block is looked at again after this long even with no notice, in case one was lost.
_BLOCK_MS = 30_000
_CONTENDED_MS = 30


class DueWork(Struct, gc=False, eq=False):
    """A function's work in one database: behind a stored pointer, held in memory, or both."""

    place: bytes
    category: Category
    weight: float | None = None  # the function's, if known
    pointer_hash: int | None = None  # of the pointer's key, which would take more memory
    due_ms: int = 0
    ready: int = 0
    oldest_ms: int = 0
    version: int = 0
    inbox_ready: int = 0
    inbox_oldest_ms: int = 0

    def stored(self, now_ms: int) -> int:
        """At most how many items a visit to the function could start."""
        return self.ready if self.pointer_hash is not None and self.due_ms <= now_ms else 0


class DueIndex:
    """Not safe to share between threads."""

    def __init__(self, sequential_share: float, service: bytes) -> None:
        self._pools = Pools(sequential_share, service)
        self.pools = self._pools.by_filter
        self.categories = self._pools.categories
        self.work: dict[bytes, DueWork] = {}  # by place; only the index changes it
        self.totals = TotalQueues(lambda place: self._show(self.work[place]), self._is_blocked)
        self.version = 0
        self._now_ms = 0
        # By shard: the version at which each place's pointer was last seen, the earliest first.
        self._sighted: dict[str, dict[bytes, int]] = defaultdict(dict)
        self._timers: list[tuple[int, bytes]] = []  # of places and of blocked nodes
        self._blocks: dict[bytes, tuple[str, Block, int]] = {}
        self._groups: dict[int, set[bytes]] = defaultdict(set)  # the blocked, as notices group them
        self._notices: dict[str, bytes] = {}

    def tick(self, now_ms: int) -> None:
        if now_ms != self._now_ms:
            self._now_ms = now_ms
            self._pools.clean(now_ms)
        while self._timers and self._timers[0][0] <= now_ms:
            at_ms, node = heapq.heappop(self._timers)
            if node in self._blocks and self._blocks[node][2] == at_ms:
                self.unblock(node)
            elif node in self.work and self.work[node].due_ms == at_ms:
                self._show(self.work[node])
        self.totals.tick(now_ms)

    def next_ms(self) -> int | None:
        """When `tick` may next make something ready."""
        first_ms = self._timers[0][0] if self._timers else None
        return min(filter(None, (first_ms, self.totals.next_ms)), default=None)

    def pool(self, wanted: PoolFilter) -> Pool:
        """A new pool takes in a step's worth of work at each call, until it is `filled`."""
        return self._pools.get(wanted, self._show_to, self._now_ms)

    def see(self, database: str, seen: FoundPointer) -> None:
        place = place_of(database, seen.function)
        old = self.work.get(place)
        if old is None or old.pointer_hash is None:
            self._put(database, place, seen, seen.due_ms)
        elif old.pointer_hash == hash(seen.key):
            self._sight(old)
        else:
            # Two writers may each have left a pointer, and the earlier counts.
            self._put(database, place, seen, min(seen.due_ms, old.due_ms))

    def offer(
        self,
        database: str,
        place: bytes,
        name: FunctionName,
        shard: str,
        ready: int,
        oldest_ms: int,
    ) -> None:
        """Say that `ready` due items, in all, are held in memory for a function."""
        work = self._work_at(database, place, name, shard)
        work.inbox_ready, work.inbox_oldest_ms = ready, oldest_ms
        if work.pointer_hash is None:
            work.weight = 1.0  # a function with another weight does not use the inbox
        self._show(work)

    def left(self, place: bytes, ready: int = 0, oldest_ms: int = 0) -> None:
        """Say how many items are still held in memory for a function, as after a pick."""
        work = self.work.get(place)
        if work is not None:
            work.inbox_ready, work.inbox_oldest_ms = ready, oldest_ms
            self._show(work)

    def has_pointer(self, place: bytes) -> bool:
        return self.work[place].pointer_hash is not None

    def swept(self, shard: str, version: int) -> None:
        """Drop what a whole lap has not met. Another service has taken that work."""
        for place, _ in list(takewhile(lambda at: at[1] <= version, self._sighted[shard].items())):
            self._drop_pointer(self.work[place])

    def visited(self, database: str, pick: Pick, visit: Visit, version: int) -> None:
        """Take in what a claim found. `version` is the due index's from before the claim began."""
        leaf, pointer = pick.leaf, visit.pointer
        if visit.name is not None:
            self.weigh(leaf, visit.account_weight, visit.environment_weight)
        work = self.work.get(leaf.id)
        key = None if work is None else work.pointer_hash
        if visit.block:
            self.block(database, visit.block)
        if work is not None and key is not None:
            due = pointer.due_ms <= self._now_ms if pointer else visit.untouched
            if due and not visit.grants:
                _owe(leaf, level_of(visit.block.node) if visit.block else ROOT)
            if visit.contended:
                self._set_due(work, self._now_ms + _CONTENDED_MS)
                return
            if work.version > version and not (pointer and hash(pointer.key) == key):
                self._show(work)  # a scanner has since seen something that the claim may not have
                return
        if pointer and not visit.untouched:
            self._put(database, leaf.id, pointer, pointer.due_ms)
        elif work is not None and visit.untouched:
            self._show(work)
        elif work is not None:
            self._drop_pointer(work)

    def weigh(self, leaf: Node, account_weight: float, environment_weight: float) -> None:
        """Take in the weights that a claim has read for a picked function's ancestors."""
        # A node holds the right weights only for the levels that it stands for.
        alone = leaf.parent is not None and leaf.parent.level == ROOT
        if not alone or leaf.weights[ACCOUNT:FUNCTION] != (account_weight, environment_weight):
            leaf.set_weight(ENVIRONMENT, environment_weight)
            leaf.set_weight(ACCOUNT, account_weight)

    def reconfigured(self, database: str, row: bytes) -> list[bytes]:
        """The accounts and environments whose weights may have changed since the last `notice`."""
        groups = notices.reconfigured_since(self._notices.get(database, row), row)
        nodes = set()
        for pool in self.pools.values() if groups else ():
            for account in [each for each in pool.root.children if each[0] in groups]:
                top = pool.root.children[account]
                nodes.add(account)
                nodes.update(
                    top.children if top.level == ACCOUNT else [top.id[: layout.ENVIRONMENT_BYTES]]
                )
        return sorted(nodes)

    def reweigh(self, weights: Mapping[bytes, float]) -> None:
        for node, weight in weights.items():
            for pool in self.pools.values():
                if found := pool.find(node):
                    found.set_weight(level_of(node), weight)

    def block(self, database: str, block: Block) -> None:
        """Offer none of an account's or an environment's work, until it may have room."""
        if notices.freed_since(
            block.notices, self._notices.get(database, block.notices), block.node
        ):
            return
        until_ms = min(filter(None, (block.until_ms, self._now_ms + _BLOCK_MS)))
        self._blocks[block.node] = (database, block, until_ms)
        self._groups[block.node[0]].add(block.node)
        heapq.heappush(self._timers, (until_ms, block.node))
        self._set_blocked(block.node, True)

    def notice(self, database: str, row: bytes) -> None:
        """Lift the blocks of accounts that may have room again."""
        old = self._notices.get(database)
        self._notices[database] = row
        if row == old:
            return
        for group, nodes in self._groups.items():
            if nodes and (old is None or notices.freed_since(old, row, bytes([group]))):
                for node in list(nodes):
                    place, block, _ = self._blocks[node]
                    if place == database and notices.freed_since(block.notices, row, node):
                        self.unblock(node)

    def unblock(self, node: bytes) -> None:
        if self._blocks.pop(node, None):
            self._groups[node[0]].discard(node)
            self._set_blocked(node, False)

    def forget(self, database: str) -> None:
        """Stop offering a database's work, stored or in memory, until it is read afresh."""
        for category in self._pools.categories():
            for place in list(category.places) if category.database == database else ():
                work = self.work[place]
                work.inbox_ready = 0
                self._drop_pointer(work)
        for node in [node for node, (place, _, _) in self._blocks.items() if place == database]:
            self.unblock(node)

    def _work_at(self, database: str, place: bytes, name: FunctionName, shard: str) -> DueWork:
        work = self.work.get(place)
        if work is None:
            work = self.work[place] = DueWork(place, self._pools.category(name, shard, database))
            work.category.places[place] = None
        elif work.category.shard != shard:
            self._sighted[work.category.shard].pop(place, None)
            self._leave_category(work)
            work.category = self._pools.category(name, shard, database)
            work.category.places[place] = None
            if work.pointer_hash is not None:
                self._sight(work)
        return work

    def _leave_category(self, work: DueWork) -> None:
        category = work.category
        for pool in category.pools:
            _hide(pool, work.place)
        del category.places[work.place]
        if not category.places:
            self._pools.drop_category(category)

    def _sight(self, work: DueWork) -> None:
        self.version += 1
        sighted = self._sighted[work.category.shard]
        sighted.pop(work.place, None)
        sighted[work.place] = self.version

    def _put(self, database: str, place: bytes, seen: FoundPointer, due_ms: int) -> None:
        if due_ms > self._now_ms + FORGET_MS:
            # Timers would pile up until then, and a scanner reads it in time.
            if place in self.work:
                self._drop_pointer(self.work[place])
            return
        pointer = seen.pointer
        work = self._work_at(database, place, pointer.name, seen.shard)
        work.pointer_hash = hash(seen.key)
        work.ready, work.oldest_ms = pointer.ready, pointer.oldest_ms
        work.weight = 1.0 if pointer.weight == 1 else pointer.weight  # one float for most of them
        self._set_due(work, due_ms)

    def _set_due(self, work: DueWork, due_ms: int) -> None:
        self._sight(work)
        work.due_ms, work.version = due_ms, self.version
        if due_ms > self._now_ms:
            heapq.heappush(self._timers, (due_ms, work.place))
        self._show(work)

    def _drop_pointer(self, work: DueWork) -> None:
        work.pointer_hash = None
        self._sighted[work.category.shard].pop(work.place, None)
        self._show(work)

    def _show_to(self, place: bytes, pool: Pool) -> None:
        self._show(self.work[place], [pool])

    def _show(self, work: DueWork, pools: list[Pool] | None = None) -> None:
        """Bring the pools up to date with a function's work, and forget it if there is none."""
        ready, oldest_ms = work.inbox_ready, work.inbox_oldest_ms
        gone = work.pointer_hash is None and not ready
        if work.pointer_hash is not None and work.due_ms <= self._now_ms:
            oldest_ms = min(oldest_ms, work.oldest_ms) if ready else work.oldest_ms
            ready += work.ready
        if work.place in self.totals.waiting:
            ready = self.totals.offered(work.place, ready, self._now_ms)
        if gone:
            self._leave_category(work)
            del self.work[work.place]
            return
        for pool in pools or work.category.pools:
            if not ready:
                _hide(pool, work.place)
                continue
            leaf = pool.leaf(work.place, self._blocks)
            if work.weight is not None and work.weight != leaf.weights[FUNCTION]:
                leaf.set_weight(FUNCTION, work.weight)
            leaf.ready, leaf.oldest_ms, leaf.seen_ms = ready, oldest_ms, self._now_ms
            leaf.sync()

    def _is_blocked(self, place: bytes) -> bool:
        sizes = (layout.ACCOUNT_BYTES, layout.ENVIRONMENT_BYTES)
        return any(place[:size] in self._blocks for size in sizes)

    def _set_blocked(self, node: bytes, blocked: bool) -> None:
        bit = 1 << level_of(node)
        for pool in self.pools.values():
            if found := pool.find(node):
                found.blocked = found.blocked | bit if blocked else found.blocked & ~bit
                found.sync()


def _hide(pool: Pool, place: bytes) -> None:
    leaf = pool.find(place)
    if leaf is not None and leaf.ready:
        leaf.ready = 0
        leaf.sync()


def _owe(node: Node, below: int) -> None:
    """Something else took its turn, so its levels under `below` keep their claim to the next."""
    while node.parent is not None and node.parent.level >= below:
        node.owed = True
        node = node.parent
