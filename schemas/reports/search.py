"""What a search finds, and what accounts have used."""

from datetime import date, datetime
from typing import Literal

from fairlane.schemas.reports.base import Report
from fairlane.schemas.reports.items import ItemSummary

UsageField = Literal["account", "env", "function", "hour", "day"]


class SearchItem(ItemSummary, frozen=True, kw_only=True):
    """`since` is when it ended, started, or was queued. Only a running item has an `executor`."""

    account: str
    since: datetime  # when it came into its state
    executor: str | None = None
    expires_at: datetime | None = None
    death: str | None = None  # names a dead letter's death, for a redrive or a discard


class SearchList(Report, frozen=True, kw_only=True):
    """The latest first. A page reads only so much, so even an empty one may have a `next`."""

    items: list[SearchItem]  # this page of them
    next: str | None
    unreachable: list[str]


class UsageRow(Report, frozen=True, kw_only=True):
    """Of the runs that ended in its time. A field that was not in `by` is null."""

    account: str | None = None
    env: str | None = None
    function: str | None = None
    hour: datetime | None = None  # when the hour begins
    day: date | None = None  # in UTC
    runs: int  # how many runs ended
    completed: int  # how many of them completed their item
    dead: int  # how many left a dead letter
    seconds: float  # for which they held a slot


class UsageList(Report, frozen=True, kw_only=True):
    """It covers the hours that begin from `start` on, and before `end`."""

    start: datetime  # when its first hour begins
    end: datetime  # when its last hour ends
    rows: list[UsageRow]  # one for each value of the fields in `by`
