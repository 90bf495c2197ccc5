"""Dead letters, and events that were rejected."""

from datetime import datetime

from fairlane.schemas.reports.base import Report, Value


class DeadLetter(Report, frozen=True, kw_only=True):
    account: str
    env: str
    function: str
    id: str
    key: str | None
    data: Value
    error: str | None
    attempts: int
    expiries: int
    death: str  # what a redrive or a discard names
    died_at: datetime


class DeadList(Report, frozen=True, kw_only=True):
    dead: list[DeadLetter]
    next: str | None
    unreachable: list[str]


class DeadGroup(Report, frozen=True, kw_only=True):
    error: str | None  # its first line, with `#` for ids and numbers; null for every error
    count: int
    accounts: int
    by_account: dict[str, int]  # the counts of the five that have most
    last_died_at: datetime
    seen: str  # names exactly these deaths, for /v1/dead/redrive and /v1/dead/discard


class DeadGroups(Report, frozen=True, kw_only=True):
    total: int
    groups: list[DeadGroup]  # the 50 largest
    matching: DeadGroup | None  # those with the `error` that was asked for, or else all
    complete: bool  # false if a database has over 50,000, of which only the first are counted
    unreachable: list[str]


class Published(Report, frozen=True, kw_only=True):
    published: int  # events


class RejectedEvent(Report, frozen=True, kw_only=True):
    database: str
    topic: str
    partition: int
    offset: int
    index: int
    at: datetime
    reason: str
    first_bytes: str


class RejectedList(Report, frozen=True, kw_only=True):
    rejected: list[RejectedEvent]
