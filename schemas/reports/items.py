"""Items and groups."""

from datetime import datetime
from typing import Literal

from msgspec import field

from fairlane.schemas.defaults import Source
from fairlane.schemas.events import NULL
from fairlane.schemas.reports.base import Report, Value
from fairlane.schemas.reports.steps import ParentRun, StepSummary

State = Literal["queued", "running", "completed", "dead", "cancelled", "skipped"]
Level = Literal["account", "environment", "function", "key", "total"]


class RunningItem(Report, frozen=True, kw_only=True):
    env: str
    function: str
    id: str
    key: str | None
    executor: str
    attempt: int  # counts from 1
    started_at: datetime  # when the lease began
    expires_at: datetime


class WaitingItem(Report, frozen=True, kw_only=True):
    id: str
    key: str | None
    due_at: datetime
    attempts: int
    error: str | None


class ItemList(Report, frozen=True, kw_only=True):
    """The front of a function or a key. `waiting` is in due order."""

    waiting: list[WaitingItem]  # the first items that wait
    running: list[RunningItem]  # the items that are running


class Run(Report, frozen=True, kw_only=True):
    """A lease that has ended. `outcome` is complete, fail, snooze, release, park or expired."""

    started_at: datetime  # when the lease began
    ended_at: datetime  # when it ended
    executor: str
    outcome: str  # how it ended
    error: str | None  # the first 200 bytes of its error


class ItemSummary(Report, frozen=True, kw_only=True):
    """An item that was cancelled or skipped before it ran has no `key` or `enqueued_at`."""

    env: str
    function: str
    id: str
    state: str  # queued, running, completed, dead, cancelled or skipped
    key: str | None = None
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    ended_at: datetime | None = None  # null until it has ended
    attempts: int = 0  # how many attempts have failed
    expiries: int = 0
    error: str | None = None
    tags: list[str] = []  # those that it was enqueued with
    history: list[Run] = []  # its last ten runs, the oldest first
    progress: Value = field(default_factory=lambda: NULL)


class AccountItemList(Report, frozen=True, kw_only=True):
    """Those that have not ended, and then the others, each with the latest first."""

    items: list[ItemSummary]  # this page of them
    next: str | None


class Explanation(Report, frozen=True, kw_only=True):
    """What has happened to an item, and why it waits.

    `state` is queued, running, completed, dead, cancelled or skipped. A queued item's `reason` is
    not_due, group, paused, throttled, concurrency, ordered, earlier_event, key_busy, priority,
    moving, replaying, purging, held, no_owner, set_aside, no_executor, executors_busy or turn. A
    running one's is running, cancelling or set_aside; a dead one's is failed or expired; a skipped
    one's is debounce, singleton, start_within or overlap; else it is the state. A workflow's run
    that waits is queued, and its reason is sleeping, signal or children.
    """

    account: str
    env: str
    function: str
    id: str
    state: str  # where the item stands
    reason: str  # why it is in that state
    message: str  # the same, for a person
    key: str | None = None
    level: Level | None = None  # where the pause, throttle or concurrency limit is set
    limit: int | None = None  # that limit's value
    source: Source | None = None  # where the setting that holds it back comes from
    note: str | None = None  # says that an event named a tier which its account is not on
    until: datetime | None = None  # when it is due, its pause ends or its throttle has a start
    holders: list[RunningItem] = []  # some of the items that hold the slots
    behind: str | None = None  # the id that leads its ordered key, or runs in its busy one
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    attempts: int = 0  # how many attempts have failed
    expiries: int = 0
    error: str | None = None
    executor: str | None = None  # the executor that runs it
    started_at: datetime | None = None  # when its current lease began
    expires_at: datetime | None = None
    cancelled: bool = False  # whether it is running and has been asked to stop
    death: str | None = None  # names a dead letter's death, for a redrive or a discard
    ended_at: datetime | None = None  # null until it has ended
    skipped_by: str | None = None  # the id of the item that it was dropped for
    priority: int = 0  # within its function, a higher one starts first
    start_by: datetime | None = None  # it is skipped unless it has first started by then
    tags: list[str] = []  # those that it was enqueued with
    history: list[Run] = []  # its last ten runs, the oldest first
    progress: Value = field(default_factory=lambda: NULL)
    # What its handler returned, if that was kept.
    result: Value = field(default_factory=lambda: NULL)
    result_error: str | None = None  # why a completed item's result was not kept
    group: str | None = None  # the id of the latest group that it is a member or the `then` of
    steps: list[StepSummary] = []  # of a workflow's run, in the order in which they were stored
    step: str | None = None  # the one that its `reason` is about
    parent: ParentRun | None = None  # of a workflow's child


class FoundItem(Report, frozen=True, kw_only=True):
    account: str
    env: str
    function: str
    id: str


class FoundList(Report, frozen=True, kw_only=True):
    """A page reads only so much, so an empty one may have a `next`."""

    items: list[FoundItem]  # this page of them
    next: str | None
    unreachable: list[str]


class ItemData(Report, frozen=True, kw_only=True):
    data: Value


class GroupStatus(Report, frozen=True, kw_only=True):
    """Each member counts by how its work has ended. During a move the counts may be behind."""

    account: str
    id: str  # the group's id
    size: int  # how many members it has
    pending: int  # how many have not ended, or not yet arrived
    completed: int  # how many completed
    dead: int
    cancelled: int  # how many were cancelled
    skipped: int  # how many were skipped
    finished: bool  # whether all have ended
    was_cancelled: bool  # whether the group was cancelled
    missing: int = 0  # those that have not arrived, as when a publish has failed halfway
    then: FoundItem | None = None  # the item that runs after them, once that has arrived
