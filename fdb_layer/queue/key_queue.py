"""The queue of one key, and its entry in its function's index of keys."""

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.queue.item_queue import Queue
from fairlane.fdb_layer.queue.scope import UNLIMITED
from fairlane.schemas.events import LAST_MS, Throttle
from fairlane.schemas.messages import pack
from fairlane.schemas.settings import Settings, refilled_ms
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# Keys that have had a turn line up this far before the present, and leave that end to new ones.
_NEWCOMERS_MS = 500


class Child(Struct, array_like=True, gc=False):
    """A function's pointer to a key queue."""

    oldest_ms: int
    ready: int  # at most this many could start
    weight: float


decode_child = msgspec.msgpack.Decoder(Child).decode


class KeyQueue(Queue):
    """The items of one function that share a key. `function` is its function's settings."""

    function: Settings

    @property
    def concurrency(self) -> int | None:
        own = self.settings.concurrency
        limit = self.function.key_concurrency if own is None else own
        return 1 if self.function.ordered and limit != 0 else limit

    @property
    def throttle(self) -> Throttle | None:
        return self.settings.throttle or self.function.key_throttle

    def put(self, key: bytes, value: bytes) -> None:
        super().put(key, value)
        if order := self._order_key(key):
            self.tx.set(order, layout.time(self.due_of(key)))

    def remove(self, key: bytes) -> None:
        super().remove(key)
        self._unorder(key)

    def first(self) -> bytes | None:
        """In an ordered queue, the item with the lowest stamp, due or not.

        No item is filed before its stamp's time. So that item either leads the queue or was filed
        later than its stamp, and only those need the extra index.
        """
        key = super().first()
        if not self.function.ordered:
            return key
        self.tx.conflict(self.items, layout.after(key) if key else layout.end_of(self.items))
        if key is None:
            return None
        order = layout.ORDER + self.id
        for order_key, due in self.tx.scan(Span(order, order + key[-STAMP_BYTES:], 1)):
            return self.items + due + order_key[-STAMP_BYTES:]
        return key

    def due_rows(self, count: int) -> list[Row]:
        if not self.function.ordered:
            return super().due_rows(count)
        key = self.first()
        if key is None or count == 0 or self.due_of(key) > self.now_ms:
            return []
        value = dict(self.rows).get(key) or self.tx.get(key)
        return [(key, value)] if value else []

    def take(self, rows: list[Row]) -> None:
        if self.function.ordered:
            self.tx.conflict(self.prefix + layout.LOAD)
            self.remove(rows[0][0])
            return
        super().take(rows)
        for key, _ in rows:
            self._unorder(key)

    def refresh(self, nonce: bytes) -> None:
        key = self.first()
        if self.released and self.concurrency is not None:
            self._expect_no_earlier(key)
        if key is None:
            self._retire(nonce)
        elif self.settings.paused:
            self.unfile()
        elif self.free_slots() == 0 and (self.visited or self.tx.attempt == 0):
            # A retried enqueue leaves parking to a lease, or a busy key could starve it.
            self._park()
            self.unfile()
        else:
            known = UNLIMITED if self.more else len(self.rows) + len(self._added)
            ready = max(1, min(known, self.free_slots()))
            due_ms = self.due_of(key)
            self._file_child(max(due_ms, self.next_start_ms()), due_ms, ready, nonce)

    def flush(self) -> None:
        if self._load:
            # Only the running count, so that an idle key leaves no row behind.
            self.tx.add(self.prefix + layout.LOAD, self._load % (1 << 64))
        if self.released:
            self.tx.clear_if_zero(self.prefix + layout.LOAD)

    def _leases_must_conflict(self) -> bool:
        return self.throttle is not None  # `take` already covers concurrency

    def _expect_no_earlier(self, key: bytes | None) -> None:
        """A result that sees nothing due must not miss an item parked behind its slot."""
        if key is None or self.due_of(key) > self.now_ms:
            self.tx.conflict(self.items, key or layout.end_of(self.items))

    def _retire(self, nonce: bytes) -> None:
        """An empty queue keeps a pointer only to have its throttle state removed later."""
        self.unfile()
        if self.bucket is None:
            return
        until_ms = min(LAST_MS, refilled_ms(self.throttle, self.bucket)) if self.throttle else 0
        if until_ms > self.now_ms:
            self._file_child(until_ms, until_ms, 1, nonce)
        else:
            self.tx.conflict(self.prefix + layout.BUCKET)
            self.tx.clear(self.prefix + layout.BUCKET)

    def _file_child(self, wake_ms: int, oldest_ms: int, ready: int, nonce: bytes) -> None:
        prefix = layout.CHILDREN + self.id[: layout.FUNCTION_BYTES]
        # A queue keeps its place in line until a lease has visited it.
        places = (layout.time_at(key, len(prefix)) for _, key in self.filed)
        place = min(places, default=self.now_ms)
        if self.visited:
            place = max(place + 1, self.now_ms - _NEWCOMERS_MS)
        due = layout.time(max(wake_ms, min(self.now_ms, place)))
        child = Child(oldest_ms, ready, self.settings.weight)
        self._file(prefix + due + self.id[layout.FUNCTION_BYTES :], pack(child), nonce)

    def _order_key(self, key: bytes) -> bytes | None:
        stamp = key[-STAMP_BYTES:]
        return layout.ORDER + self.id + stamp if self.due_of(key) != stamp_ms(stamp) else None

    def _unorder(self, key: bytes) -> None:
        if order := self._order_key(key):
            self.tx.clear(order)
