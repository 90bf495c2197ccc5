"""Accounts, with their functions and keys."""

from datetime import datetime
from typing import Any, Literal

from fairlane.schemas.defaults import Source
from fairlane.schemas.events import Throttle
from fairlane.schemas.reports.base import Report
from fairlane.schemas.reports.items import Explanation
from fairlane.schemas.reports.moves import EndedMove, MoveStatus

AccountOrder = Literal["name", "queued", "running", "dead", "executor_time", "oldest_wait"]


class Usage(Report, frozen=True, kw_only=True):
    """An account, a function or a key: its load, and the limits that hold for it."""

    queued: int
    running: int
    oldest_wait: float | None  # of all its due items, blocked or not; null if none is due
    why: Explanation | None = None  # of that item, after 2 s, for a list's 50 longest waits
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


class ErasureStatus(Report, frozen=True, kw_only=True):
    account: str
    erased_at: datetime | None  # of the latest erase that any database has applied
    finished: bool
    pending: list[str]  # databases that have not finished it, or did not answer


class AccountList(Report, frozen=True, kw_only=True):
    accounts: list[AccountSummary]
    total: int  # that match the search
    next: str | None
    unreachable: list[str]


class WaitList(Report, frozen=True, kw_only=True):
    accounts: list[AccountSummary]  # those with the longest waits, the longest first
    unreachable: list[str]


class FunctionSummary(Usage, frozen=True, kw_only=True):
    env: str
    function: str
    dead: int
    leases_ended: int
    executor_time: float
    keyed: bool  # whether it has ever had an item with a key


class FunctionList(Report, frozen=True, kw_only=True):
    functions: list[FunctionSummary]
    next: str | None


class KeySummary(Usage, frozen=True, kw_only=True):
    """`queued` is counted up to 100."""

    key: str


class KeyList(Report, frozen=True, kw_only=True):
    keys: list[KeySummary]
    next: str | None
