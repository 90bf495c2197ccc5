"""The whole installation: its databases, defaults, executors, history and audit."""

from datetime import datetime
from typing import Any

from fairlane.schemas.reports.base import Report
from fairlane.schemas.reports.moves import MoveStatus

NO_OWNER = (
    "No dequeue service owns database `{database}`, so nothing in it starts and its events wait; "
    "run `fairlane serve`."
)
MAX_HISTORY_SECONDS = 86_400


class DatabaseStatus(Report, frozen=True, kw_only=True):
    """`leases_ended` and `executor_time` only rise, so two readings give a rate."""

    name: str
    reachable: bool
    ready: bool
    error: str | None = None
    accounts: int = 0
    queued: int = 0
    running: int = 0
    dead: int = 0
    leases_ended: int = 0
    executor_time: float = 0
    held: int = 0  # events that wait to be routed or applied; counted to about 1,000
    outbox: int = 0  # rows that wait for the relay; counted to 1,000, or 4 MB
    lag: dict[str, int] | None = None  # by lane, records not yet applied; null if unknown
    last_snapshot_at: datetime | None = None
    warnings: list[str] = []  # where its shards differ from the service's configuration
    full_accounts: int | None = None  # that have reached their `max_queued`; null if unknown
    lag_seconds: dict[str, float] | None = None  # by lane, the age of the oldest of those records
    oldest_wait: float | None = None  # of all its due items; null if none is due
    owned: bool | None = None  # whether a service schedules its work; null if unknown


class LogGap(Report, frozen=True, kw_only=True):
    """Offsets `first` to `last` were removed unread. They were written between the two times."""

    database: str
    lane: str
    partition: int
    first: int
    last: int
    after: datetime | None
    before: datetime | None


class ShardStatus(Report, frozen=True, kw_only=True):
    name: str
    tier: str
    database: str
    accounts: int = 0
    queued: int = 0
    running: int = 0
    dead: int = 0
    drain_seconds: float | None = None  # at the last minute's pace; null unless `queued` falls


class DefaultSummary(Report, frozen=True, kw_only=True):
    """The defaults of a tier, a function or both."""

    tier: str | None
    function: str | None
    settings: dict[str, Any]
    running: int | None = None  # under its `total_concurrency`
    throttled_until: datetime | None = None  # by its `total_throttle`


class DefaultList(Report, frozen=True, kw_only=True):
    defaults: list[DefaultSummary]
    unreachable: list[str]


class SystemStatus(Report, frozen=True, kw_only=True):
    at: datetime
    databases: list[DatabaseStatus]
    shards: list[ShardStatus]
    moves: list[MoveStatus]
    log_error: str | None = None
    log_warnings: list[str] = []
    defaults: list[DefaultSummary] = []
    drain_seconds: float | None = None  # as for a shard, of all shards together


class ExecutorSummary(Report, frozen=True, kw_only=True):
    """`state` is free, busy, or not_asking: it holds leases, and is full or has stopped.

    The lists are what it has lately asked for: null for any, and empty if that is not known.
    """

    executor: str
    state: str
    running: int
    running_since: datetime | None  # when its oldest lease began
    asked_at: datetime | None
    functions: list[str] | None
    envs: list[str] | None
    shards: list[str] | None


class ExecutorList(Report, frozen=True, kw_only=True):
    executors: list[ExecutorSummary]
    total: int
    next: str | None
    unreachable: list[str]


class HistoryPoint(Report, frozen=True, kw_only=True):
    """One step of the whole installation. Null stands for what is not known."""

    at: datetime
    applied: float | None  # events a second
    completed: float | None  # items a second
    failed: float | None  # failed attempts and expired leases a second
    mean_wait: float | None  # of the items that started
    p99_wait: float | None  # a histogram's bound, up to an hour
    # The rest are the highest that were sampled in the step.
    oldest_wait: float
    queued: int
    running: int
    lag: int | None  # records


class History(Report, frozen=True, kw_only=True):
    """A step in which no dequeue service ran has no point."""

    at: datetime
    step: float
    points: list[HistoryPoint]
    unreachable: list[str]


class Finding(Report, frozen=True, kw_only=True):
    database: str
    code: str
    message: str
    account: str | None = None
    env: str | None = None
    function: str | None = None
    repaired: bool = False


class CheckReport(Report, frozen=True, kw_only=True):
    """`ok` means that every database was read and that no problem remains."""

    ok: bool
    accounts: int
    functions: int
    items: int
    problems: list[Finding]
    unverified: list[Finding]  # what changed too fast to be judged; no sign of a fault
