"""The throttle's arithmetic."""

from bisect import bisect_right

from hypothesis import given, settings
from hypothesis import strategies as st

from fairlane.schemas.fields import Throttle
from fairlane.schemas.settings import next_start_ms, refilled_ms, spend, starts_allowed

START_MS = 1_800_000_000_000

throttles = st.builds(
    Throttle,
    limit=st.one_of(st.integers(1, 50), st.sampled_from([1_000, 10**6, 10**9])),
    period=st.sampled_from([0.001, 0.007, 0.1, 1, 60, 86_400, 366 * 86_400]),
    burst=st.one_of(st.integers(1, 20), st.just(10**9)),
)
quick = settings(max_examples=200, derandomize=True, deadline=None)


@quick
@given(throttles, st.lists(st.tuples(st.floats(0, 0.3), st.integers(1, 10**9)), max_size=60))
def test_no_window_has_more_than_limit_plus_burst(throttle, requests):
    period_ms = round(throttle.period * 1000)
    now_ms, bucket, times, counts = START_MS, None, [], []
    for gap, wanted in requests:
        now_ms += round(gap * period_ms)
        if count := min(wanted, starts_allowed(throttle, bucket, now_ms)):
            bucket = spend(throttle, bucket, now_ms, count)
            times.append(now_ms)
            counts.append(count)
    for place, time_ms in enumerate(times):
        within = counts[place : bisect_right(times, time_ms + period_ms)]
        assert sum(within) <= throttle.limit + throttle.burst


@quick
@given(throttles, st.lists(st.integers(0, 80), min_size=1, max_size=30))
def test_the_next_start_is_neither_early_nor_late(throttle, delays):
    now_ms, bucket = START_MS, None
    for delay_ms in delays:
        count = starts_allowed(throttle, bucket, now_ms)
        assert 1 <= count <= throttle.burst
        bucket = spend(throttle, bucket, now_ms, count)
        assert starts_allowed(throttle, bucket, now_ms) == 0
        next_ms = next_start_ms(throttle, bucket)
        assert next_ms > now_ms
        assert starts_allowed(throttle, bucket, next_ms) >= 1
        # With a burst of a billion, floats are exact to about a millionth of a token.
        margin_ms = 2 + int(1e-6 * throttle.period * 1000 / throttle.limit)
        assert starts_allowed(throttle, bucket, next_ms - margin_ms) == 0
        full_ms = refilled_ms(throttle, bucket) + margin_ms
        assert starts_allowed(throttle, bucket, full_ms) == throttle.burst
        now_ms = next_ms + delay_ms


@quick
@given(st.integers(1, 100), st.lists(st.integers(0, 8), min_size=1, max_size=10))
def test_a_start_that_is_a_little_late_costs_no_rate(limit, delays):
    throttle, now_ms, bucket = Throttle(limit), START_MS, None
    for number in range(3 * limit):
        bucket = spend(throttle, bucket, now_ms, 1)
        now_ms = next_start_ms(throttle, bucket) + delays[number % len(delays)]
    assert now_ms - START_MS <= 3_010


@quick
@given(throttles, st.integers(1, 10_000))
def test_a_slow_clock_earns_no_tokens(throttle, behind_ms):
    bucket = spend(throttle, None, START_MS, throttle.burst - 1)
    bucket = spend(throttle, bucket, START_MS - behind_ms, 1)
    assert starts_allowed(throttle, bucket, START_MS) == 0


def test_a_new_rate_holds_at_once():
    bucket = spend(Throttle(1, 3_600, 100), None, START_MS, 100)
    assert next_start_ms(Throttle(10), bucket) == START_MS + 100
