"""FoundationDB, through the official binding."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import fdb

from fairlane.fdb_layer.engines.checked import CheckedTransaction, namespace_prefix
from fairlane.fdb_layer.engines.fdb_calls import (
    ADD,
    READ_CONFLICT,
    WRITE_CONFLICT,
    Calls,
    check,
)
from fairlane.fdb_layer.engines.seam import (
    DEFAULT_TIMEOUT_SECONDS,
    Row,
    Snapshot,
    Span,
    Stats,
    T,
    Transaction,
    TransactionTooLarge,
)
from fairlane.schemas.errors import ConfigError, FairlaneError, Unavailable

API_VERSION = 730

_CONFLICT = 1020
_TIMED_OUT = 1031
_TOO_LARGE = 2101

# The default of a second would leave a contended transaction only a few tries before its timeout.
_MAX_RETRY_DELAY_MS = 100
# A short watch on a slow database should return late, not report an outage.
_MIN_WATCH_SETUP_SECONDS = 1.0
_WATCH_LIFE_MS = 30_000
_EARLY_SECONDS = 2.0  # a snapshot lasts for five

_loading = threading.Lock()
_calls = cache(Calls)  # once the binding has loaded the library


class _Commit(NamedTuple):
    version: int = 0
    at: float = -math.inf


class _FdbTransaction(CheckedTransaction):
    """Writes are handed over in bursts, or each would wake the network thread by itself."""

    def __init__(self, tr: Any, prefix: bytes, stats: Stats, attempt: int, writable: bool) -> None:
        super().__init__(prefix, stats, attempt, writable)
        self.tr = tr
        self.last_commit = _Commit()
        self.early = False
        self._pointer: int = tr.tpointer
        self._calls = _calls()
        self._has_version = False
        self._fetched: dict[bytes, bytes | None] = {}  # ahead of their reads, and not since written
        self._pending: list[tuple[Callable[..., int | None], tuple[Any, ...]]] = []

    def begin_early(self) -> None:
        if time.monotonic() - self.last_commit.at < _EARLY_SECONDS:
            self.tr.set_read_version(self.last_commit.version)
            self.early = True

    def share(self, snapshot: Snapshot) -> None:
        if not self.attempt and time.monotonic() - snapshot.at < _EARLY_SECONDS:
            self.tr.set_read_version(snapshot.version)
        else:
            now = time.monotonic()
            snapshot.version, snapshot.at = self.tr.get_read_version().wait(), now

    def prefetch(self, keys: Sequence[bytes]) -> None:
        if whole := [self._key(key) for key in keys]:
            self._fetched |= zip(whole, self._get_many(whole, snapshot=True), strict=True)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        for call, arguments in pending:
            if code := call(self._pointer, *arguments):
                check(code)

    def _get_many(self, keys: list[bytes], snapshot: bool) -> list[bytes | None]:
        if all(key in self._fetched for key in keys):
            for key in () if snapshot else keys:
                self._conflict(key, key + b"\0")
            return [self._fetched[key] for key in keys]
        self._before_read()
        return self._calls.get_many(self._pointer, keys, snapshot)

    def _scan_many(self, spans: list[Span], snapshot: bool) -> list[list[Row]]:
        self._before_read()
        return self._calls.scan_many(self._pointer, spans, snapshot, len(self._prefix))

    def _before_read(self) -> None:
        self._has_version |= not self.written_bytes  # a later read may see only the writes
        self.flush()

    def _set(self, key: bytes, value: bytes) -> None:
        self._fetched.pop(key, None)
        self._pending.append((self._calls.set, (key, len(key), value, len(value))))

    def _clear(self, key: bytes) -> None:
        self._fetched.pop(key, None)
        self._pending.append((self._calls.clear, (key, len(key))))

    def _clear_range(self, begin: bytes, end: bytes) -> None:
        self._fetched = {key: x for key, x in self._fetched.items() if not begin <= key < end}
        self._pending.append((self._calls.clear_range, (begin, len(begin), end, len(end))))

    def _add(self, key: bytes, operand: bytes) -> None:
        self._fetched.pop(key, None)
        self._pending.append((self._calls.atomic, (key, len(key), operand, len(operand), ADD)))

    def _conflict(self, begin: bytes, end: bytes) -> None:
        # With no read before it, the version would be taken at the commit and nothing conflict.
        if not self._has_version:
            self.tr.get_read_version().wait()
            self._has_version = True
        arguments = (begin, len(begin), end, len(end), READ_CONFLICT)
        self._pending.append((self._calls.conflict, arguments))

    def _abort_readers(self, key: bytes) -> None:
        arguments = (key, len(key), key + b"\0", len(key) + 1, WRITE_CONFLICT)
        self._pending.append((self._calls.conflict, arguments))


class _Watches:
    def __init__(self, seen: Mapping[bytes, bytes | None]) -> None:
        self.futures: list[Any] = []
        self.woken = threading.Event()
        self._seen = dict(seen)

    def follow(self, futures: list[Any]) -> None:
        self.futures = futures
        for future in futures:
            future.on_ready(lambda _: self.woken.set())

    def stand_for(self, seen: Mapping[bytes, bytes | None]) -> bool:
        return bool(self.futures) and not self.woken.is_set() and seen == self._seen

    def cancel(self) -> None:
        """Or they count against the connection's limit until their keys change."""
        for future in self.futures:
            future.cancel()


class FdbEngine:
    """Implements `Engine`. Opening does not wait for the cluster."""

    def __init__(self, cluster_file: Path, namespace: str) -> None:
        self.stats = Stats()
        self._prefix = namespace_prefix(namespace)
        self._name = f"the FoundationDB cluster of {cluster_file}"
        self._db = _connect(cluster_file)
        self._watchers: set[threading.Event] = set()
        self._kept = threading.local()
        self._last_commit = _Commit()
        self._committing = threading.Lock()
        self._closed = False

    def transact(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, timeout, writable=True)

    def read(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, timeout, writable=False)

    def watch(self, seen: Mapping[bytes, bytes | None], timeout: float) -> None:
        """Setting watches would be much of an idle service's CPU.

        So a thread keeps those that have not fired, in case its next call asks for the same.
        """
        kept: _Watches | None = getattr(self._kept, "watches", None)
        if self._closed or kept is None or not kept.stand_for(seen):
            if kept is not None:
                kept.cancel()
            self._kept.watches = kept = _Watches(seen)
            setup = min(max(timeout, _MIN_WATCH_SETUP_SECONDS), DEFAULT_TIMEOUT_SECONDS)
            kept.follow(self._run(partial(self._arm, seen), setup, writable=False))
        self._watchers.add(kept.woken)
        try:
            if kept.futures and not self._closed:
                kept.woken.wait(timeout)
        finally:
            self._watchers.discard(kept.woken)

    def notify(self, key: bytes, changed: Callable[[], object]) -> Callable[[], object]:
        def arm(tx: _FdbTransaction) -> list[Any]:
            return self._arm({key: tx.get(key)}, tx)

        (future,) = self._run(arm, DEFAULT_TIMEOUT_SECONDS, writable=False)
        future.on_ready(lambda _: changed())
        cancel: Callable[[], object] = future.cancel
        return cancel

    def _arm(self, seen: Mapping[bytes, bytes | None], tx: _FdbTransaction) -> list[Any]:
        if tx.get_many(list(seen)) != list(seen.values()):
            return []
        futures = [tx.tr.watch(self._prefix + key) for key in seen]
        tx.tr.commit().wait()
        tx.tr.options.set_timeout(_WATCH_LIFE_MS)  # the watches end with it
        return futures

    def close(self) -> None:
        """The binding keeps one connection for each cluster file until the process ends."""
        self._closed = True
        for woken in self._watchers.copy():
            woken.set()

    def _run(self, work: Callable[[_FdbTransaction], T], timeout: float, writable: bool) -> T:
        if self._closed:
            raise Unavailable(f"the connection to {self._name} is closed")
        attempts, maybe_committed = count(), False
        try:
            tr = self._begin(deadline := time.monotonic() + timeout)
            while True:
                tx = _FdbTransaction(tr, self._prefix, self.stats, next(attempts), writable)
                tx.maybe_committed = maybe_committed
                if writable and not tx.attempt:
                    tx.last_commit = self._last_commit
                try:
                    result = work(tx)
                    if tx.written_bytes:
                        self._commit(tx)
                    if tx.written_bytes or not tx.early:
                        return result
                except fdb.FDBError as error:
                    self.stats.conflicts += error.code == _CONFLICT
                    maybe_committed |= error.code != _CONFLICT
                    tr.on_error(error).wait()  # backs off, or raises what a retry cannot mend
                    continue
                except Exception:
                    if not tx.early:
                        raise
                tr = self._begin(deadline)  # what an early attempt found may be out of date
        except fdb.FDBError as error:
            raise self._translate(error, timeout) from None

    def _begin(self, deadline: float) -> Any:
        tr = self._db.create_transaction()
        left_ms = math.ceil((deadline - time.monotonic()) * 1000)
        tr.options.set_timeout(max(1, left_ms))  # 0 would mean for ever
        return tr

    def _commit(self, tx: _FdbTransaction) -> None:
        tx.flush()
        tx.tr.commit().wait()
        with self._committing:
            commit, last = (
                _Commit(tx.tr.get_committed_version(), time.monotonic()),
                self._last_commit,
            )
            # Threads may come here out of order. A cluster that was rebuilt counts from 0 again.
            if commit.version > last.version or commit.at - last.at > _EARLY_SECONDS:
                self._last_commit = commit

    def _translate(self, error: Any, timeout: float) -> FairlaneError:
        if error.code == _TIMED_OUT:
            return Unavailable(f"{self._name} did not finish a transaction in {timeout:g} s")
        kind = TransactionTooLarge if error.code == _TOO_LARGE else Unavailable
        return kind(f"{self._name}: {_describe(error)}")


def _connect(cluster_file: Path) -> Any:
    if not cluster_file.is_file():
        raise ConfigError(f"the cluster file {cluster_file} does not exist")
    try:
        with _loading:
            fdb.api_version(API_VERSION)
    except Exception as error:  # the binding raises plain Exception
        raise ConfigError(
            f"{cluster_file} needs the FoundationDB 7.3 client library (libfdb_c); "
            f"install the foundationdb-clients package. {error}"
        ) from None
    try:
        db = fdb.open(str(cluster_file))
        db.options.set_transaction_max_retry_delay(_MAX_RETRY_DELAY_MS)
    except fdb.FDBError as error:
        raise ConfigError(f"cannot use {cluster_file}: {_describe(error)}") from None
    return db


def _describe(error: Any) -> str:
    return f"{error.description.decode()} ({error.code})"
