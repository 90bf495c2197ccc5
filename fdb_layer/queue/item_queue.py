"""A queue of items, in due order within each priority, and the pointers that lead scanners to it.

Enqueuers and dequeuers never conflict over a pointer. Whoever changes a queue clears the pointers
that it can see and files one under a fresh key, covering all the work that it can see. Two writers
that miss each other leave two pointers, which between them cover both; the next writer folds them.
Only parking, which leaves work with no pointer, needs conflicts.
"""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.queue.front import Front
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# Enough for a scope with a few pointers, and the first item.
SCOPE_ROWS = 9


decode_copy = msgspec.msgpack.Decoder(Copy).decode


def filed_ms(record: Record, item: ItemState) -> int:
    """Where an item sorts. In a key queue that is not before its stamp; see `KeyQueue._oldest`.

    A debounced item is the exception. Past `max_delay` it keeps the place of those it replaces,
    or edits that never pause would keep sending their key to the back of the line.
    """
    due_ms = record.due_ms(item)
    if item.key is None or item.rule == "debounce":
        return due_ms
    return max(due_ms, stamp_ms(item.stamp))


class Queue(Scope):
    def __init__(
        self, tx: Transaction, now_ms: int, node: bytes, rows: list[Row], limit: int
    ) -> None:
        self.items = items = layout.scope_prefix(node) + layout.ITEMS
        while len(rows) == limit and rows[-1][0] < items:
            limit *= 4
            rows = tx.scan(layout.under(layout.scope_prefix(node), limit), snapshot=True)
        split = next((place for place, row in enumerate(rows) if row[0] >= items), len(rows))
        super().__init__(tx, now_ms, node, rows[:split])
        self.filed = [row for row in rows[:split] if len(row[0]) > len(items)]
        self.rows = rows[split:]  # its first items, as they were read
        self._read_until = rows[-1][0] if len(rows) == limit else b""
        self.fronts: dict[int, Front] = {}  # by priority
        plain = self.front(0)
        if not self.rows or self.rows[-1][0] < plain.end:
            plain.rows = self.rows
        else:
            for row in self.rows:
                self.front(self.priority_of(row[0])).rows.append(row)
        self.stale = False  # whether its pointer needs refreshing
        self.visited = False  # by a lease, which sends it to the back of the line
        self.released = False
        self.resting_until_ms = 0  # set while purged items are at its front

    def front(self, priority: int) -> Front:
        if priority not in self.fronts:
            self.fronts[priority] = Front(self.tx, self.items, priority, self._read_until)
        return self.fronts[priority]

    def put(self, key: bytes, value: bytes) -> None:
        self.front(self.priority_of(key)).put(key, value)
        self.stale = True

    def remove(self, key: bytes) -> None:
        self.front(self.priority_of(key)).remove(key)
        self.stale = True

    def due_rows(self, count: int, priority: int = 0) -> list[Row]:
        return self.front(priority).due_rows(count, self.now_ms)

    def take(self, rows: list[Row]) -> None:
        """Remove the first of `due_rows`. Any two leases of one queue conflict."""
        priority = self.priority_of(rows[0][0])
        self.front(priority).take(rows)
        if priority:  # a lease of priority 0 covers this key too
            self.tx.conflict(self.items)
            self.tx.abort_readers(self.items)

    def end(self, count: int, spent_ms: int) -> None:
        super().end(count, spent_ms)
        self.released = True
        self.stale |= self.concurrency is not None

    def next_start_ms(self) -> int:
        return max(super().next_start_ms(), self.resting_until_ms)

    def heads(self) -> dict[int, bytes]:
        """By priority, the key of the item that is next to start."""
        return {priority: key for priority, front in self.fronts.items() if (key := front.first())}

    def first(self) -> bytes | None:
        """The one of `heads` that is due first."""
        return min(self.heads().values(), key=self.due_of, default=None)

    def due_of(self, key: bytes) -> int:
        return layout.time_at(key, len(key) - STAMP_BYTES - layout.TIME_BYTES)

    def priority_of(self, key: bytes) -> int:
        return layout.priority_at(key, len(self.items))

    def _park(self) -> None:
        # The result that frees a slot must either come first, and abort this, or see it.
        self.tx.conflict(self.prefix + layout.LOAD)

    def unfile(self) -> None:
        for back, pointer in self.filed:
            self.tx.clear(pointer)
            self.tx.clear(back)
        self.filed = []

    def _file(self, key: bytes, value: bytes, nonce: bytes) -> None:
        self.tx.set(key + nonce, value)
        self.tx.set(self.prefix + layout.FILED + nonce, key + nonce)
