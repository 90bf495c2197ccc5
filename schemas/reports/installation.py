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

    name: str  # the database's name
    reachable: bool  # whether it answered
    ready: bool  # whether it can be used; if not, its figures are 0
    error: str | None = None  # why it is not ready
    accounts: int = 0  # how many accounts it holds
    queued: int = 0
    running: int = 0
    dead: int = 0
    leases_ended: int = 0
    executor_time: float = 0
    held: int = 0  # events that wait to be routed or applied; counted to about 1,000
    outbox: int = 0  # rows that wait for the relay; counted to 1,000, or 4 MB
    lag: dict[str, int] | None = None  # by lane, records not yet applied; null if unknown
    last_snapshot_at: datetime | None = None  # when its last snapshot was taken
    warnings: list[str] = []  # where its shards differ from the service's configuration
    full_accounts: int | None = None  # accounts at their `max_queued`; null if unknown
    lag_seconds: dict[str, float] | None = None  # by lane, the age of the oldest of those records
    oldest_wait: float | None = None  # its due items' longest wait; null if none is due
    owned: bool | None = None  # whether a service schedules its work; null if unknown
    set_aside: list[str] = []  # accounts that its owner could not schedule; `warnings` says why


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
    name: str  # the shard's name
    tier: str
    database: str
    accounts: int = 0  # how many accounts it holds
    queued: int = 0
    running: int = 0
    dead: int = 0
    # Seconds until its queue is empty at the last minute's pace; null unless `queued` falls.
    drain_seconds: float | None = None


class DefaultSummary(Report, frozen=True, kw_only=True):
    """The defaults of a tier, a function or both."""

    tier: str | None  # null for every tier
    function: str | None  # null for the defaults of a tier's accounts
    settings: dict[str, Any]  # the defaults, by name
    running: int | None = None  # how many items run under its `total_concurrency`
    throttled_until: datetime | None = None  # when its `total_throttle` next allows a start


class DefaultList(Report, frozen=True, kw_only=True):
    defaults: list[DefaultSummary]  # one for each tier, function, or pair of them
    unreachable: list[str]


class SystemStatus(Report, frozen=True, kw_only=True):
    at: datetime  # when this was read
    databases: list[DatabaseStatus]  # every database
    shards: list[ShardStatus]  # every shard
    moves: list[MoveStatus]  # the moves and replays under way
    log_error: str | None = None  # why the log did not answer
    log_warnings: list[str] = []  # what is amiss in the log, such as events near the retention
    defaults: list[DefaultSummary] = []  # the defaults that are set
    drain_seconds: float | None = None  # seconds until all shards' queues are empty


class ExecutorSummary(Report, frozen=True, kw_only=True):
    """`state` is free, busy, or not_asking: it holds leases, and is full or has stopped.

    The lists are what it has lately asked for: null for any, and empty if that is not known.
    """

    executor: str
    state: str  # whether it has a free slot
    running: int  # how many leases it holds
    running_since: datetime | None  # when its oldest lease began
    asked_at: datetime | None  # when it last asked for work
    functions: list[str] | None  # the functions that it asks for
    envs: list[str] | None  # the environments that it asks for
    shards: list[str] | None  # the shards that it asks for


class ExecutorList(Report, frozen=True, kw_only=True):
    executors: list[ExecutorSummary]  # this page of them
    total: int  # how many there are on all pages
    next: str | None
    unreachable: list[str]


class HistoryPoint(Report, frozen=True, kw_only=True):
    """One step of the whole installation. Null stands for what is not known."""

    at: datetime  # the step's time
    applied: float | None  # events applied a second
    completed: float | None  # items completed a second
    failed: float | None  # failed attempts and expired leases a second
    mean_wait: float | None  # the mean wait of the items that started
    p99_wait: float | None  # their 99th percentile, as a histogram's bound, up to an hour
    oldest_wait: float  # the longest wait that was sampled in the step
    queued: int  # the most waiting items that were sampled
    running: int  # the most running items that were sampled
    lag: int | None  # the most records that were sampled as not yet applied
    since: datetime  # its rates are means from then on; after a stop, that is many steps ago


class History(Report, frozen=True, kw_only=True):
    """A step in which no dequeue service ran has no point."""

    at: datetime  # when this was read
    step: float  # the seconds that each point covers
    points: list[HistoryPoint]  # the oldest first
    unreachable: list[str]
    applied: int = 0  # how many events were applied in all the points
    completed: int = 0  # how many items completed in them
    failed: int = 0  # how many attempts failed or expired in them


class Finding(Report, frozen=True, kw_only=True):
    database: str
    code: str  # the kind of problem
    message: str  # what is wrong, for a person
    account: str | None = None
    env: str | None = None
    function: str | None = None
    repaired: bool = False  # whether this check has put it right


class CheckReport(Report, frozen=True, kw_only=True):
    """`ok` means that every database was read and that no problem remains."""

    ok: bool  # whether all is well
    accounts: int  # how many accounts were checked
    functions: int  # how many functions were checked
    items: int  # how many items were checked
    problems: list[Finding]  # what is wrong, or has been repaired
    unverified: list[Finding]  # what changed too fast to be judged; no sign of a fault
