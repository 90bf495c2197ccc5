"""Accounts, with their functions and keys."""

from datetime import datetime
from typing import Any, Literal

from fairlane.schemas.defaults import Source
from fairlane.schemas.fields import Throttle
from fairlane.schemas.reports.base import Report
from fairlane.schemas.reports.items import Explanation
from fairlane.schemas.reports.moves import EndedMove, MoveStatus

AccountOrder = Literal["name", "queued", "running", "dead", "executor_time", "oldest_wait"]


class Usage(Report, frozen=True, kw_only=True):
    """An account, a function or a key: its load, and the limits that hold for it."""

    queued: int
    running: int
    oldest_wait: float | None  # its due items' longest wait, blocked or not; null if none is due
    # Why that item waits: after 2 s, and for a list's 50 longest waits.
    why: Explanation | None = None
    weight: float  # its share against its siblings
    paused: bool  # whether it is paused
    concurrency: int | None  # the most items that may run at once; null for no limit
    throttle: Throttle | None  # its limit on starts; null for none
    throttled_until: datetime | None  # when that throttle next allows a start
    settings: dict[str, Any]  # what has been set at this level
    inherited: dict[str, Any] = {}  # the defaults for this level, which `settings` outrank
    # Where each setting comes from; one that is not listed has its built-in value.
    sources: dict[str, Source] = {}
    paused_until: datetime | None = None  # when its pause ends by itself


class AccountSummary(Usage, frozen=True, kw_only=True):
    account: str
    shard: str
    database: str
    epoch: int  # rises with each move
    dead: int
    leases_ended: int  # how many leases have ended in the databases that hold it now
    executor_time: float
    moving: bool  # whether a move of it is under way
    max_queued: int | None = None  # with this many items waiting, its enqueues are refused
    note: str | None = None  # says that an event named a tier which the account is not on


class AccountStatus(AccountSummary, frozen=True, kw_only=True):
    move: MoveStatus | None  # its move or replay that is under way
    environments: dict[str, dict[str, Any]]  # by environment, what has been set on it
    unreachable: list[str]  # a side of its move whose items are not counted
    recent_moves: list[EndedMove] = []  # its last 10 moves, the latest first
    purged_at: datetime | None = None  # when it, or any part of it, was last purged
    purging: bool = False  # whether purged items are still being cleared, and so still counted


class ErasureStatus(Report, frozen=True, kw_only=True):
    account: str
    erased_at: datetime | None  # the time of the latest erase that any database has applied
    finished: bool  # whether every database has finished it
    pending: list[str]  # databases that have not finished it, or did not answer


class AccountList(Report, frozen=True, kw_only=True):
    accounts: list[AccountSummary]  # this page of them
    total: int | None  # how many match the search; null for a search of over 20,000 accounts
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
    functions: list[FunctionSummary]  # this page of them
    next: str | None


class KeySummary(Usage, frozen=True, kw_only=True):
    """`queued` is counted up to 100."""

    key: str


class KeyList(Report, frozen=True, kw_only=True):
    keys: list[KeySummary]  # this page of them
    next: str | None
