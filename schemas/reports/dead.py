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
    died_at: datetime  # when it became a dead letter
    error_group: str = ""  # the `error` of its group in /v1/dead/groups


class DeadList(Report, frozen=True, kw_only=True):
    dead: list[DeadLetter]  # this page of dead letters
    next: str | None
    unreachable: list[str]


class DeadGroup(Report, frozen=True, kw_only=True):
    error: str | None  # its first line, with `#` for ids and numbers; null for every error
    count: int  # how many dead letters it has
    accounts: int  # how many accounts they belong to
    by_account: dict[str, int]  # the counts of the five that have most
    last_died_at: datetime  # when the latest died
    seen: str  # names exactly these deaths, for /v1/dead/redrive and /v1/dead/discard


class DeadGroups(Report, frozen=True, kw_only=True):
    total: int  # how many dead letters there are in all groups
    groups: list[DeadGroup]  # the 50 largest groups
    matching: DeadGroup | None  # those with the `error` that was asked for, or else all
    complete: bool  # false if a database has over 50,000, of which only the first are counted
    unreachable: list[str]


class Published(Report, frozen=True, kw_only=True):
    published: int  # how many events were published


class RejectedEvent(Report, frozen=True, kw_only=True):
    database: str
    topic: str  # the topic that it came from
    partition: int  # its partition there
    offset: int  # its record's offset
    index: int  # its place in that record, from 0
    at: datetime  # its time
    reason: str  # what is wrong with it
    first_bytes: str  # how it begins


class RejectedList(Report, frozen=True, kw_only=True):
    rejected: list[RejectedEvent]  # the newest first
