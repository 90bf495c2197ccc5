"""The times of a cron expression in a time zone, with Debian's rules for clock changes.

cronsim matches the local times. They are placed in the zone here, because its own way loses times
after a change of half an hour, and can go backwards from within a repeated hour.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.times import to_datetime, to_ms

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELDS = "minute, hour, day of the month, month and day of the week"
# For each field, what it counts and how many there are before it starts again.
_SPANS = (("minutes", 60), ("hours", 24), ("days", 31), ("months", 12), ("days", 7))
_RANGE_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-7])-(?:SUN|0)\b")

# cronsim searches 50 years, and the calendar repeats every 28, so any start gives the same verdict.
_ANY_START = datetime(2001, 1, 1)

_DAY_MS = 86_400_000


@lru_cache(maxsize=1024)
def check_cron(cron: str) -> None:
    fields = _fields(cron)
    if fields and fields[0].startswith("@"):
        names = ", ".join(f"`{name}`" for name in _SHORTHANDS)
        raise ValueError(
            f"`cron`: `{cron}` is none of {names}; "
            "for an interval use `every`, and to run once enqueue an item"
        )
    if len(fields) != 5:
        raise ValueError(
            f"`cron`: `{cron}` needs five fields, for the {_FIELDS}; for seconds use `every`"
        )
    try:
        # cronsim calls February 30 a bad day, so the days and the months are first read apart.
        for place in (2, 3):
            CronSim(" ".join([*fields[:place], "*", *fields[place + 1 :]]), _ANY_START)
    except CronSimError as error:
        raise ValueError(f"`cron`: `{cron}` has a {str(error).lower()}") from None
    try:
        next(CronSim(" ".join(fields), _ANY_START))
    except (CronSimError, StopIteration):
        raise ValueError(f"`cron`: `{cron}` never fires, as there is no such date") from None


@lru_cache(maxsize=1024)
def in_words(cron: str) -> str:
    return CronSim(" ".join(_fields(cron)), _ANY_START).explain()


def check_steps(cron: str) -> None:
    """Refuse a valid expression such as `*/90 * * * *`, which fires every 60 minutes.

    Only producers ask. An event that is already in the log must mean the same in every replay.
    """
    for field, (unit, span) in zip(_fields(cron), _SPANS, strict=True):
        for step in map(int, re.findall(r"/(\d+)", field)):
            if step > span:
                raise InvalidInput(
                    f"`cron`: `{cron}` has a step of {step} {unit}, but that field starts again "
                    f"after {span}; for a longer interval use `every`"
                )


def knows_zone(timezone: str) -> bool:
    return timezone == "UTC" or timezone in _zones()


def check_timezone(timezone: str) -> None:
    """Only producers ask, since hosts differ in the zones that they have."""
    if not knows_zone(timezone):
        raise InvalidInput(f"`timezone`: {unknown_name('time zone', timezone, _zones())}")


@lru_cache(maxsize=4096)
def next_time_ms(cron: str, timezone: str, after_ms: int) -> int | None:
    """The first time that is later than `after_ms`, unless there is none in 50 years."""
    if not knows_zone(timezone):
        raise ZoneInfoNotFoundError(f"this host has no time zone {timezone!r}")
    fields, zone = _fields(cron), ZoneInfo(timezone)
    # With a `*` in its minute or hour it follows the clock. Otherwise each of its times runs once.
    once = not (fields[0].startswith("*") or fields[1].startswith("*"))
    local = to_datetime(after_ms).astimezone(zone)
    # If the clock shows this time twice, by how much it goes back.
    shift = local.replace(fold=1).astimezone(UTC) - local.replace(fold=0).astimezone(UTC)
    searches = [(local, 0), (local - shift, 1)] if shift and not once else [(local, 0)]
    firsts = (
        next((x for x in _times_ms(" ".join(fields), start, fold, once) if x > after_ms), None)
        for start, fold in searches
    )
    return min(filter(None, firsts), default=None)


@lru_cache(maxsize=4096)
def count_times(cron: str, timezone: str, after_ms: int, until_ms: int) -> int:
    """It takes a day at a time, since a long pause may have missed millions."""
    matcher, zone = CronSim(" ".join(_fields(cron)), _ANY_START), ZoneInfo(timezone)
    daily = sorted((60 * x + y) * 60_000 for x in matcher.hours for y in matcher.minutes)
    count = 0
    while (time_ms := next_time_ms(cron, timezone, after_ms)) and time_ms <= until_ms:
        local = to_datetime(time_ms).astimezone(zone)
        of_day_ms = (60 * local.hour + local.minute) * 60_000
        after_ms = min(until_ms, time_ms - of_day_ms + _DAY_MS - 1)
        if to_datetime(after_ms).astimezone(zone).utcoffset() != local.utcoffset():
            after_ms = time_ms  # the clock changes later that day
        last_ms = of_day_ms + after_ms - time_ms
        count += 1 + bisect_right(daily, last_ms) - bisect_right(daily, of_day_ms)
    return count


def _times_ms(cron: str, start: datetime, fold: int, once: bool) -> Iterator[int]:
    for match in CronSim(cron, start.replace(tzinfo=None)):
        moment = match.replace(tzinfo=start.tzinfo, fold=fold)
        while once and _is_skipped(moment):
            moment += timedelta(minutes=1)
        if not _is_skipped(moment):
            yield to_ms(moment)


def _is_skipped(moment: datetime) -> bool:
    return moment.astimezone(UTC).astimezone(moment.tzinfo) != moment


def _fields(cron: str) -> list[str]:
    """In the spelling that cronsim takes. It has no `?`, and reads SUN only as the first day."""
    fields = _SHORTHANDS.get(cron.strip().lower(), cron).upper().split()
    if len(fields) == 5:
        fields[2], fields[4] = ("*" if day == "?" else day for day in (fields[2], fields[4]))
        fields[4] = _RANGE_TO_SUNDAY.sub(r"\1-7", fields[4])
    return fields


@cache
def _zones() -> set[str]:
    return available_timezones() - {"localtime"}  # which differs from host to host
