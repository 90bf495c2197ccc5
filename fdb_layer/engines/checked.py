"""The part of a transaction that all engines share: limits, the namespace prefix and counting."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fairlane.fdb_layer.engines.seam import (
    MAX_KEY_BYTES,
    MAX_TRANSACTION_BYTES,
    MAX_VALUE_BYTES,
    Row,
    Snapshot,
    Span,
    Stats,
    TransactionTooLarge,
)
from fairlane.schemas.errors import Refused

END = b"\xff"

# FoundationDB charges a write for its conflict range and bookkeeping too. Every engine charges
# about as much, so that what fits on one fits on the others.
_WRITE_OVERHEAD_BYTES = 100


def namespace_prefix(namespace: str) -> bytes:
    return namespace.encode() + b"\0"


def added(value: bytes | None, operand: bytes) -> bytes:
    """FoundationDB's atomic add: the result has the operand's width."""
    total = int.from_bytes(value or b"", "little") + int.from_bytes(operand, "little")
    return _wrapped(total, len(operand))


def _wrapped(number: int, width: int) -> bytes:
    return (number % (1 << 8 * width)).to_bytes(width, "little")


class CheckedTransaction(ABC):
    """Implements `Transaction`. Subclasses get valid, prefixed keys and no empty range."""

    def __init__(self, prefix: bytes, stats: Stats, attempt: int, writable: bool) -> None:
        self.attempt = attempt
        self.maybe_committed = False
        self.written_bytes = 0
        self._prefix = prefix
        self._stats = stats
        self._writable = writable
        stats.transactions += 1

    def begin_early(self) -> None:  # noqa: B027
        """Only for an engine that has to ask for a snapshot."""

    def share(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Likewise."""

    def prefetch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Likewise."""

    def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None:
        self._stats.reads += 1
        return self._get_many([self._key(key)], snapshot)[0]

    def get_many(self, keys: Sequence[bytes], *, snapshot: bool = False) -> list[bytes | None]:
        self._stats.reads += len(keys)
        if not keys:
            return []
        self._key(max(keys, key=len)), self._key(max(keys))  # if these two pass, all do
        prefix = self._prefix
        return self._get_many([prefix + key for key in keys], snapshot)

    def scan(self, span: Span, *, snapshot: bool = False) -> list[Row]:
        return self.scan_many([span], snapshot=snapshot)[0]

    def scan_many(self, spans: Sequence[Span], *, snapshot: bool = False) -> list[list[Row]]:
        wanted = {
            place: Span(self._bound(begin), self._bound(end), limit, reverse)
            for place, (begin, end, limit, reverse) in enumerate(spans)
            if limit > 0 and begin < end
        }
        results: list[list[Row]] = [[] for _ in spans]
        if wanted:
            found = self._scan_many(list(wanted.values()), snapshot)
            for place, rows in zip(wanted, found, strict=True):
                results[place] = rows
                self._stats.rows += len(rows)
        self._stats.reads += len(spans)
        return results

    def set(self, key: bytes, value: bytes) -> None:
        size = len(value)
        if size > MAX_VALUE_BYTES:
            raise Refused(f"a value of {size} bytes is over the limit of {MAX_VALUE_BYTES}")
        self._set(self._charge(self._key(key), size), value)

    def clear(self, key: bytes) -> None:
        self._clear(self._charge(self._key(key), 0))

    def clear_range(self, begin: bytes, end: bytes) -> None:
        if begin < end:
            self._clear_range(self._charge(self._bound(begin), len(end)), self._bound(end))

    def add(self, key: bytes, delta: int, width: int = 8) -> None:
        self._add(self._charge(self._key(key), width), _wrapped(delta, width))

    def conflict(self, begin: bytes, end: bytes | None = None) -> None:
        if end is None:
            key = self._key(begin)
            self._conflict(key, key + b"\0")
        elif begin < end:
            self._conflict(self._bound(begin), self._bound(end))

    def abort_readers(self, key: bytes) -> None:
        self._abort_readers(self._key(key))

    def _abort_readers(self, key: bytes) -> None:  # noqa: B027
        """Only for an engine whose writers can overlap."""

    def _key(self, key: bytes) -> bytes:
        if len(key) > MAX_KEY_BYTES:
            raise Refused(f"a key of {len(key)} bytes is over the limit of {MAX_KEY_BYTES}")
        if key >= END:
            raise Refused("a key must not start with byte 0xff")
        return self._prefix + key

    def _bound(self, bound: bytes) -> bytes:
        # One byte more than a key, for "just after this key".
        if len(bound) > MAX_KEY_BYTES + 1:
            raise Refused(f"a range's key of {len(bound)} bytes is over the limit")
        return self._prefix + bound

    def _charge(self, key: bytes, value_bytes: int) -> bytes:
        if not self._writable:
            raise Refused("work that writes needs `transact`, not `read`")
        self._stats.writes += 1
        self.written_bytes += 3 * len(key) + value_bytes + _WRITE_OVERHEAD_BYTES
        if self.written_bytes > MAX_TRANSACTION_BYTES:
            raise TransactionTooLarge(
                f"a transaction is over the limit of {MAX_TRANSACTION_BYTES} bytes"
            )
        return key

    @abstractmethod
    def _get_many(self, keys: list[bytes], snapshot: bool) -> list[bytes | None]: ...

    @abstractmethod
    def _scan_many(self, spans: list[Span], snapshot: bool) -> list[list[Row]]:
        """The rows come back without the prefix."""

    @abstractmethod
    def _set(self, key: bytes, value: bytes) -> None: ...

    @abstractmethod
    def _clear(self, key: bytes) -> None: ...

    @abstractmethod
    def _clear_range(self, begin: bytes, end: bytes) -> None: ...

    @abstractmethod
    def _add(self, key: bytes, operand: bytes) -> None: ...

    @abstractmethod
    def _conflict(self, begin: bytes, end: bytes) -> None: ...
