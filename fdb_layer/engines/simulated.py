"""The in-memory engine for tests, which fails in the ways that FoundationDB does."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from random import Random

from fairlane.fdb_layer.engines.checked import END
from fairlane.fdb_layer.engines.mvcc import MvccTransaction, Store
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Stats, T, Transaction
from fairlane.schemas.errors import Unavailable

# Stands in for the timeout, so that no outcome depends on a real clock.
MAX_ATTEMPTS = 200

# The chance that a commit still in flight lands at each later transaction's start or commit.
_LANDING_CHANCE = 0.25


@dataclass
class Faults:
    """The probability of each fault. They may be changed at any time."""

    random: Random
    _: KW_ONLY
    conflict: float = 0  # a commit is turned down for no reason
    too_old: float = 0  # a read fails in the middle of the work
    unknown: float = 0  # a commit lands or not, and the work runs again either way
    timeout: float = 0  # Unavailable is raised, and the commit lands later or never


class _UnknownResult(Exception):
    """The commit may have landed."""


class _TooOld(Exception):
    pass


class SimulatedEngine:
    """Implements `Engine`. Only `watch` ever waits.

    While `down` is set, every call raises Unavailable. `interleave` is called between the work of
    each `transact` and its commit; it may run transactions, for which it is not called again.
    """

    def __init__(self, faults: Faults | None = None) -> None:
        self.stats = Stats()
        self.faults = faults or Faults(Random(0))
        self.down = False
        self.interleave: Callable[[], object] | None = None
        self._store = Store()
        self._changed = threading.Condition(self._store.lock)
        self._in_flight: list[MvccTransaction] = []
        self._interleaving: list[tuple[int, object]] = []
        self._notified: dict[object, tuple[bytes, bytes | None, Callable[[], object]]] = {}
        self._closed = False

    def transact(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, writable=True)

    def read(
        self, work: Callable[[Transaction], T], *, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self._run(work, writable=False)

    def watch(self, seen: Mapping[bytes, bytes | None], timeout: float) -> None:
        self._check_up()
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._closed or any(self._store.values.get(key) != seen[key] for key in seen)
                ),
                timeout,
            )

    def notify(self, key: bytes, changed: Callable[[], object]) -> Callable[[], object]:
        self._check_up()
        ticket = object()
        with self._changed:
            self._notified[ticket] = key, self._store.values.get(key), changed
        return lambda: self._notified.pop(ticket, None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wipe(self) -> None:
        """Lose all data, and the commits in flight."""
        with self._changed:
            while self._in_flight:
                self._in_flight.pop().release()
            eraser = MvccTransaction(self._store, Stats(), 0, True, self._before_read)
            eraser.clear_range(b"", END)
            self._apply(eraser)

    def settle(self) -> None:
        """Let every commit in flight land or conflict now, as before an audit."""
        self._land(chance=1)

    def _run(self, work: Callable[[Transaction], T], writable: bool) -> T:
        maybe_committed = False
        for attempt in range(MAX_ATTEMPTS):
            self._check_up()
            self._land(_LANDING_CHANCE)
            tx = MvccTransaction(self._store, self.stats, attempt, writable, self._before_read)
            tx.maybe_committed = maybe_committed
            try:
                result = work(tx)
                if writable:
                    self._interleave()
                if not tx.written_bytes or self._commit(tx):
                    return result
            except _UnknownResult:
                maybe_committed = True
            except _TooOld:
                pass
            finally:
                if tx not in self._in_flight:
                    tx.release()
        raise Unavailable(f"the simulated database gave up after {MAX_ATTEMPTS} attempts")

    def _commit(self, tx: MvccTransaction) -> bool:
        """False for a conflict."""
        with self._changed:
            self._check_up()
            self._land(_LANDING_CHANCE)
            if self._happens(self.faults.timeout):
                if self._happens(0.5):
                    self._in_flight.append(tx)
                raise Unavailable("the simulated database did not answer in time")
            if self._happens(self.faults.unknown):
                if self._happens(0.5):
                    self._apply(tx)
                raise _UnknownResult
            if self._happens(self.faults.conflict) or not self._apply(tx):
                self.stats.conflicts += 1
                return False
            return True

    def _apply(self, tx: MvccTransaction) -> bool:
        self._changed.notify_all()  # watchers wake once the lock is free
        committed = tx.commit()
        for ticket, (key, seen, changed) in self._notified.copy().items():
            if self._store.values.get(key) != seen:
                self._notified.pop(ticket, None)
                changed()
        return committed

    def _land(self, chance: float) -> None:
        with self._changed:
            for tx in [tx for tx in self._in_flight if self._happens(chance)]:
                self._in_flight.remove(tx)
                self._apply(tx)

    def _interleave(self) -> None:
        callback = self.interleave
        call = (threading.get_ident(), callback)
        if callback is not None and call not in self._interleaving:
            self._interleaving.append(call)
            try:
                callback()
            finally:
                self._interleaving.remove(call)

    def _before_read(self) -> None:
        self._check_up()
        if self._happens(self.faults.too_old):
            raise _TooOld

    def _check_up(self) -> None:
        if self.down or self._closed:
            raise Unavailable(f"the simulated database is {'down' if self.down else 'closed'}")

    def _happens(self, chance: float) -> bool:
        return chance > 0 and self.faults.random.random() < chance
