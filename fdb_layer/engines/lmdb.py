"""The embedded engine: durable, for several processes on one machine.

Writers take turns, so nothing ever conflicts.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import lmdb

from fairlane.fdb_layer.engines.checked import CheckedTransaction, added, namespace_prefix
from fairlane.fdb_layer.engines.lmdb_environment import Environment
from fairlane.fdb_layer.engines.lmdb_notifier import Notifier
from fairlane.fdb_layer.engines.seam import (
    DEFAULT_TIMEOUT_SECONDS,
    Row,
    Span,
    Stats,
    T,
    Transaction,
)
from fairlane.fdb_layer.engines.writer_lock import Busy
from fairlane.schemas.errors import ConfigError, Refused, Unavailable

# A watch also polls, since a process may die before it has announced its commit.
_BACKSTOP_SECONDS = 2.0
# Where commits cannot be heard, the pause between polls is a part of the time since a watch last
# saw a change, within these bounds: quick while work flows, nearly free when idle.
_POLL_SECONDS = (0.002, 0.05)
_POLL_PART = 0.02


class _LmdbTransaction(CheckedTransaction):
    def __init__(
        self,
        txn: "lmdb.Transaction[bytes]",
        prefix: bytes,
        stats: Stats,
        attempt: int,
        writable: bool,
    ) -> None:
        super().__init__(prefix, stats, attempt, writable)
        self._txn = txn

    def _get_many(self, keys: list[bytes], snapshot: bool) -> list[bytes | None]:
        return list(map(self._txn.get, keys))

    def _scan_many(self, spans: list[Span], snapshot: bool) -> list[list[Row]]:
        return [self._scan(span) for span in spans]

    def _scan(self, span: Span) -> list[Row]:
        begin, end, limit, reverse = span
        cut = len(self._prefix)
        rows: list[Row] = []
        with self._txn.cursor() as cursor:
            if reverse:
                placed = cursor.prev() if cursor.set_range(end) else cursor.last()
            else:
                placed = cursor.set_range(begin)
            if placed:
                for key, value in cursor.iterprev() if reverse else cursor.iternext():
                    if len(rows) == limit or not begin <= key < end:
                        break
                    rows.append((key[cut:], value))
        return rows

    def _set(self, key: bytes, value: bytes) -> None:
        self._txn.put(key, value)

    def _clear(self, key: bytes) -> None:
        self._txn.delete(key)

    def _clear_range(self, begin: bytes, end: bytes) -> None:
        with self._txn.cursor() as cursor:
            cursor.set_range(begin)
            while begin <= cursor.key() < end:  # past the last row, the key is empty
                cursor.delete()

    def _add(self, key: bytes, operand: bytes) -> None:
        self._txn.put(key, added(self._txn.get(key), operand))

    def _conflict(self, begin: bytes, end: bytes) -> None:
        """No other writer can run before this one ends."""


class LmdbEngine:
    """Implements `Engine`."""

    def __init__(self, path: Path, namespace: str) -> None:
        self.stats = Stats()
        self._prefix = namespace_prefix(namespace)
        self._name = f"the database at {path}"
        self._closed = False
        self._changed_at = time.monotonic()
        try:
            self._environment = Environment.acquire(path)
        except (OSError, lmdb.Error) as error:
            raise ConfigError(f"cannot open {self._name}: {error}") from None
        self._notifier = Notifier(self._environment, self._peek)

    def transact(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, timeout, self.stats, writable=True)

    def read(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, timeout, self.stats, writable=False)

    def watch(self, seen: Mapping[bytes, bytes | None], timeout: float) -> None:
        environment = self._environment
        heard = not self._closed and environment.listen()
        shortest, longest = (_BACKSTOP_SECONDS,) * 2 if heard else _POLL_SECONDS
        deadline = time.monotonic() + timeout
        while True:
            commits = environment.commits
            values = self._peek(list(seen))
            now = time.monotonic()
            if values != list(seen.values()):
                self._changed_at = now
                return
            pause = min(max(shortest, (now - self._changed_at) * _POLL_PART), longest)
            with environment.committed:
                if commits == environment.commits:
                    environment.committed.wait(min(pause, deadline - now))
            if self._closed or now >= deadline:
                return

    def notify(self, key: bytes, changed: Callable[[], object]) -> Callable[[], object]:
        return self._notifier.add(key, changed)

    def _peek(self, keys: list[bytes]) -> list[bytes | None]:
        """A read that the statistics leave out."""
        return self._run(lambda tx: tx.get_many(keys), DEFAULT_TIMEOUT_SECONDS, Stats(), False)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with suppress(Busy):  # a transaction that is still running keeps the folder open
                self._environment.release(time.monotonic() + DEFAULT_TIMEOUT_SECONDS)

    def _run(
        self, work: Callable[[Transaction], T], timeout: float, stats: Stats, writable: bool
    ) -> T:
        if self._closed:
            raise Unavailable(f"{self._name} is closed")
        environment = self._environment
        deadline = time.monotonic() + timeout
        try:
            for attempt in count():
                try:
                    with environment.begin(writable, deadline) as txn:
                        return work(_LmdbTransaction(txn, self._prefix, stats, attempt, writable))
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    environment.grow(deadline)
                except lmdb.ReadersFullError:
                    if not environment.drop_dead_readers():
                        raise
        except Busy as busy:
            if str(busy):
                raise Unavailable(f"{self._name} stayed locked by {busy}") from None
        except (lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise Refused(f"{self._name} is damaged: {error}") from None
        except lmdb.Error as error:
            raise Unavailable(f"{self._name} failed: {error}") from None
        raise Unavailable(f"{self._name} stayed locked by another writer for {timeout:g} s")
