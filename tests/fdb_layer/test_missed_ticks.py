"""Ticks that are missed, held back or lost with their database, and the record of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairlane._metrics import Metrics
from fairlane.dequeue.scheduler.schedules import merge_schedules
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_schedule
from fairlane.schemas import cron
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Schedule
from fairlane.schemas.messages import Part
from fairlane.schemas.records import FunctionName
from fairlane.schemas.schedules import ScheduleState, Timing
from fairlane.schemas.stamps import STAMP_BYTES
from tests.support.timed import DAY, Timed

NAME = FunctionName("acme", "default", "f")


def listed(rig):
    (schedule,) = rig.operations.schedules("acme").schedules
    return schedule


@pytest.mark.parametrize("timing", [{"every": 60}, {"cron": "* * * * *"}])
@pytest.mark.parametrize(("catch_up", "made"), [("latest", 1), ("none", 0), ("all", 1_000)])
def test_each_tick_is_either_made_or_counted(timing, catch_up, made):
    rig = Timed()
    metrics = Metrics(rig.backend)
    metrics.watch(rig.service)
    rig.schedule(**timing, catch_up=catch_up)
    assert (len(rig.ran(60)), listed(rig).missed) == (1, 0)
    assert len(rig.ran(DAY)) == made
    counted = metrics.registry.get_sample_value("fairlane_missed_ticks_total", {"database": "free"})
    assert listed(rig).missed == counted == 1_440 - made


@pytest.mark.parametrize("upheaval", ["move", "replay", "snapshot"])
def test_the_count_outlasts_an_upheaval(upheaval):
    rig = Timed()
    rig.schedule(every=100)
    rig.ran(500)
    rig.undergo(upheaval)
    rig.ran(300)
    assert listed(rig).missed == 4 + 2


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(["*/20 * * * *", "30 2 * * *", "0,45 1-3 * * SUN", "*/30 2 * * *", "@daily"]),
    st.sampled_from(["UTC", "Europe/Oslo", "Australia/Lord_Howe", "America/Santiago"]),
    st.sampled_from([1_774_600_000, 1_775_200_000, 1_788_500_000, 1_791_000_000, 1_792_750_000]),
    st.integers(0, 200_000_000),
    st.integers(0, 300_000_000),
)
def test_ticks_are_counted_exactly_across_changes_of_the_clock(rule, zone, second, start, length):
    timing, after_ms = Timing(rule, zone, 0), second * 1000 + start
    every = list(timing.between(after_ms, after_ms + length))
    assert timing.count(after_ms, after_ms + length) == len(every)


@pytest.mark.parametrize("missed", [5, 250])
def test_of_ticks_that_may_not_overlap_the_newest_runs(missed):
    rig = Timed()
    rig.schedule(every=100, catch_up="all", overlap="skip")
    assert rig.ran(100 * missed) == [100 * missed]
    why = rig.operations.explain("acme", "f", rig.tick_id(100))
    assert (why.reason, why.skipped_by) == ("overlap", rig.tick_id(100 * missed))
    assert rig.service.skips["free", "overlap"] == missed - 1


@pytest.mark.parametrize("catch_up", ["latest", "all"])
@pytest.mark.parametrize("upheaval", ["restart", "move", "replay"])
def test_a_full_account_holds_its_ticks_until_it_has_room(engine, catch_up, upheaval):
    rig = Timed({"free": engine})
    rig.command("configure", "acme", max_queued=3)
    rig.schedule(every=10, catch_up=catch_up)
    for _ in range(10):
        rig.advance(10)
        rig.pump()
    rig.undergo(upheaval)
    rig.pump()
    assert rig.operations.account("acme").queued == 3
    assert "max_queued" in listed(rig).problem
    assert rig.next_wake_ms() is None
    assert rig.operations.check().ok
    ran = []
    for _ in range(5):
        ran += rig.ran(1)
        assert rig.operations.account("acme").queued <= 3
    assert ran == ([10, 20, 30, 100] if catch_up == "latest" else list(range(10, 101, 10)))
    assert (listed(rig).missed, listed(rig).problem) == (10 - len(ran), None)


def test_schedules_that_are_due_together_share_the_room_in_turn():
    rig = Timed()
    rig.command("configure", "acme", max_queued=2)
    for number in range(6):
        rig.schedule(id=f"s{number}", every=1)
    ran = set()
    for _ in range(8):
        rig.advance(1)
        rig.pump()
        leases = rig.lease(10)
        assert len(leases) <= 2
        rig.settle(leases)
        ran |= {each.id[:2] for each in leases}
    assert len(ran) == 6


def test_a_replay_keeps_a_schedule_whose_zone_its_host_lacks(monkeypatch):
    rig = Timed()
    rig.schedule(cron="@daily", timezone="Europe/Oslo")
    cron.next_time_ms.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(cron, "_zones", frozenset)
        rig.undergo("replay")
        assert "Europe/Oslo" in listed(rig).problem
        assert rig.ran(100) == []
    assert len(rig.ran(after=DAY)) == 1


@pytest.mark.parametrize("zone", ["Europe/Olso", "Europe", "../x", "localtime"])
def test_producers_refuse_a_wrong_zone_and_one_in_the_log_is_reported(zone):
    rig = Timed()
    event = {"type": "schedule", "account": "acme", "function": "f", "id": "s"}
    event |= {"cron": "@daily", "timezone": zone}
    with pytest.raises(InvalidInput, match="`timezone`"):
        rig.publish(event)
    rig.send("free", event, "acme")
    assert rig.ran() == rig.ran(2 * DAY) == []
    assert zone in listed(rig).problem


CHANGES = {"unschedule": {}, "schedule": {"every": 1_000}}


@pytest.mark.parametrize("then", ["restart", "move", "replay", "snapshot"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tick_that_had_not_reached_the_log_outlasts_the_change_of_its_schedule(change, then):
    rig = Timed()
    rig.schedule(every=10, data="old")
    assert rig.ran(10) == [10]
    rig.advance(11)
    assert rig.timers["free"].step()
    rig.publish({"type": change, "account": "acme", "function": "f", "id": "s"} | CHANGES[change])
    rig.undergo("replay")
    rig.undergo(then)
    assert [x.every for x in rig.operations.schedules().schedules] == [*CHANGES[change].values()]
    rig.advance(20)
    assert [(rig.second_of(x), bytes(x.data)) for x in rig.drain()] == [(20, b'"old"')]
    assert len(rig.rows(layout.SCHEDULES)) == (then != "move")
    assert rig.operations.check().ok


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_makes_no_tick_that_a_change_had_called_off(change):
    rig = Timed()
    rig.schedule(every=10)
    rig.advance(11)
    rig.command(change, "acme", function="f", id="s", **CHANGES[change])
    rig.undergo("replay")
    assert rig.ran(5) == []


def test_nor_does_it_when_it_meets_a_later_change_first():
    rig = Timed()
    rig.schedule(every=10)
    rig.advance(1)
    rig.send("pro", {"type": "unschedule", "account": "acme", "function": "f", "id": "s"})
    rig.pump()
    rig.advance(30)
    rig.unschedule()
    rule = ScheduleState.by(Schedule(account="acme", function="f", id="s", every=10), stamp(rig, 0))
    removal = ScheduleState("s", stamp(rig, 31), None, stamp(rig, 31))
    ((key, value),) = rig.rows(layout.SCHEDULES)
    progress = decode_schedule(value).progress
    rig.databases["free"].transact(lambda tx: tx.clear(key))
    part = Part(NAME, schedules=[ScheduleState("s", progress=progress), rule, removal])
    rig.service.owners["free"].run(lambda state: merge_schedules(state, [part], replaying=True))
    assert rig.ran() == []


def stamp(rig, second):
    return (rig.start_ms + 1000 * second).to_bytes(6).ljust(STAMP_BYTES, b"\0")
