"""`total_concurrency` and `total_throttle`: a function's limits for all of a tier's accounts.

A tier lies in one database, so one scope there has the count and the throttle's state. A lease
names the total that counts it, and so gives its slot back to that one whatever has changed since.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.queue.scope import UNLIMITED, Scope
from fairlane.schemas.defaults import DefaultsTable, TierFunction
from fairlane.schemas.events import Throttle
from fairlane.schemas.settings import Bucket, Settings, next_start_ms, starts_allowed

_SCOPE_ROWS = 3


class TotalState(NamedTuple):
    """A total as a transaction left it."""

    name: TierFunction
    concurrency: int | None
    throttle: Throttle | None
    running: int
    bucket: Bucket | None

    def room(self, now_ms: int) -> int:
        free = UNLIMITED if self.concurrency is None else max(0, self.concurrency - self.running)
        if self.throttle is None:
            return free
        return min(free, starts_allowed(self.throttle, self.bucket, now_ms))

    def next_start_ms(self) -> int:
        return next_start_ms(self.throttle, self.bucket) if self.throttle else 0


class TotalLimit(Scope):
    def __init__(
        self, tx: Transaction, now_ms: int, name: TierFunction, rows: list[Row], limits: Settings
    ) -> None:
        super().__init__(tx, now_ms, layout.total_id(*name), rows)
        self.name = name
        self.settings = Settings(
            concurrency=limits.total_concurrency, throttle=limits.total_throttle
        )
        # Nothing starts until the leases that began before its concurrency limit are counted.
        self.counting = layout.UNCOUNTED in self.fields and self.concurrency is not None
        self._taken = 0

    def room(self) -> int:
        return 0 if self.counting else max(0, super().room() - self._taken)

    def take(self, count: int) -> bytes:
        """Take room for leases, and return what they must name: empty if they are not counted."""
        self._taken += count
        return b"" if self.concurrency is None else self.id

    def flush(self) -> None:
        if self._taken:
            self.admit(self._taken)
            if self.concurrency is not None:
                self.count_running(self._taken)
        super().flush()

    def state(self) -> TotalState:
        concurrency = 0 if self.counting else self.concurrency
        return TotalState(self.name, concurrency, self.throttle, self.running, self.bucket)


class TotalLimits:
    """Those that one transaction uses."""

    def __init__(self, tx: Transaction, now_ms: int) -> None:
        self.loaded: dict[TierFunction, TotalLimit] = {}
        self.ended: Counter[bytes] = Counter()  # leases, by the id of their total
        self._tx = tx
        self._now_ms = now_ms

    def load(self, defaults: DefaultsTable, names: Iterable[TierFunction]) -> None:
        """Those of the names that have a total limit."""
        wanted = [name for name in names if name in defaults.totals and name not in self.loaded]
        spans = [
            layout.under(layout.TOTAL_LIMITS + layout.total_id(*name), _SCOPE_ROWS)
            for name in wanted
        ]
        for name, rows in zip(wanted, self._tx.scan_many(spans, snapshot=True), strict=True):
            limits = defaults.totals[name]
            self.loaded[name] = TotalLimit(self._tx, self._now_ms, name, rows, limits)

    def of(self, defaults: DefaultsTable, shard: str, function: str) -> TotalLimit | None:
        if not defaults.totals:
            return None
        name = TierFunction.on(shard, function)
        if name in defaults.totals and name not in self.loaded:
            self.load(defaults, [name])
        return self.loaded.get(name)

    def end(self, total: bytes) -> None:
        """Give back the slot of a lease that names `total`."""
        if total:
            self.ended[total] += 1

    def states(self) -> list[TotalState]:
        return [each.state() for each in self.loaded.values()]

    def flush(self) -> None:
        for each in self.loaded.values():
            each.flush()
        for total, count in self.ended.items():
            add_running(self._tx, total, -count)


def add_running(tx: Transaction, total: bytes, count: int) -> None:
    tx.add(layout.TOTAL_LIMITS + total + layout.LOAD, count, 24)
