"""The first items of one priority in a queue, as one transaction sees them."""

from collections.abc import Iterable

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.fdb_layer.queue.scope import UNLIMITED


class Front:
    __slots__ = ("added", "end", "more", "rows", "start", "tx")

    def __init__(self, tx: Transaction, items: bytes, priority: int, read_until: bytes) -> None:
        """`read_until` is the key at which the read of the queue was cut short, if it was."""
        self.tx = tx
        self.start, self.end = layout.band_range(items, priority)
        self.rows: list[Row] = []
        self.more = b"" < read_until < self.end  # whether rows may follow those
        self.added: set[bytes] = set()

    @property
    def most(self) -> int:
        """At most how many items there are."""
        return UNLIMITED if self.more else len(self.rows) + len(self.added)

    def put(self, key: bytes, value: bytes) -> None:
        self.tx.set(key, value)
        self.added.add(key)

    def remove(self, key: bytes) -> None:
        self.tx.clear(key)
        self.added.discard(key)
        self.rows = [row for row in self.rows if row[0] != key]

    def due_rows(self, count: int, now_ms: int) -> list[Row]:
        end = self.start + layout.time(now_ms + 1)
        return [row for row in self.rows[:count] if row[0] < end]

    def take(self, rows: list[Row]) -> None:
        """Remove the first of `due_rows`."""
        # From the very start, so that any two leases conflict.
        end = layout.after(rows[-1][0])
        self.tx.conflict(self.start, end)
        self.tx.clear_range(self.start, end)
        self.rows = self.rows[len(rows) :]

    def first(self) -> bytes | None:
        if not self.rows and self.more:
            read_fronts(self.tx, [(self, 1)])
        keys = [*self.added, self.rows[0][0]] if self.rows else self.added
        return min(keys, default=None)


def read_fronts(tx: Transaction, counts: Iterable[tuple[Front, int]]) -> None:
    """Let each front know that many of its items, in one round trip."""
    short = [(front, count) for front, count in counts if front.more and len(front.rows) < count]
    spans = [Span(front.start, front.end, count) for front, count in short]
    pages = tx.scan_many(spans, snapshot=True) if spans else []
    for (front, count), rows in zip(short, pages, strict=True):
        front.rows, front.more = rows, len(rows) == count
