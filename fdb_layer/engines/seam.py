"""The operations that queue rules are written against, with FoundationDB's semantics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol, TypeVar

from fairlane.schemas.errors import Refused

T = TypeVar("T")
Row = tuple[bytes, bytes]

# The smallest of each limit among the engines. Every engine enforces them, by raising Refused.
MAX_KEY_BYTES = 400
MAX_VALUE_BYTES = 100_000
MAX_TRANSACTION_BYTES = 10_000_000

DEFAULT_TIMEOUT_SECONDS = 5.0


class TransactionTooLarge(Refused):
    """Nothing was committed. Less work may fit."""


class Span(NamedTuple):
    """Up to `limit` rows of [begin, end); with `reverse`, the last ones, last first."""

    begin: bytes
    end: bytes
    limit: int
    reverse: bool = False


@dataclass
class Stats:
    """Running totals of one engine handle, for metrics and benchmarks."""

    transactions: int = 0  # attempts, read-only ones too
    conflicts: int = 0
    reads: int = 0  # gets and range reads
    rows: int = 0  # rows that range reads returned
    writes: int = 0


@dataclass
class Snapshot:
    """Lets reads that follow each other closely save a round trip each."""

    version: int = 0
    at: float = -inf  # when that was asked for, by the monotonic clock


class Transaction(Protocol):
    """A serializable transaction. Every read sees the transaction's own writes.

    A plain read aborts the commit if another transaction has since written what it covered;
    a snapshot read does not. A read that stops at its limit covers only the rows up to there.
    """

    attempt: int
    """0 at first."""

    maybe_committed: bool
    """Whether an earlier attempt may have committed, or may yet. A conflict alone rules it out."""

    def begin_early(self) -> None:
        """Before any read: see the database as at this handle's last commit, if that was recent.

        It is as if the transaction had begun then, and saves a round trip. Only an attempt that
        commits writes counts. After any other, the work runs again on the present state.
        """

    def share(self, snapshot: Snapshot) -> None:
        """Before any read: it may see the database as an earlier one that was given this did."""

    def prefetch(self, keys: Sequence[bytes]) -> None:
        """A hint that these keys will be read, so that they can share one round trip."""

    def get(self, key: bytes, *, snapshot: bool = False) -> bytes | None: ...

    def get_many(self, keys: Sequence[bytes], *, snapshot: bool = False) -> list[bytes | None]:
        """Pipelined."""

    def scan(self, span: Span, *, snapshot: bool = False) -> list[Row]:
        """Fewer rows than the limit means that there are no more."""

    def scan_many(self, spans: Sequence[Span], *, snapshot: bool = False) -> list[list[Row]]:
        """Pipelined."""

    def set(self, key: bytes, value: bytes) -> None: ...

    def clear(self, key: bytes) -> None: ...

    def clear_range(self, begin: bytes, end: bytes) -> None: ...

    def add(self, key: bytes, delta: int, width: int = 8) -> None:
        """Add, without reading, to a little-endian integer of `width` bytes. It wraps around."""

    def conflict(self, begin: bytes, end: bytes | None = None) -> None:
        """Treat a key, or [begin, end), as read. Keys already set or cleared are left out."""

    def abort_readers(self, key: bytes) -> None:
        """Treat a key as written, without the cost of a write. The transaction must write too."""


class Engine(Protocol):
    """One database, confined to a namespace. Safe to share between threads."""

    stats: Stats

    def transact(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        """Run `work` and commit durably, again from the start after a conflict or unknown result.

        Raises Unavailable after `timeout` seconds in all; the last attempt may still land.
        An exception from `work` commits nothing and passes through.
        """

    def read(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        """Like `transact`, for work that writes nothing. It blocks no writer."""

    def watch(self, seen: Mapping[bytes, bytes | None], timeout: float) -> None:
        """Block until a key differs from `seen`, or `timeout`. A hint: it may return early."""

    def notify(self, key: bytes, changed: Callable[[], object]) -> Callable[[], object]:
        """Call `changed` once, from any thread, when the key next changes. Return what cancels it.

        It holds no thread, so there may be thousands. A hint: the call may come early.
        """

    def close(self) -> None: ...
