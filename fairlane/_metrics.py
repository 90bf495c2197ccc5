"""One process's Prometheus metrics. They are read from its parts at each scrape.

Labels come from the configuration, the defaults and the code, or are cut to a few, so that they are
bounded.
"""

import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.events import NO_LIMIT
from fairlane.schemas.limits import WAIT_BOUNDS
from fairlane.schemas.records import SkipReason
from fairlane.schemas.reports import SystemStatus

if TYPE_CHECKING:
    from fairlane.dequeue.service import DequeueService
    from fairlane.processors.apply import Processor
    from fairlane.processors.backend import Backend

_STATUS_SECONDS = 1  # how long one reading of the databases serves further scrapes
_ENGINE_STATS = {
    "transactions": "Transaction attempts, read-only ones too",
    "conflicts": "Transaction attempts that ended in a conflict",
    "reads": "Gets and range reads",
    "rows": "Rows that range reads returned",
    "writes": "Sets, clears and atomic adds",
}


class Waits:
    """A histogram that takes a whole claim at once, with no work in Python for each item."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = [0] * (len(WAIT_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, waits: Sequence[float]) -> None:
        ordered = sorted(waits)
        counts = [*(bisect_right(ordered, bound) for bound in WAIT_BOUNDS), len(ordered)]
        with self._lock:
            self._counts = [old + new for old, new in zip(self._counts, counts, strict=True)]
            self._sum += sum(ordered)

    def read(self) -> tuple[list[int], float]:
        """How many were at most each bound, then how many in all; and their sum."""
        with self._lock:
            return self._counts, self._sum


class Metrics(Collector):
    def __init__(self, backend: "Backend | None" = None) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.processors: Sequence[Processor] = ()
        self.status: Callable[[], SystemStatus] | None = None
        self.published = 0
        self.requests = Counter[tuple[str, int]]()
        self.waits: dict[str, Waits] = {}
        self._databases = backend.databases if backend else {}
        self.dequeue: DequeueService | None = None
        self._reading: tuple[float, SystemStatus] | None = None
        self._scraping = threading.Lock()

    def watch(self, dequeue: "DequeueService") -> None:
        self.dequeue = dequeue
        self.waits = {name: Waits() for name in self._databases}
        dequeue.on_waits = lambda database, waits: self.waits[database].add(waits)

    def render(self) -> bytes:
        """Blocks while it reads the databases."""
        with self._scraping:
            return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        yield _counter(
            "http_requests",
            "HTTP requests answered",
            ["route", "status"],
            {(route, str(status)): count for (route, status), count in dict(self.requests).items()},
        )
        stats = {name: asdict(each.engine.stats) for name, each in self._databases.items()}
        for what, meaning in _ENGINE_STATS.items() if stats else ():
            values = {(name,): each[what] for name, each in stats.items()}
            yield _counter(f"database_{what}", meaning, ["database"], values)
        if self.dequeue is not None:
            skips = {
                (name, reason): self.dequeue.skips[name, reason]
                for name in self._databases
                for reason in get_args(SkipReason)
            }
            yield _counter("skipped_items", "Items ended as skipped", ["database", "reason"], skips)
        if self.processors:
            yield _counter(
                "processed_events",
                "Events that this process has read from the log",
                ["database", "result"],
                {
                    (processor.database, result): processor.counts[result]
                    for processor in self.processors
                    for result in ("applied", "forwarded", "held", "rejected")
                },
            )
        up = {}
        if self.dequeue is not None:
            up = self.dequeue.available()
            yield from self._leasing(self.dequeue.counts)
            yield self._unserved(self.dequeue, [name for name, usable in up.items() if usable])
        if self.status is not None:
            yield _counter(
                "published_events", "Events published over HTTP", [], {(): self.published}
            )
            if self._reading is None or self._reading[0] < time.monotonic():
                status = self.status()
                self._reading = (time.monotonic() + _STATUS_SECONDS, status)
            up = {each.name: each.reachable and each.ready for each in self._reading[1].databases}
            yield from _installation(self._reading[1])
        if up:
            values = {(name,): answers for name, answers in up.items()}
            yield _gauge("database_up", "Whether the database is usable", ["database"], values)

    def _unserved(self, dequeue: "DequeueService", databases: list[str]) -> Metric:
        from fairlane.dequeue.unserved import unserved_functions  # an executor has no database

        values: dict[tuple[str, str], int] = {}
        for name in databases:
            with suppress(Unavailable, Refused):
                functions = unserved_functions(dequeue.shares, self._databases[name])
                values |= {(name, function): 1 for function in functions}
        meaning = "The function has items that could start, and no executor asks for them"
        return _gauge("unserved", meaning, ["database", "function"], values)

    def _leasing(self, counts: Counter[tuple[str, str]]) -> Iterator[Metric]:
        for name, what, meaning in (
            ("leases", "leased", "Leases granted"),
            ("expired_leases", "expired", "Leases that ran out"),
            ("missed_ticks", "missed_ticks", "Ticks that `catch_up` dropped"),
        ):
            values = {(database,): counts[database, what] for database in self._databases}
            yield _counter(name, meaning, ["database"], values)
        yield _counter(
            "results",
            "Results received, by outcome; `lost` and `retry` changed nothing",
            ["database", "outcome"],
            {
                (database, outcome): counts[database, outcome]
                for database in self._databases
                for outcome in (
                    "complete",
                    "fail",
                    "snooze",
                    "release",
                    "extend",
                    "step",
                    "park",
                    "lost",
                    "retry",
                )
            },
        )
        histogram = HistogramMetricFamily(
            "fairlane_wait_seconds", "From an item's due time to its lease", labels=["database"]
        )
        bounds = [*(str(float(bound)) for bound in WAIT_BOUNDS), "+Inf"]
        for database, waits in self.waits.items():
            buckets, total = waits.read()
            histogram.add_metric([database], list(zip(bounds, buckets, strict=True)), total)
        yield histogram


def _installation(status: SystemStatus) -> Iterator[Metric]:
    """What could not be read is left out, so that it does not pass for zero."""
    databases = [each for each in status.databases if each.reachable and each.ready]
    shards = [each for each in status.shards if any(each.database == d.name for d in databases)]
    yield _gauge(
        "items",
        "Items queued, running or dead",
        ["database", "shard", "state"],
        {
            (shard.database, shard.name, state): getattr(shard, state)
            for shard in shards
            for state in ("queued", "running", "dead")
        },
    )
    yield _gauge(
        "accounts",
        "Accounts on the shard",
        ["database", "shard"],
        {(shard.database, shard.name): shard.accounts for shard in shards},
    )
    yield _gauge(
        "database_owned",
        "Whether a dequeue service owns the database",
        ["database"],
        {(each.name,): bool(each.owned) for each in databases},
    )
    yield _gauge(
        "accounts_set_aside",
        "Accounts that the database's owner could not schedule",
        ["database"],
        {(each.name,): len(each.set_aside) for each in databases},
    )
    yield _gauge(
        "log_lag_records",
        "Records of the log that have not been applied",
        ["database", "lane"],
        {(each.name, lane): lag for each in databases for lane, lag in (each.lag or {}).items()},
    )
    yield _gauge(
        "log_lag_seconds",
        "The age of the oldest record that has not been applied",
        ["database", "lane"],
        {(x.name, lane): age for x in databases for lane, age in (x.lag_seconds or {}).items()},
    )
    yield _gauge(
        "oldest_wait_seconds",
        "How long the oldest queued item has been due, whatever blocks it",
        ["database"],
        {(each.name,): each.oldest_wait or 0 for each in databases},
    )
    for name, what, meaning in (
        ("held_events", "held", "Events that wait to be routed or applied, up to 1,000"),
        ("outbox_rows", "outbox", "Rows that wait for the relay, up to 1,000"),
    ):
        values = {(each.name,): getattr(each, what) for each in databases}
        yield _gauge(name, meaning, ["database"], values)
    yield _gauge(
        "last_snapshot_timestamp_seconds",
        "When the last whole snapshot began",
        ["database"],
        {(each.name,): at.timestamp() for each in databases if (at := each.last_snapshot_at)},
    )
    yield _gauge(
        "full_accounts",
        "Accounts that have reached their max_queued",
        ["database"],
        {(each.name,): each.full_accounts for each in databases if each.full_accounts is not None},
    )
    yield _gauge(
        "default_limit",
        "Each default limit; a throttle in starts a second",
        ["tier", "function", "setting"],
        {
            (each.tier or "", each.function or "", name): limit
            for each in status.defaults
            for name, value in each.settings.items()
            if (limit := _limit_in(name, value)) is not None
        },
    )
    yield _gauge(
        "total_running",
        "Items running under a total_concurrency",
        ["tier", "function"],
        {(x.tier, x.function): x.running for x in status.defaults if x.running is not None},
    )
    yield _gauge(
        "total_throttled",
        "Whether a total_throttle has no start left",
        ["tier", "function"],
        {
            (each.tier, each.function): each.throttled_until is not None
            for each in status.defaults
            if "total_throttle" in each.settings
        },
    )
    yield _gauge("log_up", "Whether the log answers", [], {(): status.log_error is None})
    yield _gauge(
        "log_warnings", "What `status` says of the log", [], {(): len(status.log_warnings)}
    )
    yield _gauge("moves", "Moves and replays under way", [], {(): len(status.moves)})


def _limit_in(setting: str, value: Any) -> float | None:
    if value == NO_LIMIT or not setting.endswith(("concurrency", "throttle", "max_queued")):
        return None
    return float(value["limit"] / value["period"] if setting.endswith("throttle") else value)


def _counter(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"fairlane_{name}", meaning, labels=labels), values)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"fairlane_{name}", meaning, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
