"""The order of a queue's items: by priority and due time, or by stamp if its key is `ordered`."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Self

from msgspec import Struct, field

from fairlane.dequeue.scheduler.exclusives import Exclusives
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.shares.tree import Share
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import decode_key_pointers, filed_ms, queue_id
from fairlane.fdb_layer.rosters import Roster
from fairlane.fdb_layer.settings import Fields, settings_in
from fairlane.schemas.records import ItemState, Record
from fairlane.schemas.stamps import stamp_ms

if TYPE_CHECKING:
    from fairlane.dequeue.scheduler.scopes import Function

_POSITION = attrgetter("position")
_DUE = attrgetter("due_ms")
_STAMP = attrgetter("item.stamp")


class Entry(Struct, gc=False, eq=False):
    """An item in memory. While it waits it is filed, or in a roster, or new in this round."""

    identity: bytes
    record: Record
    item: ItemState
    data: bytes | None  # None if it has rows of its own
    queue: bytes
    due_ms: int
    position: bytes  # in its line: `due_ms`, then its stamp
    priority: int
    filed: bool = False
    waits: bool = True  # False once it has left its queue, or memory
    roster: Roster | None = None
    slot: int = 0

    @property
    def off_time(self) -> bool:
        """Whether it has a key, and its place does not follow from its stamp alone."""
        item = self.item
        return item.key is not None and (
            item.options is not None and item.options.priority != 0
        ) | (self.due_ms != stamp_ms(item.stamp))


def new_entry(identity: bytes, record: Record, data: bytes | None) -> Entry:
    item = record.item
    assert item is not None
    due_ms, queue = filed_ms(record, item), queue_id(identity[: layout.FUNCTION_BYTES], item)
    position, priority = layout.time(due_ms) + item.stamp, item.priority
    return Entry(identity, record, item, data, queue, due_ms, position, priority)


def _is_early(entry: Entry) -> bool:
    options = entry.item.options
    return options is not None and options.sent_ms > 0 and entry.off_time


class Line(Struct, gc=False, eq=False):
    """A queue's items of one priority.

    Invariant: every filed item that lies before `more` is in `entries`.
    """

    entries: list[Entry]
    more: bytes | None = None  # where the rows that have not been read begin, if there are any
    depth: int = 0  # how many were read last time

    def loaded(self) -> int:
        """How many of `entries` are known to be the line's first."""
        if self.more is None:
            return len(self.entries)
        return bisect_left(self.entries, self.more, key=_POSITION)

    def first_two(self, among: int | None = None) -> list[Entry]:
        """Leaving out those that a step of the clock has put before their stamps' times."""
        entries = islice(self.entries, among)
        return list(islice((x for x in entries if not _is_early(x)), 2))

    def first_ms(self) -> int:
        """Never later than its first item is due."""
        if self.more is None or (self.entries and self.entries[0].position < self.more):
            return self.entries[0].due_ms
        return layout.time_at(self.more, 0)


class Queue(Scope, kw_only=True):
    """A function's items that share a key, or those that have none."""

    function: "Function"
    keyed: bool
    ordered: bool = False
    lines: dict[int, Line] = field(default_factory=dict)  # by priority; none is empty
    off_time: list[Entry] | None = None  # in the order of their stamps
    oldest_known: bool = False  # whether those include the oldest that is filed
    resting_until_ms: int = 0  # set while purged items are at its front
    exclusives: Exclusives | None = None
    pointers: dict[int, int] = field(default_factory=dict)  # their times, by priority
    # Its standing among its function's queues; see `keys.py`.
    share: Share
    ticket: int = 0
    priority: int = 0
    due_ms: int = 0
    owed: bool = False

    def read(self, fields: Fields) -> Self:
        if layout.INFO in fields:
            self.exclusives = Exclusives(self.id, fields[layout.INFO])
        if layout.POINTER in fields:
            self.pointers = decode_key_pointers(fields[layout.POINTER])
        return Scope.read(self, fields)

    def resolve(self) -> None:
        if not self.keyed:
            return
        self.settings = own = settings_in(self.stored)
        each = self.function.settings
        limit = own.concurrency
        if limit is None and "concurrency" not in own.lifted:
            limit = each.key_concurrency
        self.ordered = each.ordered
        serial = each.ordered or (self.exclusives is not None and self.exclusives.serial)
        self.concurrency = 1 if serial and limit != 0 else limit
        self.throttle = None if "throttle" in own.lifted else own.throttle or each.key_throttle
        if own.weight != self.share.weight:
            self.share.reweigh(own.weight, self.function.clock)

    @property
    def blocked(self) -> bool:
        """Whether time alone will not let an item start."""
        return (
            self.settings.paused
            or (self.concurrency is not None and self.running >= self.concurrency)
            or (self.ordered and self.function.info.lacks_older)  # an older item may be on its way
        )

    def add(self, entry: Entry) -> None:
        priority = entry.priority
        if (line := self.lines.get(priority)) is None:
            self.lines[priority] = Line([entry])
        elif line.entries and entry.position < line.entries[-1].position:
            insort(line.entries, entry, key=_POSITION)
        else:
            line.entries.append(entry)
        if self.keyed and entry.off_time:
            self.off_time = self.off_time or []
            insort(self.off_time, entry, key=_STAMP)

    def remove(self, entries: list[Entry]) -> None:
        """They follow each other in one line."""
        priority = entries[0].priority
        line = self.lines[priority]
        start = 0
        if line.entries[0] is not entries[0]:
            start = bisect_left(line.entries, entries[0].position, key=_POSITION)
            while line.entries[start] is not entries[0]:
                start += 1
        del line.entries[start : start + len(entries)]
        if not line.entries and line.more is None:
            del self.lines[priority]
        if self.off_time:
            self.forget_off_time(entries)

    def forget_off_time(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if self.off_time and entry.off_time:
                at = bisect_left(self.off_time, entry.item.stamp, key=_STAMP)
                del self.off_time[self.off_time.index(entry, at)]
                self.oldest_known &= not entry.filed

    @property
    def partly_read(self) -> bool:
        return any(line.more is not None for line in self.lines.values())

    def oldest(self) -> Entry | None:
        """The item with the lowest stamp, due or not, once `loading.load_oldest` has run.

        Apart from one debounced item, none lies before its stamp's time. So it is one of the first
        two with no priority, or else it is off time.
        """
        first = self.lines[0].first_two() if 0 in self.lines else []
        return min(first + (self.off_time or [])[:1], key=_STAMP, default=None)

    def upcoming(self, now_ms: int) -> tuple[int | None, int, int]:
        """The highest priority that has a due item, since when, and when another is next due."""
        if self.ordered:
            if (entry := self.oldest()) is None:
                return None, 0, 0
            due = entry.due_ms <= now_ms
            return (entry.item.priority, entry.due_ms, 0) if due else (None, 0, entry.due_ms)
        best, due_ms, later_ms = None, 0, 0
        for priority, line in self.lines.items():
            if (first_ms := line.first_ms()) > now_ms:
                later_ms = min(later_ms or first_ms, first_ms)
            elif best is None or priority > best:
                best, due_ms = priority, first_ms
        return best, due_ms, later_ms

    def front(self, count: int, now_ms: int) -> list[Entry]:
        """Up to `count` of the due items that are next, as far as they are in memory."""
        if self.ordered:
            entry = self.oldest()
            return [entry] if entry and entry.due_ms <= now_ms else []
        if (line := self.lines.get(self.priority)) is None:
            return []
        entries = line.entries[: count if line.more is None else min(count, line.loaded())]
        if entries and entries[-1].due_ms > now_ms:
            del entries[bisect_right(entries, now_ms, key=_DUE) :]
        return entries


def add_queue(function: "Function", node: bytes, fields: Fields | None = None) -> Queue:
    share = Share(function.clock, function.estimate_ms, 1.0)
    queue = Queue(id=node, function=function, keyed=node != function.id, share=share)
    function.queues[node] = queue.read(fields) if fields else queue
    queue.resolve()
    return queue
