"""Search and usage."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, get_args

from fairlane._operations.definition import About, Operable, operation
from fairlane._operations.parameters import (
    After,
    Limit,
    OnlyAccount,
    OnlyFunction,
    OnlyId,
    name,
    several,
)
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.functions import name_of
from fairlane.schemas.reports import DEFAULT_PAGE
from fairlane.schemas.times import seconds, to_ms

# A time, a day's start in UTC, or so long ago.
When = datetime | date | timedelta | float | str

_LAST_HOUR_MS = LAST_MS - 3_599_000


def _parsed(value: When) -> datetime | float:
    if isinstance(value, str) and "-" in value[1:]:
        try:
            value = (date if len(value) <= 10 else datetime).fromisoformat(value)
        except ValueError:
            raise InvalidInput(
                f"`{value!s:.40}` is not a time; write 2030-01-02, 2030-01-02T03:04:05Z or 2h"
            ) from None
    if not isinstance(value, date):
        return seconds(value)
    moment = value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)
    if moment.utcoffset() is None:
        raise InvalidInput("a time needs its offset from UTC, as in 2030-01-02T03:04:05Z")
    return moment


def _as_text(value: When) -> str:
    parsed = _parsed(value)
    return parsed.isoformat() if isinstance(parsed, datetime) else f"{parsed:.3f}s"


def _when(description: str, *, optional: bool = False) -> About:
    how = "An RFC 3339 time, a date, or a duration ago such as 2h."
    return About(f"{description} {how}", str | None if optional else str, _as_text, "TIME")


def _ms(value: When, now_ms: int) -> int:
    parsed = _parsed(value)
    time_ms = to_ms(parsed) if isinstance(parsed, datetime) else now_ms - round(parsed * 1000)
    return min(max(0, time_ms), _LAST_HOUR_MS)


_Env = Annotated[str | None, name("Only this environment's.", optional=True)]
_States = Annotated[
    str | Sequence[str] | None, several("Only those in these states.", reports.State, optional=True)
]
_Tag = Annotated[str | None, name("Only those with this tag.", optional=True)]
_Group = Annotated[str | None, name("Only this group's members, and its `then`.", optional=True)]
_Executor = Annotated[str | None, name("Only those that this executor holds.", optional=True)]
_Since = Annotated[When | None, _when("Only those in their state from then on.", optional=True)]
_Until = Annotated[When | None, _when("Only those in it from before then.", optional=True)]
_Start = Annotated[When, _when("The first hour begins then, or next after.")]
_End = Annotated[When, _when("The last hour begins before then.")]
_By = Annotated[str | Sequence[str], several("What each row is for.", reports.UsageField)]


class OnSearch(Operable):
    @operation("/v1/search", customers=True)
    def search(
        self,
        *,
        account: OnlyAccount = None,
        env: _Env = None,
        function: OnlyFunction = None,
        state: _States = None,
        tag: _Tag = None,
        id: OnlyId = None,
        group: _Group = None,
        executor: _Executor = None,
        since: _Since = None,
        until: _Until = None,
        after: After = None,
        limit: Limit = DEFAULT_PAGE,
    ) -> reports.SearchList:
        """Find items of any account, the latest first.

        An item's time is when it ended, started, or was queued. A filter that matches little may
        give a short or empty page, so go on until `next` is null.
        """
        from fairlane._operations.search import search_items
        from fairlane.dequeue.views.search import Filter

        fanout = self._local.fanout()
        now_ms = fanout.backend.clock.now_ms()
        since_ms = 0 if since is None else _ms(since, now_ms)
        until_ms = LAST_MS if until is None else _ms(until, now_ms)
        if since_ms > until_ms:
            raise InvalidInput("`since` must not be after `until`")
        states = frozenset(get_args(reports.State) if state is None else state)
        wanted = Filter(
            states, account, env, name_of(function), id, tag, group, executor, since_ms, until_ms
        )
        return search_items(fanout, wanted, after, limit)

    @operation("/v1/usage", customers=True)
    def usage(
        self, start: _Start, end: _End, *, account: OnlyAccount = None, by: _By = ("account",)
    ) -> reports.UsageList:
        """Count the runs that ended in a range of hours, and the seconds that they took."""
        from fairlane._operations.usage import list_usage

        fanout = self._local.fanout()
        now_ms = fanout.backend.clock.now_ms()
        return list_usage(fanout, _ms(start, now_ms), _ms(end, now_ms), account, by)
