"""A queue of items in due order, and the pointers that lead scanners to it.

Enqueuers and dequeuers never conflict over a pointer. Whoever changes a queue clears the pointers
that it can see and files one under a fresh key, covering all the work that it can see. Two writers
that miss each other leave two pointers, which between them cover both; the next writer folds them.
Only parking, which leaves work with no pointer, needs conflicts.
"""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.schemas.records import Copy, ItemState, Record
from fairlane.schemas.stamps import stamp_ms

# Enough for a scope with a few pointers, and the first item.
SCOPE_ROWS = 9


decode_copy = msgspec.msgpack.Decoder(Copy).decode


def filed_ms(record: Record, item: ItemState) -> int:
    """Where an item sorts. In a key queue that is never before its stamp; see `KeyQueue.first`."""
    due_ms = record.due_ms(item)
    return due_ms if item.key is None else max(due_ms, stamp_ms(item.stamp))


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
        self.rows = rows[split:]  # the front of the queue
        self.more = len(rows) == limit
        self.stale = False  # whether its pointer needs refreshing
        self.visited = False  # by a lease, which sends it to the back of the line
        self.released = False
        self._added: set[bytes] = set()

    def put(self, key: bytes, value: bytes) -> None:
        self.tx.set(key, value)
        self._added.add(key)
        self.stale = True

    def remove(self, key: bytes) -> None:
        self.tx.clear(key)
        self._added.discard(key)
        self.rows = [row for row in self.rows if row[0] != key]
        self.stale = True

    def due_rows(self, count: int) -> list[Row]:
        end = self.items + layout.time(self.now_ms + 1)
        return [row for row in self.rows[:count] if row[0] < end]

    def take(self, rows: list[Row]) -> None:
        """Remove some of `due_rows`, from the front."""
        # From the queue's very start, so that any two leases of one queue conflict.
        end = layout.after(rows[-1][0])
        self.tx.conflict(self.items, end)
        self.tx.clear_range(self.items, end)
        self.rows = self.rows[len(rows) :]

    def end(self, count: int, spent_ms: int) -> None:
        super().end(count, spent_ms)
        self.released = True
        self.stale |= self.concurrency is not None

    def first(self) -> bytes | None:
        """The key of the item that is next to start."""
        if not self.rows and self.more:
            self.rows = self.tx.scan(layout.under(self.items, 1), snapshot=True)
            self.more = bool(self.rows)
        keys = [*self._added, self.rows[0][0]] if self.rows else self._added
        return min(keys, default=None)

    def due_of(self, key: bytes) -> int:
        return layout.time_at(key, len(self.items))

    def _park(self) -> None:
        # The result that frees a slot must either come first, and abort this, or see it.
        self.tx.conflict(self.prefix + layout.LOAD)

    def unfile(self) -> None:
        for back, pointer in self.filed:
            self.tx.clear(pointer)
            self.tx.clear(back)
        self.filed = []

    def _file(self, key: bytes, value: bytes, nonce: bytes) -> None:
        self.unfile()
        self.tx.set(key + nonce, value)
        self.tx.set(self.prefix + layout.FILED + nonce, key + nonce)
