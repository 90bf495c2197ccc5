"""An in-memory index of the functions that have due work, and of blocked accounts.

It may be out of date. A claim checks everything in the database, and then corrects the index.
"""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fairlane.dequeue.fairness.pool import Pick, Pool, PoolFilter, database_of, place_of
from fairlane.fdb_layer.queue import notices
from fairlane.fdb_layer.queue.claim import Block, Visit
from fairlane.fdb_layer.queue.function import FoundPointer

# A block is looked at again after this long even with no notice, in case one was lost.
_BLOCK_MS = 30_000
_CONTENDED_MS = 30
_FORGET_MS = 60_000
_MAX_POOLS = 200


@dataclass(slots=True)
class _Entry:
    seen: FoundPointer
    due_ms: int
    ready: int
    version: int


class DueIndex:
    """Not safe to share between threads."""

    def __init__(self, sequential_share: float, service: bytes) -> None:
        self.pools: dict[PoolFilter, Pool] = {}
        self.version = 0
        self._sequential_share = sequential_share
        self._service = service
        self._now_ms = 0
        self._pruned_ms = 0
        self._entries: dict[bytes, _Entry] = {}
        # By shard: the version at which each place's pointer was last seen, the earliest first.
        self._sighted: dict[str, OrderedDict[bytes, int]] = defaultdict(OrderedDict)
        self._timers: list[tuple[int, bytes]] = []  # of places and of blocked nodes
        self._blocks: dict[bytes, tuple[str, Block, int]] = {}
        self._groups: dict[int, set[bytes]] = defaultdict(set)  # the blocked, as notices group them
        self._notices: dict[str, bytes] = {}

    def tick(self, now_ms: int) -> None:
        self._now_ms = now_ms
        while self._timers and self._timers[0][0] <= now_ms:
            at_ms, node = heapq.heappop(self._timers)
            if node in self._blocks and self._blocks[node][2] == at_ms:
                self.unblock(node)
            elif node in self._entries and self._entries[node].due_ms == at_ms:
                self._show(node)
        if now_ms - self._pruned_ms >= _FORGET_MS:
            self._pruned_ms = now_ms
            for pool in list(self.pools.values()):
                pool.root.prune(now_ms - _FORGET_MS)
                if pool.seen_ms < now_ms - 2 * _FORGET_MS:
                    del self.pools[pool.filter]

    def next_ms(self) -> int | None:
        """When `tick` may next make something ready."""
        return self._timers[0][0] if self._timers else None

    def pool(self, wanted: PoolFilter) -> Pool:
        pool = self.pools.get(wanted)
        if pool is None:
            if len(self.pools) >= _MAX_POOLS:
                del self.pools[min(self.pools.values(), key=lambda pool: pool.seen_ms).filter]
            pool = self.pools[wanted] = Pool(wanted, self._sequential_share, self._service)
            for place in self._entries:
                self._show(place, [pool])
        pool.seen_ms = self._now_ms
        return pool

    def see(self, database: str, seen: FoundPointer) -> None:
        place = place_of(database, seen.function)
        old = self._entries.get(place)
        if old and old.seen.key == seen.key:
            self._sight(place, seen.shard)
            return
        # Two writers may each have left a pointer, and the earlier counts.
        due_ms = min(seen.due_ms, old.due_ms) if old else seen.due_ms
        self._put(place, seen, due_ms)

    def swept(self, shard: str, version: int) -> None:
        """Drop what a whole lap has not met. Another service has taken that work."""
        sighted = self._sighted[shard]
        while sighted and next(iter(sighted.values())) <= version:
            place, _ = sighted.popitem(last=False)
            if place in self._entries and self._entries[place].seen.shard == shard:
                del self._entries[place]
                self._show(place)

    def visited(self, database: str, pick: Pick, visit: Visit, version: int) -> None:
        """Take in what a claim found. `version` is the due index's from before the claim began."""
        place = pick.leaf.id
        if visit.name is not None:
            weights = (visit.environment_weight, visit.account_weight)
            for node, weight in zip(list(pick.leaf.path())[1:], weights, strict=True):
                node.reweigh(weight)
        entry = self._entries.get(place)
        if visit.block:
            self._block(database, visit.block)
        due = visit.pointer.due_ms <= self._now_ms if visit.pointer else visit.untouched
        if entry and due and not visit.grants:
            # Something else took its turn, so it keeps its claim to the next one.
            for node in pick.leaf.path():
                if visit.block and node.id == visit.block.node:
                    break
                node.owed = True
        if visit.contended and entry:
            self._put(place, entry.seen, self._now_ms + _CONTENDED_MS)
        elif visit.untouched:
            self._show(place)
        elif entry and entry.version > version and not self._same(entry, visit):
            self._show(place)  # a scanner has since seen something that the claim may not have
        elif visit.pointer:
            self._put(place, visit.pointer, visit.pointer.due_ms)
        else:
            self._entries.pop(place, None)
            self._show(place)

    def reconfigured(self, database: str, row: bytes) -> list[bytes]:
        """The accounts and environments whose weights may have changed since the last `notice`."""
        groups = notices.reconfigured_since(self._notices.get(database, row), row)
        nodes = {
            node
            for pool in (self.pools.values() if groups else ())
            for account in pool.root.children.values()
            if account.id[0] in groups
            for node in (account.id, *account.children)
        }
        return sorted(nodes)

    def reweigh(self, weights: Mapping[bytes, float]) -> None:
        for node, weight in weights.items():
            for pool in self.pools.values():
                if found := pool.find(node):
                    found.reweigh(weight)
                    found.sync()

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
        """Stop offering a database's work, until a scanner has read it afresh."""
        for place in [place for place in self._entries if database_of(place) == database]:
            del self._entries[place]
            self._show(place)
        for node in [node for node, (place, _, _) in self._blocks.items() if place == database]:
            self.unblock(node)

    def _same(self, entry: _Entry, visit: Visit) -> bool:
        return visit.pointer is not None and visit.pointer.key == entry.seen.key

    def _sight(self, place: bytes, shard: str) -> None:
        self.version += 1
        sighted = self._sighted[shard]
        sighted[place] = self.version
        sighted.move_to_end(place)

    def _put(self, place: bytes, seen: FoundPointer, due_ms: int) -> None:
        if due_ms > self._now_ms + _FORGET_MS:
            # Timers would pile up until then, and a scanner reads it in time.
            self._entries.pop(place, None)
            self._show(place)
            return
        self._sight(place, seen.shard)
        self._entries[place] = _Entry(seen, due_ms, seen.pointer.ready, self.version)
        if due_ms > self._now_ms:
            heapq.heappush(self._timers, (due_ms, place))
        self._show(place)

    def _show(self, place: bytes, pools: Iterable[Pool] | None = None) -> None:
        entry = self._entries.get(place)
        for pool in pools or self.pools.values():
            if (
                entry
                and entry.due_ms <= self._now_ms
                and pool.filter.admits(entry.seen.pointer.name, entry.seen.shard)
            ):
                leaf = pool.leaf(place)
                leaf.ready, leaf.oldest_ms = entry.ready, entry.seen.pointer.oldest_ms
                leaf.reweigh(entry.seen.pointer.weight)
                for node in leaf.path():
                    node.blocked = node.id in self._blocks
                    node.seen_ms = self._now_ms
                leaf.sync()
            elif hidden := pool.find(place):
                hidden.ready = 0
                hidden.sync()

    def _block(self, database: str, block: Block) -> None:
        if notices.freed_since(
            block.notices, self._notices.get(database, block.notices), block.node
        ):
            return
        until_ms = min(filter(None, (block.until_ms, self._now_ms + _BLOCK_MS)))
        self._blocks[block.node] = (database, block, until_ms)
        self._groups[block.node[0]].add(block.node)
        heapq.heappush(self._timers, (until_ms, block.node))
        self._set_blocked(block.node, True)

    def _set_blocked(self, node: bytes, blocked: bool) -> None:
        for pool in self.pools.values():
            if found := pool.find(node):
                found.blocked = blocked
                found.sync()
