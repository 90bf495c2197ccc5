"""A round's view of its database: the stored rows, under the writes that it has yet to commit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from fairlane.fdb_layer.engines.checked import added
from fairlane.fdb_layer.engines.mvcc import Ranges
from fairlane.fdb_layer.engines.seam import Engine, Row, Snapshot, Span, Transaction

_WRITE_BYTES = 220  # what the engines charge for a typical key
_READS = 1_000  # keys or ranges in one transaction, which has a time limit

K = TypeVar("K")
V = TypeVar("V")


class RoundRows:
    """Implements `Transaction`, for rows that no other process writes.

    So its reads need no conflicts and no common snapshot, and a commit that must be tried again
    repeats only the writes, and none of the decisions.
    """

    attempt = 0
    maybe_committed = False

    def __init__(
        self, engine: Engine, timeout: float, before_read: Callable[[], object] = bool
    ) -> None:
        self.size = 0  # about what the writes count towards a transaction's limit
        self.scanned = 0  # the bytes that scans have returned
        self.trips = 0  # to the database, one after another
        self._engine = engine
        self._snapshot = Snapshot()
        self._fetched: dict[bytes, bytes | None] = {}
        self._timeout = timeout
        self._before_read = before_read
        self._values: dict[bytes, bytes | None] = {}
        self._added: dict[bytes, tuple[int, int]] = {}  # to values that have not been read
        self._cleared = Ranges()
        self._sorted: list[bytes] = []  # the first so many keys of `_values`

    def begin_early(self) -> None:
        """It chooses its own snapshots."""

    def share(self, snapshot: Snapshot) -> None:
        """Likewise."""

    def refresh(self) -> None:
        """Have later reads see all that other processes have committed by now."""
        self._snapshot, self._fetched = Snapshot(), {}

    def prefetch(self, keys: Sequence[bytes]) -> None:
        unknown = list({key: None for key in keys if key not in self._fetched})
        self._fetched |= zip(unknown, self._read(unknown, _get_many), strict=True)

    def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[bytes], *, snapshot: bool = False) -> list[bytes | None]:
        values, cleared = self._values, self._cleared
        unknown = [key for key in keys if self._needs_read(key) and key not in cleared]
        stored = {key: self._fetched[key] for key in unknown if key in self._fetched}
        unknown = [key for key in unknown if key not in stored]
        stored |= zip(unknown, self._read(unknown, _get_many), strict=True)
        return [
            self._value(key, stored.get(key)) if key in values else stored.get(key) for key in keys
        ]

    def scan(self, span: Span, *, snapshot: bool = False) -> list[Row]:
        return self.scan_many([span])[0]

    def scan_many(self, spans: Sequence[Span], *, snapshot: bool = False) -> list[list[Row]]:
        written = [self._written(span.begin, span.end) for span in spans]
        parts = [
            [
                Span(begin, end, span.limit + len(own), span.reverse)
                for begin, end in self._cleared.gaps(span.begin, span.end)
            ]
            if span.begin < span.end
            else []
            for span, own in zip(spans, written, strict=True)
        ]
        wanted = list(chain.from_iterable(parts))
        pages = iter(self._read(wanted, lambda page, tx: tx.scan_many(page, snapshot=True)))
        results = []
        for span, own, gaps in zip(spans, written, parts, strict=True):
            rows = [row for _ in gaps for row in next(pages)]
            if rows:
                self.scanned += sum(len(value) for _, value in rows)
            if own or len(gaps) > 1:
                stored = dict(rows)
                merged = stored | {key: self._value(key, stored.get(key)) for key in own}
                rows = sorted(
                    ((k, v) for k, v in merged.items() if v is not None), reverse=span.reverse
                )
            results.append(rows[: span.limit])
        return results

    def set(self, key: bytes, value: bytes) -> None:
        self._values[key] = value
        self.size += _WRITE_BYTES + len(value)
        if self._added:
            self._added.pop(key, None)

    def clear(self, key: bytes) -> None:
        self._values[key] = None
        self.size += _WRITE_BYTES
        self._added.pop(key, None)

    def clear_range(self, begin: bytes, end: bytes) -> None:
        if begin < end:
            for key in self._written(begin, end):
                self.clear(key)
            self._cleared.add(begin, end)
            self.size += _WRITE_BYTES

    def add(self, key: bytes, delta: int, width: int = 8) -> None:
        if self._needs_read(key) and key not in self._cleared:
            self._values[key] = None
            self._added[key] = self._added.get(key, (0, 0))[0] + delta, width
            self.size += _WRITE_BYTES
        else:
            self.set(key, _sum(self._values.get(key), delta, width))

    def conflict(self, begin: bytes, end: bytes | None = None) -> None:
        """The fence stands for every conflict."""

    def abort_readers(self, key: bytes) -> None:
        """Likewise."""

    def apply(self, tx: Transaction) -> None:
        for begin, end in self._cleared:
            tx.clear_range(begin, end)
        for key, value in self._values.items():
            if value is not None:
                tx.set(key, value)
            elif key in self._added:
                tx.add(key, *self._added[key])
            else:
                tx.clear(key)

    def _read(self, wanted: list[K], read: Callable[[list[K], Transaction], list[V]]) -> list[V]:
        def work(page: list[K], tx: Transaction) -> list[V]:
            tx.share(self._snapshot)
            return read(page, tx)

        found: list[V] = []
        for start in range(0, len(wanted), _READS):
            self._before_read()
            self.trips += 1
            page = wanted[start : start + _READS]
            found += self._engine.read(partial(work, page), timeout=self._timeout)
        return found

    def _needs_read(self, key: bytes) -> bool:
        return key not in self._values or key in self._added

    def _value(self, key: bytes, stored: bytes | None) -> bytes | None:
        return _sum(stored, *self._added[key]) if key in self._added else self._values[key]

    def _written(self, begin: bytes, end: bytes) -> list[bytes]:
        keys = self._sorted
        if new := len(self._values) - len(keys):
            keys += islice(reversed(self._values), new)
            keys.sort()
        return keys[bisect_left(keys, begin) : bisect_left(keys, end)]


def _get_many(keys: list[bytes], tx: Transaction) -> list[bytes | None]:
    return tx.get_many(keys, snapshot=True)


def _sum(value: bytes | None, delta: int, width: int) -> bytes:
    return added(value, (delta % (1 << 8 * width)).to_bytes(width, "little"))
