"""Items and groups."""

from datetime import datetime
from typing import Literal

from msgspec import field

from fairlane.schemas.defaults import Source
from fairlane.schemas.events import NULL
from fairlane.schemas.reports.base import Report, Value

State = Literal["queued", "running", "completed", "dead", "cancelled", "skipped"]
Level = Literal["account", "environment", "function", "key", "total"]


class RunningItem(Report, frozen=True, kw_only=True):
    env: str
    function: str
    id: str
    key: str | None
    executor: str
    attempt: int
    started_at: datetime
    expires_at: datetime


class WaitingItem(Report, frozen=True, kw_only=True):
    id: str
    key: str | None
    due_at: datetime
    attempts: int
    error: str | None


class ItemList(Report, frozen=True, kw_only=True):
    """The front of a function or a key. `waiting` is in due order."""

    waiting: list[WaitingItem]
    running: list[RunningItem]


class Run(Report, frozen=True, kw_only=True):
    """A lease that has ended. `outcome` is complete, fail, snooze, release or expired."""

    started_at: datetime
    ended_at: datetime
    executor: str
    outcome: str
    error: str | None  # its first 200 bytes


class ItemSummary(Report, frozen=True, kw_only=True):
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
    progress: Value = field(default_factory=lambda: NULL)


class AccountItemList(Report, frozen=True, kw_only=True):
    """Those that have not ended, function by function, and then the others, newest end first."""

    items: list[ItemSummary]
    next: str | None


class Explanation(Report, frozen=True, kw_only=True):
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
    progress: Value = field(default_factory=lambda: NULL)
    result: Value = field(default_factory=lambda: NULL)
    result_error: str | None = None  # why a completed item's result was not kept
    group: str | None = None  # the id of the latest group that it is a member or the `then` of


class FoundItem(Report, frozen=True, kw_only=True):
    account: str
    env: str
    function: str
    id: str


class FoundList(Report, frozen=True, kw_only=True):
    """A page covers 10,000 functions of each database, so an empty one may have a `next`."""

    items: list[FoundItem]
    next: str | None
    unreachable: list[str]


class ItemData(Report, frozen=True, kw_only=True):
    data: Value


class GroupStatus(Report, frozen=True, kw_only=True):
    """Each member counts by how its work has ended. During a move the counts may be behind."""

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
    missing: int = 0  # those that have not arrived, as when a publish has failed halfway
