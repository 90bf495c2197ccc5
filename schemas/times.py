"""Converting between milliseconds and the times and durations that users write."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.limits import MAX_DELAY_SECONDS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


@lru_cache(maxsize=1024)  # the items of one call or round share their times
def to_datetime(time_ms: int) -> datetime:
    return _EPOCH + time_ms * _MILLISECOND


def to_ms(moment: datetime) -> int:
    """Round up, so that an item is never due before the time it was given."""
    return -((_EPOCH - moment) // _MILLISECOND)


def seconds(duration: float | timedelta | str) -> float:
    """Read a duration: seconds, a timedelta, or text such as `30s`, `5m`, `2h`."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|)\s*", duration)
        if match is None:
            raise InvalidInput(f"`{duration[:40]}` is not a duration; write 30s, 5m, 2h or 7d")
        duration = float(match[1]) * _UNIT_SECONDS[match[2]]
    if not 0 <= duration <= MAX_DELAY_SECONDS:
        raise InvalidInput(f"a duration must be between 0 and 100 years, not {duration} s")
    return float(duration)


def utc_text(time_ms: int) -> str:
    """For a message to an operator."""
    return to_datetime(time_ms).strftime("%Y-%m-%d %H:%M:%S UTC")
