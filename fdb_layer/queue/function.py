"""A function: its own queue, its key queues, and the one routine that refreshes its pointer."""

from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.inbox.terms import holds_nothing_back
from fairlane.fdb_layer.queue.account import Account
from fairlane.fdb_layer.queue.item_queue import Queue
from fairlane.fdb_layer.queue.key_queue import KeyQueue, decode_child
from fairlane.schemas.messages import Rules, pack
from fairlane.schemas.records import FunctionName


class Info(Struct, frozen=True, array_like=True):
    name: FunctionName
    shard: str  # lags behind its account's until nothing of the function is running
    keyed: bool = False  # whether it has ever had a key queue
    copying: bool = False  # a move has brought some of its items, but not all
    review: bytes | None = None  # key queues from this key on have not seen the new settings
    tailored: bool = False  # whether any of its keys has ever had settings of its own
    unfiled: bool = False  # its limits are new, and shared rows may have items that they must count
    defaults: bytes = b""  # the version of its defaults that `review` and `unfiled` allow for
    priorities: tuple[int, ...] = ()  # those other than 0 that any of its items has ever had
    regrouped: bool = False  # an item has joined a group as it ran, so completions read the record


class Pointer(Struct, array_like=True, gc=False):
    name: FunctionName
    oldest_ms: int
    ready: int  # at most this many could start
    weight: float


class FoundPointer(NamedTuple):
    """A pointer that has been read or written."""

    key: bytes
    function: bytes
    shard: str
    due_ms: int
    pointer: Pointer


decode_info = msgspec.msgpack.Decoder(Info).decode
decode_name = msgspec.msgpack.Decoder(FunctionName).decode
decode_pointer = msgspec.msgpack.Decoder(Pointer).decode


def create_function(tx: Transaction, node: bytes, name: FunctionName, shard: str) -> Info:
    info = Info(name, shard)
    tx.set(layout.NAMES + node, pack(name))
    tx.set(layout.FUNCTIONS + node + layout.INFO, pack(info))
    return info


class Function(Queue):
    def __init__(self, account: Account, node: bytes, rows: list[Row], limit: int) -> None:
        super().__init__(account.tx, account.now_ms, node, rows, limit)
        self.account = account
        self.key_queues: dict[bytes, KeyQueue] = {}
        self.queued = layout.read_counters(self.fields.get(layout.BACKLOG), 1)[0]
        self.pointer: FoundPointer | None = None  # what `refresh` filed
        value = self.fields.get(layout.INFO)
        self.exists = value is not None
        if value is not None:
            self.info = decode_info(value)
            self.use_defaults()
            for priority in self.info.priorities:
                self.front(priority)

    def create(self, name: FunctionName) -> None:
        self.exists = self.stale = True
        self.info = create_function(self.tx, self.id, name, self.account.known_home.at.shard)
        self.use_defaults()

    def use_defaults(self) -> None:
        """Inherit from its name, and from its account's tier."""
        if self.exists and (home := self.account.home):
            self.inherit(self.account.defaults.inherited(home.at.shard, self.info.name.function))
            for key_queue in self.key_queues.values():
                key_queue.function = self.settings

    @property
    def behind_defaults(self) -> bool:
        """Whether its pointers may date from other defaults than those that hold now."""
        return self.info.defaults != self.inherited.version

    def follow_defaults(self) -> None:
        """Do for a change of its defaults what `adopt` does for one of its own settings."""
        if self.behind_defaults:
            self.update(
                defaults=self.inherited.version,
                review=b"" if self.info.keyed and self.queued else self.info.review,
                unfiled=self.holds_back,
            )

    def update(self, **changes: object) -> None:
        self.info = replace(self.info, **changes)
        self.tx.set(self.prefix + layout.INFO, pack(self.info))
        self.stale = True

    @property
    def draining(self) -> bool:
        """Whether it gets no new leases, because its account has changed shard or left."""
        home = self.account.known_home
        return home.departed or (self.info.shard != home.at.shard and self.running > 0)

    @property
    def serves_keys(self) -> bool:
        return self.info.keyed and not (self.info.copying and self.settings.ordered)

    @property
    def limits_keys(self) -> bool:
        settings = self.settings
        return self.info.tailored or settings.ordered or settings.key_concurrency is not None

    @property
    def holds_back(self) -> bool:
        """Whether its or its keys' settings have a say in what starts."""
        return self.info.tailored or not holds_nothing_back(self.settings)

    @property
    def alone_from(self) -> int:
        """After this many expiries an item has one left, and is to run alone."""
        return max(1, self.settings.max_expiries - 1)

    def room(self) -> int:
        return 0 if self.draining else super().room()

    def count(self, queued: int = 0, dead: int = 0) -> None:
        super().count(queued, dead)
        self.account.count(queued, dead)
        self.queued += queued

    def count_running(self, count: int) -> None:
        super().count_running(count)
        self.account.granted += count

    def end(self, count: int, spent_ms: int) -> None:
        super().end(count, spent_ms)
        self.account.end(count, spent_ms)
        self.account.granted -= count
        self.stale |= self.info.shard != self.account.known_home.at.shard

    def adopt(self, rules: Rules) -> None:
        old = self.settings
        super().adopt(rules)
        new = self.settings
        self.stale = True
        for key_queue in self.key_queues.values():
            key_queue.function = new
        changed = (old.key_concurrency, old.key_throttle, old.ordered) != (
            new.key_concurrency,
            new.key_throttle,
            new.ordered,
        )
        if changed and self.info.keyed:
            self.update(review=b"")

    def children(
        self, limit: int, until_ms: int | None = None, reverse: bool = False, priority: int = 0
    ) -> Span:
        start, end = layout.band_range(layout.CHILDREN + self.id, priority)
        end = end if until_ms is None else start + layout.time(until_ms + 1)
        return Span(start, end, limit, reverse)

    def first_children(self, limit: int) -> list[Span]:
        """Of each priority."""
        return [self.children(limit, priority=priority) for priority in self.fronts]

    def use_priority(self, priority: int) -> None:
        if priority and priority not in self.info.priorities:
            self.update(priorities=(*self.info.priorities, priority))
            self.front(priority)

    def refresh(self, first_children: list[Row], nonce: bytes) -> None:
        """File the pointer for when the function next has work, or park it.

        Every change of eligibility ends here, after the key queues have been refreshed.
        """
        home = self.account.known_home
        if home.departed:
            self.unfile()
            return
        self.follow_defaults()
        if self.info.shard != home.at.shard:
            self._park()
            if self.running > 0:
                self.unfile()
                return
            self.update(shard=home.at.shard)
        work = self._next_work(first_children)
        if work is None or self.settings.paused:
            self.unfile()
        elif self.visited and self.free_slots() == 0:
            # Only a lease parks a function, so that results never abort an enqueue.
            self._park()
            self.unfile()
        else:
            wake_ms, oldest_ms = work
            prefix = layout.shard_prefix(self.info.shard)
            # Never in the past: scanners follow the present, and go over the rest only slowly.
            due_ms = max(wake_ms, self.next_start_ms(), self.now_ms)
            ready = max(1, min(self.queued, self.free_slots()))
            pointer = Pointer(self.info.name, oldest_ms, ready, self.settings.weight)
            key = prefix + layout.time(due_ms) + self.id
            self.unfile()
            self._file(key, pack(pointer), nonce)
            self.pointer = FoundPointer(key + nonce, self.id, self.info.shard, due_ms, pointer)

    def _next_work(self, first_children: list[Row]) -> tuple[int, int] | None:
        """When to look at the function, and since when that work has been due."""
        times = []
        if key := self.first():
            times.append((self.due_of(key),) * 2)
        for child, value in first_children:
            times.append((layout.split_child(child)[0], decode_child(value).oldest_ms))
        # A freed slot may belong to work that was parked after this transaction's snapshot.
        freed = self.released and self.concurrency is not None
        if freed or (self.info.review is not None and self.serves_keys):
            times.append((self.now_ms, self.now_ms))
        if not times:
            return None
        return min(wake for wake, _ in times), min(oldest for _, oldest in times)
