"""How long a runner waits for more records."""

import pytest

from fairlane.processors.runners.pacing import CALL_BYTES, CallTimes, fetch_pause


def after_calls(seconds, size, later=0):
    calls = CallTimes()
    for _ in range(100):
        calls.add(seconds, size, now=1)
    return calls.seconds(1 + later)


@pytest.mark.parametrize(
    ("seconds", "size", "flooded", "waits"),
    [
        (0.03, 5_000, False, True),
        (0.003, 5_000, False, False),
        (0.03, 500, False, False),
        (0.03, 5_000, True, False),
    ],
    ids=["slow stream", "quick stream", "slow trickle", "beside a flood"],
)
def test_a_lone_record_waits_only_in_a_slow_stream(seconds, size, flooded, waits):
    assert bool(fetch_pause([500], flooded, after_calls(seconds, size))) == waits


def test_a_full_call_waits_for_nothing():
    assert fetch_pause([CALL_BYTES], False, after_calls(0.1, CALL_BYTES)) == 0


def test_a_stream_that_has_ended_makes_nothing_wait():
    assert fetch_pause([500], False, after_calls(0.03, 5_000, later=1)) == 0


def test_calls_that_are_long_only_because_they_are_large_make_nothing_wait():
    assert fetch_pause([500], False, after_calls(0.03, 150_000)) == 0
