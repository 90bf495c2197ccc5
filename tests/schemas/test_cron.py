"""Cron expressions across clock changes, and those that are refused."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairlane import InvalidInput
from fairlane.schemas.cron import next_time_ms
from fairlane.schemas.schedules import Timing
from fairlane.schemas.times import to_datetime, to_ms
from tests.support.rig import Rig

NEW_YORK, LORD_HOWE = "America/New_York", "Australia/Lord_Howe"
CHANGES = [
    (NEW_YORK, "2025-03-09"),
    (NEW_YORK, "2025-11-02"),
    (LORD_HOWE, "2025-04-06"),  # back by half an hour
    (LORD_HOWE, "2025-10-05"),
    ("America/St_Johns", "2025-03-09"),  # a zone that is half an hour off
    ("America/St_Johns", "2025-11-02"),
    ("America/Havana", "2025-03-09"),  # it has no midnight that day
    ("America/Havana", "2025-11-02"),
]


def noon_before(zone, day):
    return datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone)) - timedelta(hours=12)


def ticks(cron, zone, day):
    """In a day and a half around the start of `day`."""
    start_ms = to_ms(noon_before(zone, day))
    return list(Timing(cron, zone, 0).between(start_ms, start_ms + 34 * 3_600_000))


@pytest.mark.parametrize(
    ("cron", "zone", "local"),
    [
        ("30 2 * * *", NEW_YORK, "2025-03-09T03:00-04:00"),
        ("30 1 * * *", NEW_YORK, "2025-03-09T01:30-05:00"),
        ("30 2 * * *", NEW_YORK, "2025-11-02T02:30-05:00"),
        ("30 1 * * *", NEW_YORK, "2025-11-02T01:30-04:00"),
        ("0,30 2 * * *", NEW_YORK, "2025-03-09T03:00-04:00"),
        ("15 2 * * *", LORD_HOWE, "2025-10-05T02:30+11:00"),
        ("45 1 * * *", LORD_HOWE, "2025-04-06T01:45+11:00"),
        ("@daily", "America/Havana", "2025-03-09T01:00-04:00"),
        ("0 9 * * SUN", "Asia/Kolkata", "2025-03-09T09:00+05:30"),
    ],
)
def test_a_fixed_time_runs_once_on_the_day_of_a_change(cron, zone, local):
    assert ticks(cron, zone, local[:10]) == [to_ms(datetime.fromisoformat(local))]


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_an_hourly_schedule_runs_every_real_hour(zone, day):
    gaps = [(b - a) // 60_000 for a, b in pairwise(ticks("0 * * * *", zone, day))]
    assert len(gaps) > 30
    # A change of half an hour moves minute 0 itself.
    assert [gap for gap in gaps if gap != 60] == ([90] if zone == LORD_HOWE else [])


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@pytest.mark.parametrize("hour", range(4))
def test_with_a_star_it_runs_whenever_the_clock_shows_a_match(zone, day, hour):
    start = noon_before(zone, day).astimezone(UTC)
    quarters = (start + timedelta(minutes=15 * n) for n in range(1, 34 * 4))
    shown = [to_ms(x) for x in quarters if x.astimezone(ZoneInfo(zone)).hour == hour]
    assert ticks(f"*/15 {hour} * * *", zone, day) == shown


@settings(max_examples=150)
@given(
    st.sampled_from(CHANGES),
    st.sampled_from(["30 1 * * *", "30 2 * * *", "45 0-3 * * *", "0 * * * *", "*/20 * * * *"]),
    st.integers(11 * 3_600_000, 16 * 3_600_000),
)
def test_the_next_time_is_the_same_from_wherever_the_search_starts(change, cron, later_ms):
    after_ms = to_ms(noon_before(*change)) + later_ms
    following = [each for each in ticks(cron, *change) if each > after_ms]
    found = next_time_ms(cron, change[0], after_ms)
    assert found == following[0] if following else to_datetime(found - after_ms).hour >= 12


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"cron": "0 0 30 2 *"}, "`cron`: `0 0 30 2 *` never fires"),
        ({"cron": "0 0 */31 * 1#5"}, "never fires"),
        ({"cron": "61 * * * *"}, "`cron`: `61 * * * *` has a bad minute"),
        ({"cron": "0 0 32 * *"}, "bad day-of-month"),
        ({"cron": "0 0 * 13 *"}, "bad month"),
        ({"cron": "0 9 * * FUN"}, "bad day-of-week"),
        ({"cron": "0 0 9 * * *"}, "needs five fields"),
        ({"cron": " "}, "needs five fields"),
        ({"cron": "@daily", "timezone": "Europe/Olso"}, "nearest known one is `Europe/Oslo`"),
        ({"cron": "@daily", "timezone": "Europe"}, "`timezone`: unknown time zone"),
        ({"cron": "@daily", "timezone": "localtime"}, "`timezone`: unknown time zone"),
        ({}, "needs `cron` or `every`"),
        ({"cron": "@daily", "every": 5}, "not both"),
        ({"every": 5, "timezone": "UTC"}, "`timezone` needs `cron`"),
        ({"every": 0.5}, "`every`"),
        ({"every": 5, "jitter": -1}, "`jitter`"),
        ({"every": 5, "overlap": "queue"}, "`overlap`"),
        ({"every": 5, "catch_up": "some"}, "`catch_up`"),
        ({"every": 5, "id": "é" * 116}, "`id` has at most 231 bytes"),
        ({"every": 5, "data": "x" * 16_384}, "`data` is 16386 bytes; the limit is 16384"),
    ],
)
def test_a_wrong_schedule_is_refused_by_name(fields, complaint):
    with pytest.raises(InvalidInput) as refusal:
        Rig().publish({"type": "schedule", "account": "acme", "function": "f", "id": "s"} | fields)
    assert complaint in str(refusal.value)
