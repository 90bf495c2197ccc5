"""The merge of a schedule's events and progress, in any order and with repeats."""

from functools import reduce
from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from fairlane.schemas.events import Schedule, Unschedule
from fairlane.schemas.schedules import Progress, ScheduleState, Timing

NAMES = {"account": "acme", "function": "f", "id": "s"}
EVENTS = [
    Unschedule(**NAMES),
    Schedule(**NAMES, every=60),
    Schedule(**NAMES, every=60, data=Raw(b"2"), jitter=5),
    Schedule(**NAMES, cron="* * * * *"),
]
times = st.integers(0, 9)


@st.composite
def histories(draw):
    """States in the log's order, then progress; and the same shuffled, with repeats."""
    events = draw(st.lists(st.sampled_from(EVENTS), min_size=1, max_size=6))
    states = [
        ScheduleState.by(event, (60_000 * n).to_bytes(6) * 2) for n, event in enumerate(events, 1)
    ]
    progress = draw(st.lists(st.builds(Progress, times, times, times), max_size=2))
    states += [ScheduleState("s", progress=each) for each in progress]
    repeats = draw(st.lists(st.sampled_from(states), max_size=3))
    return states, draw(st.permutations(states + repeats))


def merged(states):
    return reduce(ScheduleState.merge, states)


def unbroken(states):
    """The last events that share a timing, the latest first."""
    events = [each for each in reversed(states) if each.stamp]
    return list(takewhile(lambda each: each.timing == events[0].timing, events))


@given(histories())
def test_in_the_logs_order_ticks_count_from_the_first_event_with_their_timing(history):
    states, _ = history
    run, state = unbroken(states), merged(states)
    assert (state.rule, state.since) == (run[0].rule, run[-1].stamp)
    assert state.progress.done_ms == max(each.progress.done_ms for each in states)


@settings(max_examples=300)
@given(histories(), st.integers(1, 8))
def test_order_repetition_and_grouping_change_nothing(history, cut):
    states, shuffled = history
    expected = merged(states)
    state = merged([merged(part) for part in (shuffled[:cut], shuffled[cut:]) if part])
    assert state.merge(state) == state
    if state.rule is None:
        assert (state.stamp, state.progress) == (expected.stamp, expected.progress)
        return
    assert state == expected


def test_a_merge_that_forgets_a_change_of_timing_is_caught(monkeypatch):
    merge = ScheduleState.merge
    monkeypatch.setattr(ScheduleState, "merge", lambda a, b: replace(merge(a, b), changed=b""))
    with pytest.raises((AssertionError, ExceptionGroup)):
        test_order_repetition_and_grouping_change_nothing()


@given(
    st.sampled_from([Timing(None, None, 1_500), Timing("*/7 3,4 * * *", "UTC", 0)]),
    st.integers(0, 10**6),
    st.integers(0, 300),
    st.integers(1, 30),
)
def test_the_last_ticks_of_a_span_are_found(timing, after_ms, length, count):
    until_ms = after_ms + length * (timing.every_ms or 3_000_000)
    every = list(timing.between(after_ms, until_ms))
    assert timing.last_between(after_ms, until_ms, count) == every[-count:]
