"""Adding up the usage that all databases have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from heapq import merge
from itertools import groupby
from operator import itemgetter
from typing import Any

from fairlane._operations.fanout import Fanout
from fairlane.fdb_layer.usage.reading import latest, read_usage
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.times import to_datetime
from fairlane.schemas.usage import HOUR_MS, Cell, Counts

MOST_ROWS = 500_000

_FIELDS: dict[str, Callable[[Cell], Any]] = {
    "account": lambda cell: cell.name.account,
    "env": lambda cell: cell.name.env,
    "function": lambda cell: cell.name.function,
    "hour": lambda cell: to_datetime(cell.hour * HOUR_MS),
    "day": lambda cell: to_datetime(0).date() + timedelta(cell.hour // 24),
}


def list_usage(
    fanout: Fanout, start_ms: int, end_ms: int, account: str | None, by: Sequence[str]
) -> reports.UsageList:
    """An hour belongs to the range that has its first moment, so ranges that meet share none."""
    if start_ms > end_ms:
        raise InvalidInput("`start` must not be after `end`")
    hours, by = range(-(-start_ms // HOUR_MS), -(-end_ms // HOUR_MS)), list(dict.fromkeys(by))
    databases = fanout.each(lambda database: read_usage(database, hours, account))
    if fanout.errors:  # any may have some, and a bill must not come out short
        raise fanout.unavailable(list(fanout.errors))
    sums: dict[tuple[Any, ...], Counts] = defaultdict(Counts)
    fields = [_FIELDS[name] for name in by]
    for _, copies in groupby(merge(*databases.values(), key=itemgetter(0)), itemgetter(0)):
        for cell, counts in latest(cells for _, cells in copies).items():
            sums[tuple([field(cell) for field in fields])].add(counts)
        if len(sums) > MOST_ROWS:
            raise Refused(
                f"this would be over {MOST_ROWS:,} rows; "
                "ask for a shorter time, for one `account`, or `by` fewer fields"
            )
    rows = [
        reports.UsageRow(
            **dict(zip(by, values, strict=True)),
            runs=counts.runs,
            completed=counts.completed,
            dead=counts.dead,
            seconds=counts.held_ms / 1000,
        )
        for values, counts in sorted(sums.items())
    ]
    start, end = (to_datetime(hour * HOUR_MS) for hour in (hours.start, hours.stop))
    return reports.UsageList(start=start, end=end, rows=rows)
