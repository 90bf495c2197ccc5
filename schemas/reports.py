"""What operators are told. These are public JSON replies: durations are seconds.

A list that has more to come gives `next`, an opaque cursor to pass as `after`.
"""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Raw, Struct, field

from fairlane.schemas.defaults import Source
from fairlane.schemas.events import NULL, Throttle

AccountOrder = Literal["name", "queued", "running", "dead", "executor_time", "oldest_wait"]
State = Literal["queued", "running", "completed", "dead", "cancelled", "skipped"]
Level = Literal["account", "environment", "function", "key", "total"]

# A user's JSON. It travels as the text that was sent, and `Admin` gives it as a plain value.
if TYPE_CHECKING:
    _Value = Any
else:
    _Value = Raw

NO_OWNER = (
    "No dequeue service owns database `{database}`, so nothing in it starts and its events wait; "
    "run `fairlane serve`."
)

DEFAULT_PAGE = 50
MAX_PAGE = 1_000
MAX_HISTORY_SECONDS = 86_400


class _Report(Struct, frozen=True, kw_only=True):
    pass


class RunningItem(_Report, frozen=True, kw_only=True):
    env: str
    function: str
    id: str
    key: str | None
    executor: str
    attempt: int
    started_at: datetime
    expires_at: datetime


class WaitingItem(_Report, frozen=True, kw_only=True):
    id: str
    key: str | None
    due_at: datetime
    attempts: int
    error: str | None


class ItemList(_Report, frozen=True, kw_only=True):
    """The front of a function or a key. `waiting` is in due order."""

    waiting: list[WaitingItem]
    running: list[RunningItem]


class MoveStatus(_Report, frozen=True, kw_only=True):
    """A move or a replay.

    `step` is requested, preparing, rehoming, copying, catching_up, replaying or fenced.
    `waiting_for` is running_item, receipt, metadata, database, mover, processor or replay.
    """

    account: str
    source: str | None  # a database
    destination: str  # a database
    to: str  # a shard
    step: str
    force: bool
    copied: int  # records that the destination has committed, markers included
    left: int  # items still at the source
    waiting_for: str
    message: str
    running_item: RunningItem | None = None
    epoch: int = 0  # the account's epoch once it has moved; a `move` event names it to force it
    next_to: str | None = None  # the shard of a second move, which waits for this one


class EndedMove(_Report, frozen=True, kw_only=True):
    """`outcome` is completed, called_off, replaced or abandoned."""

    account: str
    source: str  # a shard
    to: str
    force: bool
    outcome: str
    requested_at: datetime
    ended_at: datetime


class MoveList(_Report, frozen=True, kw_only=True):
    moves: list[MoveStatus]  # up to 1,000 from each database
    unreachable: list[str]  # databases left out
    recent: list[EndedMove] = []  # the last 50, the latest first


class DatabaseStatus(_Report, frozen=True, kw_only=True):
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


class LogGap(_Report, frozen=True, kw_only=True):
    """Offsets `first` to `last` were removed unread. They were written between the two times."""

    database: str
    lane: str
    partition: int
    first: int
    last: int
    after: datetime | None
    before: datetime | None


class ShardStatus(_Report, frozen=True, kw_only=True):
    name: str
    tier: str
    database: str
    accounts: int = 0
    queued: int = 0
    running: int = 0
    dead: int = 0
    drain_seconds: float | None = None  # at the last minute's pace; null unless `queued` falls


class DefaultSummary(_Report, frozen=True, kw_only=True):
    """The defaults of a tier, a function or both."""

    tier: str | None
    function: str | None
    settings: dict[str, Any]
    running: int | None = None  # under its `total_concurrency`
    throttled_until: datetime | None = None  # by its `total_throttle`


class DefaultList(_Report, frozen=True, kw_only=True):
    defaults: list[DefaultSummary]
    unreachable: list[str]


class SystemStatus(_Report, frozen=True, kw_only=True):
    at: datetime
    databases: list[DatabaseStatus]
    shards: list[ShardStatus]
    moves: list[MoveStatus]
    log_error: str | None = None
    log_warnings: list[str] = []
    defaults: list[DefaultSummary] = []
    drain_seconds: float | None = None  # as for a shard, of all shards together


class Usage(_Report, frozen=True, kw_only=True):
    """An account, a function or a key: its load, and the limits that hold for it."""

    queued: int
    running: int
    oldest_wait: float | None  # of all its due items, blocked or not; null if none is due
    why: "Explanation | None" = None  # of that item, after 2 s, for a list's 50 longest waits
    weight: float
    paused: bool
    concurrency: int | None
    throttle: Throttle | None
    throttled_until: datetime | None
    settings: dict[str, Any]  # what has been set at this level
    inherited: dict[str, Any] = {}  # the defaults for this level, which `settings` outrank
    sources: dict[str, Source] = {}  # of what holds; a setting not listed has its built-in value
    paused_until: datetime | None = None  # if its pause ends by itself


class AccountSummary(Usage, frozen=True, kw_only=True):
    account: str
    shard: str
    database: str
    epoch: int
    dead: int
    leases_ended: int  # in the databases that hold it now
    executor_time: float
    moving: bool
    max_queued: int | None = None
    note: str | None = None  # that an event named a tier which the account is not on


class AccountStatus(AccountSummary, frozen=True, kw_only=True):
    move: MoveStatus | None
    environments: dict[str, dict[str, Any]]  # what has been set on each
    unreachable: list[str]  # a side of its move whose items are not counted
    recent_moves: list[EndedMove] = []  # its last 10, the latest first
    purged_at: datetime | None = None  # of the latest purge of it, or of any part of it
    purging: bool = False  # whether purged items are still being cleared, and so still counted


class ErasureStatus(_Report, frozen=True, kw_only=True):
    account: str
    erased_at: datetime | None  # of the latest erase that any database has applied
    finished: bool
    pending: list[str]  # databases that have not finished it, or did not answer


class AccountList(_Report, frozen=True, kw_only=True):
    accounts: list[AccountSummary]
    total: int  # that match the search
    next: str | None
    unreachable: list[str]


class WaitList(_Report, frozen=True, kw_only=True):
    accounts: list[AccountSummary]  # those with the longest waits, the longest first
    unreachable: list[str]


class ExecutorSummary(_Report, frozen=True, kw_only=True):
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


class ExecutorList(_Report, frozen=True, kw_only=True):
    executors: list[ExecutorSummary]
    total: int
    next: str | None
    unreachable: list[str]


class HistoryPoint(_Report, frozen=True, kw_only=True):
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


class History(_Report, frozen=True, kw_only=True):
    """A step in which no dequeue service ran has no point."""

    at: datetime
    step: float
    points: list[HistoryPoint]
    unreachable: list[str]


class FunctionSummary(Usage, frozen=True, kw_only=True):
    env: str
    function: str
    dead: int
    leases_ended: int
    executor_time: float
    keyed: bool  # whether it has ever had an item with a key


class FunctionList(_Report, frozen=True, kw_only=True):
    functions: list[FunctionSummary]
    next: str | None


class KeySummary(Usage, frozen=True, kw_only=True):
    """`queued` is counted up to 100."""

    key: str


class KeyList(_Report, frozen=True, kw_only=True):
    keys: list[KeySummary]
    next: str | None


class Run(_Report, frozen=True, kw_only=True):
    """A lease that has ended. `outcome` is complete, fail, snooze, release or expired."""

    started_at: datetime
    ended_at: datetime
    executor: str
    outcome: str
    error: str | None  # its first 200 bytes


class ItemSummary(_Report, frozen=True, kw_only=True):
    """An item that was cancelled or skipped before it ran has no `key` or `enqueued_at`."""

    env: str
    function: str
    id: str
    state: str
    key: str | None = None
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    ended_at: datetime | None = None
    attempts: int = 0  # that have failed
    expiries: int = 0
    error: str | None = None
    history: list[Run] = []
    progress: _Value = field(default_factory=lambda: NULL)


class AccountItemList(_Report, frozen=True, kw_only=True):
    """Those that have not ended, function by function, and then the others, newest end first."""

    items: list[ItemSummary]
    next: str | None


class Explanation(_Report, frozen=True, kw_only=True):
    """What has happened to an item, and why it waits.

    `state` is queued, running, completed, dead, cancelled or skipped. A queued item's `reason` is
    not_due, group, paused, throttled, concurrency, ordered, key_busy, priority, moving, replaying,
    held, no_owner, no_executor, executors_busy or turn. A running one's is running or cancelling;
    a dead one's is failed or expired; a skipped one's is debounce, singleton, start_within or
    overlap; else it is the state.
    """

    account: str
    env: str
    function: str
    id: str
    state: str
    reason: str
    message: str
    key: str | None = None
    level: Level | None = None  # of the pause, throttle or concurrency limit
    limit: int | None = None
    source: Source | None = None  # of the setting that holds it back
    note: str | None = None  # as an account's
    until: datetime | None = None  # when it is due, its pause ends or its throttle has a start
    holders: list[RunningItem] = []  # some of those that hold the slots
    behind: str | None = None  # the id that leads its ordered key, or runs in its busy one
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    attempts: int = 0  # that have failed
    expiries: int = 0
    error: str | None = None
    executor: str | None = None
    started_at: datetime | None = None
    expires_at: datetime | None = None
    cancelled: bool = False  # a running item that has been asked to stop
    death: str | None = None
    ended_at: datetime | None = None
    skipped_by: str | None = None  # the id of the item that it was dropped for
    priority: int = 0
    start_by: datetime | None = None  # it is skipped unless it has first started by then
    history: list[Run] = []  # its last ten runs, the oldest first
    progress: _Value = field(default_factory=lambda: NULL)
    result: _Value = field(default_factory=lambda: NULL)
    result_error: str | None = None  # why a completed item's result was not kept
    group: str | None = None  # the id of the latest group that it is a member or the `then` of


class FoundItem(_Report, frozen=True, kw_only=True):
    account: str
    env: str
    function: str
    id: str


class FoundList(_Report, frozen=True, kw_only=True):
    """A page covers 10,000 functions of each database, so an empty one may have a `next`."""

    items: list[FoundItem]
    next: str | None
    unreachable: list[str]


class ItemData(_Report, frozen=True, kw_only=True):
    data: _Value


class GroupStatus(_Report, frozen=True, kw_only=True):
    """Each member counts by how it first ended. During a move the counts may be behind."""

    account: str
    id: str
    size: int
    pending: int  # those that have not ended, or not yet arrived
    completed: int
    dead: int
    cancelled: int
    skipped: int
    finished: bool
    was_cancelled: bool


class DeadLetter(_Report, frozen=True, kw_only=True):
    account: str
    env: str
    function: str
    id: str
    key: str | None
    data: _Value
    error: str | None
    attempts: int
    expiries: int
    death: str  # what a redrive or a discard names
    died_at: datetime


class DeadList(_Report, frozen=True, kw_only=True):
    dead: list[DeadLetter]
    next: str | None
    unreachable: list[str]


class DeadGroup(_Report, frozen=True, kw_only=True):
    error: str | None  # its first line, with `#` for ids and numbers; null for every error
    count: int
    accounts: int
    by_account: dict[str, int]  # the counts of the five that have most
    last_died_at: datetime
    seen: str  # names exactly these deaths, for /v1/dead/redrive and /v1/dead/discard


class DeadGroups(_Report, frozen=True, kw_only=True):
    total: int
    groups: list[DeadGroup]  # the 50 largest
    matching: DeadGroup | None  # those with the `error` that was asked for, or else all
    complete: bool  # false if a database has over 50,000, of which only the first are counted
    unreachable: list[str]


class Published(_Report, frozen=True, kw_only=True):
    published: int  # events


class ScheduleSummary(_Report, frozen=True, kw_only=True):
    """Its ticks' times include its jitter."""

    account: str
    env: str
    function: str
    id: str
    cron: str | None
    timezone: str | None
    every: float | None
    data: _Value
    key: str | None
    priority: int
    jitter: float
    overlap: str
    catch_up: str
    paused: bool  # it makes no tick until its account, environment, function or key resumes
    last_tick: str | None  # the id of the last item that it made
    last_tick_at: datetime | None
    next_tick_at: datetime | None


class ScheduleList(_Report, frozen=True, kw_only=True):
    schedules: list[ScheduleSummary]
    next: str | None
    unreachable: list[str]


class RejectedEvent(_Report, frozen=True, kw_only=True):
    database: str
    topic: str
    partition: int
    offset: int
    index: int
    at: datetime
    reason: str
    first_bytes: str


class RejectedList(_Report, frozen=True, kw_only=True):
    rejected: list[RejectedEvent]


class Finding(_Report, frozen=True, kw_only=True):
    database: str
    code: str
    message: str
    account: str | None = None
    env: str | None = None
    function: str | None = None
    repaired: bool = False


class CheckReport(_Report, frozen=True, kw_only=True):
    """`ok` means that every database was read and that no problem remains."""

    ok: bool
    accounts: int
    functions: int
    items: int
    problems: list[Finding]
    unverified: list[Finding]  # what changed too fast to be judged; no sign of a fault


class PlannedMove(_Report, frozen=True, kw_only=True):
    account: str
    source: str  # a shard
    to: str
    reason: str  # accounts, backlog or lease_rate


class ShardLoad(_Report, frozen=True, kw_only=True):
    name: str
    accounts: int
    backlog: int
    lease_rate: float  # leases ended a second


class RebalancePlan(_Report, frozen=True, kw_only=True):
    shards: list[ShardLoad]  # as measured
    moves: list[PlannedMove]
    applied: bool
    unreachable: list[str]
