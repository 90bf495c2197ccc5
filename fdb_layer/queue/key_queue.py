"""The queue of one key, and its entry in its function's index of keys."""

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.queue.exclusives import Exclusives
from fairlane.fdb_layer.queue.item_queue import Queue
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

    def __init__(
        self, tx: Transaction, now_ms: int, node: bytes, rows: list[Row], limit: int
    ) -> None:
        super().__init__(tx, now_ms, node, rows, limit)
        listed = self.fields.get(layout.INFO)
        self.exclusives = Exclusives(self.prefix + layout.INFO, listed) if listed else None

    @property
    def concurrency(self) -> int | None:
        limit = self.settings.concurrency
        if limit is None and "concurrency" not in self.settings.lifted:
            limit = self.function.key_concurrency
        serial = self.function.ordered or (self.exclusives and self.exclusives.serial)
        return 1 if serial and limit != 0 else limit

    @property
    def throttle(self) -> Throttle | None:
        if "throttle" in self.settings.lifted:
            return None
        return self.settings.throttle or self.function.key_throttle

    def put(self, key: bytes, value: bytes) -> None:
        super().put(key, value)
        if order := self._order_key(key):
            self.tx.set(order, key[len(self.items) : -STAMP_BYTES])

    def remove(self, key: bytes) -> None:
        super().remove(key)
        self._unorder(key)

    def unlist(self, stamp: bytes) -> None:
        if self.exclusives and self.exclusives.listed.pop(stamp, None):
            self.stale = True

    def older_than(self, stamp: bytes, limit: int) -> list[Span]:
        """Where to find items with lower stamps: among the rows, and in the index of order."""
        order, on_time = layout.ORDER + self.id, stamp[: layout.TIME_BYTES] + stamp
        return [Span(self.items, self.items + on_time, limit), Span(order, order + stamp, limit)]

    def indexed_item(self, row: Row) -> bytes:
        """The key of the item that a row of the index of order stands for."""
        return self.items + row[1] + row[0][-STAMP_BYTES:]

    def heads(self) -> dict[int, bytes]:
        if not self.function.ordered:
            return super().heads()
        key = self._oldest()
        return {self.priority_of(key): key} if key else {}

    def _oldest(self) -> bytes | None:
        """The item with the lowest stamp, due or not.

        Apart from one debounced item, none is filed before its stamp's time. So that item leads
        those with no priority, or it has one or was not filed at its stamp, and only such items
        need the extra index.
        """
        key = first = self.front(0).first()
        if key and self.due_of(key) < stamp_ms(key[-STAMP_BYTES:]):
            following = self.tx.scan(Span(layout.after(key), self.front(0).end, 1), snapshot=True)
            key = following[0][0] if following else None
        self.tx.conflict(self.items, layout.after(key) if key else layout.end_of(self.items))
        if first is None and len(self.fronts) == 1:
            return None
        order = layout.ORDER + self.id
        end = order + key[-STAMP_BYTES:] if key else layout.end_of(order)
        for row in self.tx.scan(Span(order, end, 1)):
            return self.indexed_item(row)
        return key

    def due_rows(self, count: int, priority: int = 0) -> list[Row]:
        if not self.function.ordered:
            return super().due_rows(count, priority)
        key = self.heads().get(priority)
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
        """File a pointer for each priority that it has items of, or park it."""
        heads = self.heads()
        freed = self.released and self.concurrency is not None
        if self.exclusives:
            freed |= self.exclusives.was_serial and not self.exclusives.serial
        if freed and not self.function.ordered:
            self._expect_no_earlier(heads)
        # A queue keeps its place in line until a lease has visited it.
        place = min((layout.split_child(key)[0] for _, key in self.filed), default=self.now_ms)
        if self.visited:
            place = max(place + 1, self.now_ms - _NEWCOMERS_MS)
        self.unfile()
        if not heads:
            self._retire(nonce)
        elif self.settings.paused:
            return
        elif self.free_slots() == 0 and (self.visited or self.tx.attempt == 0):
            # A retried enqueue leaves parking to a lease, or a busy key could starve it.
            self._park()
        else:
            for priority, key in heads.items():
                ready = max(1, min(self.front(priority).most, self.free_slots()))
                due_ms = self.due_of(key)
                wake_ms = max(due_ms, self.next_start_ms(), min(self.now_ms, place))
                self._file_child(priority, wake_ms, due_ms, ready, nonce)

    def flush(self) -> None:
        if self.exclusives:
            self.exclusives.write(self.tx)
        if self._load:
            # Only the running count, so that an idle key leaves no row behind.
            self.tx.add(self.prefix + layout.LOAD, self._load % (1 << 64))
        if self.released:
            self.tx.clear_if_zero(self.prefix + layout.LOAD)

    def _leases_must_conflict(self) -> bool:
        return self.throttle is not None  # `take` already covers concurrency

    def _expect_no_earlier(self, heads: dict[int, bytes]) -> None:
        """A result that sees nothing due must not miss an item parked behind its slot."""
        for priority, front in self.fronts.items():
            key = heads.get(priority)
            if key is None or self.due_of(key) > self.now_ms:
                self.tx.conflict(front.start, key or front.end)

    def _retire(self, nonce: bytes) -> None:
        """An empty queue keeps a pointer only to have its throttle state removed later."""
        if self.bucket is None:
            return
        until_ms = min(LAST_MS, refilled_ms(self.throttle, self.bucket)) if self.throttle else 0
        if until_ms > self.now_ms:
            self._file_child(0, until_ms, until_ms, 1, nonce)
        else:
            self.tx.conflict(self.prefix + layout.BUCKET)
            self.tx.clear(self.prefix + layout.BUCKET)

    def _file_child(
        self, priority: int, wake_ms: int, oldest_ms: int, ready: int, nonce: bytes
    ) -> None:
        function, digest = self.id[: layout.FUNCTION_BYTES], self.id[layout.FUNCTION_BYTES :]
        band = layout.band(priority)
        key = layout.CHILDREN + function + band + layout.time(wake_ms) + digest
        self._file(key, pack(Child(oldest_ms, ready, self.settings.weight)), nonce + band)

    def _order_key(self, key: bytes) -> bytes | None:
        stamp = key[-STAMP_BYTES:]
        on_time = key[len(self.items) : -STAMP_BYTES] == stamp[: layout.TIME_BYTES]
        return None if on_time else layout.ORDER + self.id + stamp

    def _unorder(self, key: bytes) -> None:
        if order := self._order_key(key):
            self.tx.clear(order)
