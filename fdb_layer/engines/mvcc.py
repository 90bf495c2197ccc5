"""An in-memory store with snapshot reads and FoundationDB's conflict rules."""

import heapq
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from itertools import groupby, islice

from sortedcontainers import SortedList

from fairlane.fdb_layer.engines.checked import CheckedTransaction, added
from fairlane.fdb_layer.engines.seam import Row, Span, Stats

Range = tuple[bytes, bytes]


class Ranges:
    """A union of half-open key ranges."""

    def __init__(self) -> None:
        self._edges: list[bytes] = []  # begin, end, begin, end, ... in order

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __contains__(self, key: bytes) -> bool:
        return bisect_right(self._edges, key) % 2 == 1

    def __iter__(self) -> Iterator[Range]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def add(self, begin: bytes, end: bytes) -> None:
        low, high = bisect_left(self._edges, begin), bisect_right(self._edges, end)
        self._edges[low:high] = [begin] * (1 - low % 2) + [end] * (1 - high % 2)

    def gaps(self, begin: bytes, end: bytes) -> Iterator[Range]:
        """The parts of [begin, end) outside the union."""
        low, high = bisect_right(self._edges, begin), bisect_left(self._edges, end)
        edges = [begin] * (1 - low % 2) + self._edges[low:high] + [end] * (1 - high % 2)
        return zip(edges[::2], edges[1::2], strict=True)


class Store:
    """The latest data. Older versions live in the transactions that can still see them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.values: dict[bytes, bytes] = {}
        self.keys = SortedList()
        self.readers: set[MvccTransaction] = set()

    def put(self, key: bytes, value: bytes | None) -> None:
        old = self.values.get(key)
        for reader in self.readers:
            reader.before.setdefault(key, old)
        if value is not None:
            self.values[key] = value
            if old is None:
                self.keys.add(key)
        elif old is not None:
            del self.values[key]
            self.keys.remove(key)


class MvccTransaction(CheckedTransaction):
    """Sees the store as it was at its first read. `before_read` may raise, to inject a fault."""

    def __init__(
        self,
        store: Store,
        stats: Stats,
        attempt: int,
        writable: bool,
        before_read: Callable[[], None],
    ) -> None:
        super().__init__(b"", stats, attempt, writable)
        self._store = store
        self._before_read = before_read
        # What others have committed since the first read: keys with their old values, and ranges.
        self.before: dict[bytes, bytes | None] = {}
        self._cleared_by_others = Ranges()
        self._read: list[Range] = []
        # A list holds what is to be added to a value that is not known until the commit.
        self._writes: dict[bytes, bytes | list[bytes] | None] = {}
        self._written_keys: list[bytes] = []
        self._cleared = Ranges()
        self._as_if_written: list[bytes] = []

    def commit(self) -> bool:
        """Apply the writes, unless something that was read has changed."""
        store = self._store
        with store.lock:
            self.release()
            if self.written_bytes and self._conflicts():
                return False
            for begin, end in self._cleared:
                for key in list(store.keys.irange(begin, end, (True, False))):
                    store.put(key, None)
                for reader in store.readers:
                    reader._cleared_by_others.add(begin, end)
            for key, write in self._writes.items():
                if isinstance(write, list):
                    write = _applied(write, store.values.get(key))
                store.put(key, write)
            for key in self._as_if_written if self.written_bytes else ():
                store.put(key, store.values.get(key))
            return True

    def release(self) -> None:
        with self._store.lock:
            self._store.readers.discard(self)

    def _conflicts(self) -> bool:
        if not self.before and not self._cleared_by_others:
            return False
        changed = sorted(self.before)
        return any(
            bisect_left(changed, begin) < bisect_left(changed, end)
            or list(self._cleared_by_others.gaps(begin, end)) != [(begin, end)]
            for begin, end in self._read
        )

    def _get_many(self, keys: list[bytes], snapshot: bool) -> list[bytes | None]:
        self._before_read()
        with self._store.lock:
            self._store.readers.add(self)
            if not snapshot:
                self._read += [(key, key + b"\0") for key in keys if not self._overwrote(key)]
            return [self._value(key) for key in keys]

    def _scan_many(self, spans: list[Span], snapshot: bool) -> list[list[Row]]:
        self._before_read()
        with self._store.lock:
            self._store.readers.add(self)
            return [self._scan(span, snapshot) for span in spans]

    def _scan(self, span: Span, snapshot: bool) -> list[Row]:
        begin, end, limit, reverse = span
        keys = self._store.keys.irange(begin, end, (True, False), reverse)
        others = self._written_within(begin, end) + [k for k in self.before if begin <= k < end]
        if others or self._cleared:
            merged = heapq.merge(keys, sorted(others, reverse=reverse), reverse=reverse)
            found = ((k, v) for k, _ in groupby(merged) if (v := self._value(k)) is not None)
            rows = list(islice(found, limit))
        else:
            rows = [(key, self._store.values[key]) for key in islice(keys, limit)]
        if not snapshot:
            if len(rows) == limit:
                begin, end = (rows[-1][0], end) if reverse else (begin, rows[-1][0] + b"\0")
            self._conflict(begin, end)
        return rows

    def _value(self, key: bytes) -> bytes | None:
        if key not in self._writes:
            return None if key in self._cleared else self._stored(key)
        write = self._writes[key]
        return _applied(write, self._stored(key)) if isinstance(write, list) else write

    def _stored(self, key: bytes) -> bytes | None:
        return self.before[key] if key in self.before else self._store.values.get(key)

    def _overwrote(self, key: bytes) -> bool:
        """Whether this transaction's view of the key owes nothing to the store."""
        if key in self._writes:
            return not isinstance(self._writes[key], list)
        return key in self._cleared

    def _written_within(self, begin: bytes, end: bytes) -> list[bytes]:
        keys = self._written_keys
        return keys[bisect_left(keys, begin) : bisect_left(keys, end)]

    def _conflict(self, begin: bytes, end: bytes) -> None:
        with self._store.lock:
            self._store.readers.add(self)
        for low, high in self._cleared.gaps(begin, end):
            for key in filter(self._overwrote, self._written_within(low, high)):
                if low < key:
                    self._read.append((low, key))
                low = key + b"\0"
            if low < high:
                self._read.append((low, high))

    def _abort_readers(self, key: bytes) -> None:
        self._as_if_written.append(key)

    def _set(self, key: bytes, value: bytes | list[bytes] | None) -> None:
        if key not in self._writes:
            insort(self._written_keys, key)
        self._writes[key] = value

    def _clear(self, key: bytes) -> None:
        self._set(key, None)

    def _clear_range(self, begin: bytes, end: bytes) -> None:
        for key in self._written_within(begin, end):
            self._writes[key] = None
        self._cleared.add(begin, end)

    def _add(self, key: bytes, operand: bytes) -> None:
        write = self._writes.get(key)
        if isinstance(write, list):
            write.append(operand)
        else:
            self._set(key, added(write, operand) if self._overwrote(key) else [operand])


def _applied(operands: list[bytes], value: bytes | None) -> bytes | None:
    for operand in operands:
        value = added(value, operand)
    return value
