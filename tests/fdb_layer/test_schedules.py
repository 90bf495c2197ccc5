"""Schedules: each tick is one item, through changes, pauses, outages, moves and replays."""

import json
from zoneinfo import ZoneInfo

import pytest

from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.scheduler import ticks
from fairlane.dequeue.scheduler.timers import fire
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import TICK, Timer
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas import cron
from fairlane.schemas.times import to_datetime, to_ms
from tests.support.timed import DAY, Timed

UPHEAVALS = ["restart", "move", "rehome", "there and back", "replay", "snapshot", "takeover"]


@pytest.mark.parametrize("more", [{}, {"key": "k", "priority": 2, "data": "x" * 16_000}])
def test_a_tick_is_an_item_with_its_time_in_its_id(engine, more):
    rig = Timed({"free": engine})
    rig.schedule(cron="0 9 * * *", timezone="Asia/Kolkata", **{"data": [1]} | more)
    assert rig.ran(12_599.999) == []
    rig.advance(0.001)
    (lease,) = rig.drain()
    assert (lease.id, lease.due_at) == (rig.tick_id(12_600), to_datetime(rig.clock.now_ms()))
    assert (lease.key, json.loads(bytes(lease.data))) == (more.get("key"), more.get("data", [1]))
    assert rig.ran(DAY) == [DAY + 12_600]
    assert rig.operations.check().ok


def test_a_timer_that_is_fired_twice_makes_one_item(engine):
    rig = Timed({"free": engine})
    rig.schedule(every=10)
    timers = [Timer.at(key) for key, _ in rig.rows(layout.TIMERS)]
    rig.advance(10)
    for _ in range(2):
        rig.service.owners["free"].run(lambda state: fire(state, timers))
        rig.service.owners["free"].run(lambda state: ticks.make_ticks(state, timers))
    assert rig.ran() == [10]
    assert len(rig.rows(layout.TIMERS)) == 1


def test_setting_it_again_neither_adds_a_tick_nor_loses_one():
    rig = Timed()
    rig.schedule(every=10, data="old")
    assert rig.ran(10) == [10]
    rig.schedule(every=10, data="old")
    assert rig.ran() == []
    rig.advance(11)  # a tick is due, and the deploy's events are applied before it is made
    rig.publish(
        *[
            {"type": "schedule", "account": "acme", "function": "f", "id": "s"}
            | {"every": 10, "data": "new"}
        ]
        * 20
    )
    assert [(rig.second_of(x), bytes(x.data)) for x in rig.drain()] == [(20, b'"new"')]


def test_a_replaced_or_removed_schedule_makes_no_tick_by_its_old_rule():
    rig = Timed()
    rig.schedule(every=10)
    rig.advance(16)
    rig.schedule(every=15)
    assert rig.ran(29) == [30, 45]
    rig.advance(16)
    rig.unschedule()
    assert rig.ran(40) == []
    assert rig.next_wake_ms() is None
    rig.schedule(every=15)
    assert rig.ran(5) == [105]


def test_a_late_event_does_not_bring_back_a_removed_schedule():
    rig = Timed()
    rig.enqueue("acme", "other", delay=DAY)
    names = {"account": "acme", "function": "f", "id": "s"}
    rig.send("pro", {"type": "schedule", **names, "every": 10})  # it has to be forwarded
    rig.advance(1)
    rig.unschedule()
    assert rig.ran(30) == []
    assert rig.operations.schedules().schedules == []


def test_jitter_gives_each_schedule_a_steady_offset():
    rig = Timed()
    for number in range(20):
        rig.schedule(f"a{number}", every=100, jitter=50)
    offsets = []
    for turn in (1, 2):
        rig.advance(150 if turn == 1 else 100)
        leases = rig.drain()
        assert {rig.second_of(each) for each in leases} == {100 * turn}
        offsets.append({x.account: to_ms(x.due_at) - rig.start_ms - 100_000 * turn for x in leases})
    assert offsets[0] == offsets[1]
    assert len(set(offsets[0].values())) == 20
    assert 0 <= min(offsets[0].values()) < 20_000 < 30_000 < max(offsets[0].values()) < 50_000


@pytest.mark.parametrize(
    ("catch_up", "made"), [("latest", [1_200]), ("none", []), ("all", range(201, 1_201))]
)
@pytest.mark.parametrize("cause", ["outage", "pause"])
def test_catch_up_decides_on_missed_ticks(engine, catch_up, made, cause):
    rig = Timed({"free": engine})
    rig.schedule(cron="* * * * *", catch_up=catch_up)
    if cause == "pause":
        rig.command("configure", "acme", paused=True)
        assert rig.ran(600) == rig.ran(600) == []
        assert rig.operations.account("acme").queued == 0
        assert rig.next_wake_ms() is None
        rig.advance(1_180 * 60 + 5)
        rig.command("configure", "acme", paused=None)
    else:
        rig.advance(1_200 * 60 + 5)
    assert rig.ran() == [60 * minute for minute in made]
    assert rig.ran(55) == [1_201 * 60]


@pytest.mark.parametrize("catch_up", ["latest", "none"])
def test_a_wait_of_up_to_a_minute_loses_no_tick(catch_up):
    rig = Timed()
    rig.schedule(every=10, catch_up=catch_up)
    assert rig.ran(70) == [10, 20, 30, 40, 50, 60, 70]


@pytest.mark.parametrize(
    "scope", [{}, {"env": "default"}, {"function": "f"}, {"function": "f", "key": "k"}]
)
def test_a_timed_pause_at_any_level_leaves_only_the_latest_tick(scope, monkeypatch):
    monkeypatch.setattr(ticks, "_RESUMED_ROWS", 2)
    rig = Timed()
    for number in range(5):
        rig.schedule(id=f"s{number}", every=10, key="k")
    rig.command("configure", "acme", **scope, paused=True, duration=35)
    assert rig.ran(10) == rig.ran(24) == []
    assert rig.operations.check().ok
    assert {each.paused for each in rig.operations.schedules("acme").schedules} == {True}
    assert rig.ran(1) == [30] * 5
    assert rig.rows(layout.PAUSED_SCHEDULES) == []


@pytest.mark.parametrize("scope", [{"tier": "free"}, {"function": "f"}])
def test_a_schedule_notices_the_end_of_a_pause_that_it_inherits(scope):
    rig = Timed()
    rig.schedule(every=100)
    rig.publish({"type": "defaults", **scope, "paused": True})
    rig.pump()
    assert rig.ran(100) == rig.ran(100) == []
    rig.publish({"type": "defaults", **scope, "paused": None})
    rig.pump()
    assert rig.ran(30) == [200]


def test_a_schedule_that_is_removed_during_a_pause_leaves_nothing_to_run():
    rig = Timed()
    rig.schedule(every=10)
    rig.command("configure", "acme", paused=True, duration=30)
    assert rig.ran(20) == []
    rig.unschedule()
    assert rig.rows(layout.PAUSED_SCHEDULES) == []
    assert rig.ran(20) == []


def test_overlap_skips_ticks_while_the_last_is_waiting_or_running(engine):
    rig = Timed({"free": engine})
    rig.schedule(every=10, overlap="skip")
    for _ in range(2):
        rig.advance(10)
        rig.pump()
    leases = rig.lease(5, ttl=100)
    assert [rig.second_of(each) for each in leases] == [10]
    assert rig.ran(10) == []
    for second in (20, 30):
        why = rig.operations.explain("acme", "f", rig.tick_id(second))
        assert (why.state, why.reason, why.skipped_by) == ("skipped", "overlap", rig.tick_id(10))
    assert rig.service.skips["free", "overlap"] == 2
    rig.settle(leases, "fail", fatal=True)
    assert rig.ran(10) == [40]


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_each_tick_is_one_item_through_an_upheaval(upheaval):
    rig = Timed(dedupe_window=1)
    rig.schedule(every=1_010, data={"a": 1}, catch_up="all")
    rig.schedule(id="removed", every=1)
    rig.command("unschedule", "acme", function="f", id="removed")
    first = 1_010 - rig.start_ms // 1000 % 1_010
    assert rig.ran(first) == [first]
    rig.sweep()  # so that no marker can hide a tick that is made twice
    assert rig.rows(layout.RECORDS) == []
    rig.advance(10)
    rig.pump()
    rig.undergo(upheaval)
    rig.advance(2)
    assert [(rig.second_of(x), bytes(x.data)) for x in rig.drain()] == [
        (first + 1_010, b'{"a": 1}')
    ]
    assert rig.ran(1_010) == [first + 2_020]
    assert [each.id for each in rig.operations.schedules().schedules] == ["s"]
    assert rig.operations.check().ok


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_a_paused_schedule_resumes_after_an_upheaval(upheaval):
    rig = Timed()
    rig.schedule(every=100)
    rig.command("configure", "acme", paused=True)
    assert rig.ran(100) == []
    rig.undergo(upheaval)
    assert rig.ran(250) == []
    rig.command("configure", "acme", paused=None)
    assert rig.ran() == [300]


def test_a_replay_needs_only_the_snapshot_and_what_follows_it():
    rig = Timed()
    rig.schedule(every=10)
    assert rig.ran(10) == [10]
    ends = {
        (topic, number): end
        for topic, number, _, end in rig.backend.partitions("free", ["events", "outcomes"]).values()
    }
    take_snapshot(rig.backend, "free")
    for place, end in ends.items():
        rig.log.trim(*place, end)
    rig.undergo("replay")
    assert rig.ran(10) == [20]


def test_a_slow_move_holds_the_next_ticks_and_then_makes_each_once():
    rig = Timed()
    rig.schedule(every=10)
    rig.advance(10)
    rig.pump()
    leases = rig.lease(ttl=100)
    with rig.moving_slowly("pro"):
        rig.schedule(every=10)
        assert rig.ran(25) == []
        assert len(rig.operations.schedules("acme").schedules) == 1
        assert rig.operations.check().ok
    rig.reported([lease.token for lease in leases])
    assert rig.ran(1) + rig.ran(1) == [20, 30]


@pytest.mark.parametrize("catch_up", ["latest", "none"])
def test_a_long_move_is_no_outage(catch_up):
    rig = Timed()
    rig.schedule(every=100, catch_up=catch_up)
    with rig.moving_slowly("pro"):
        rig.enqueue("acme", delay=DAY)  # the new database learns of the move
        assert rig.ran(390) == []
    assert rig.ran(1) + rig.ran(1) == [100, 200, 300]
    assert rig.ran(278) == ([600] if catch_up == "latest" else [])


def test_a_crowd_of_ticks_that_takes_over_a_minute_is_no_outage(monkeypatch):
    monkeypatch.setattr(ticks, "_ROOM", 1)
    rig = Timed()
    for number in range(30):
        rig.schedule(f"a{number}", cron="@daily", catch_up="none")
    rig.advance(DAY)
    while rig.timers["free"].step():
        rig.advance(4)
    assert rig.ran() == [DAY] * 30


def test_one_transaction_searches_for_only_one_schedules_thousand_missed_ticks():
    rig = Timed()
    for number in range(3):
        rig.schedule(id=f"s{number}", cron="* * * * *", catch_up="all")
    rig.advance(DAY)
    rig.timers["free"].step()
    assert sum(x.last_tick is not None for x in rig.operations.schedules().schedules) == 1


@pytest.mark.parametrize("upheaval", ["restart", "move", "snapshot"])
def test_a_zone_that_this_host_lacks_holds_up_only_its_own_schedules(monkeypatch, caplog, upheaval):
    def zone(name):
        return ZoneInfo(name.replace("Oslo", "Unknown"))

    rig = Timed()
    rig.schedule(cron="@daily", timezone="Europe/Oslo")
    rig.schedule("other", cron="@daily")
    rig.advance(DAY)
    cron.next_time_ms.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(cron, "ZoneInfo", zone)
        rig.undergo(upheaval)
        assert [lease.account for lease in rig.drain()] == ["other"]
        assert [each.next_tick_at for each in rig.operations.schedules("acme").schedules] == [None]
        assert rig.operations.check().problems == []
    assert "`acme`" in caplog.text and "Europe/Unknown" in caplog.text
    rig.advance(60)
    assert [lease.account for lease in rig.drain()] == ["acme"]


def test_a_purge_spares_a_tick_that_jitter_makes_due_after_it():
    rig = Timed()
    rig.schedule(every=DAY, jitter=DAY)
    assert rig.ran(DAY + 1) == []
    rig.command("purge", "acme")
    assert rig.ran(DAY - 1) == [DAY]


def test_a_purged_tick_that_is_not_cleared_yet_is_no_overlap():
    rig = Timed()
    rig.schedule(every=10, overlap="skip")
    rig.advance(15)
    rig.pump()
    rig.publish({"type": "purge", "account": "acme"})
    rig.apply("free")
    rig.advance(5)
    timers = [Timer.at(key) for key, _ in rig.rows(layout.TIMERS + TICK)]
    rig.service.owners["free"].run(lambda state: fire(state, timers))
    assert rig.ran() == [20]


def test_many_large_schedules_move_and_tick_in_bounded_steps(engine):
    rig = Timed({"free": engine})
    event = {"type": "schedule", "account": "acme", "function": "f", "every": 10}
    rig.publish(*[event | {"id": f"s{n}", "data": "x" * 16_000} for n in range(120)])
    assert rig.ran(10) == [10] * 120
    take_snapshot(rig.backend, "free")
    rig.undergo("move")
    assert rig.rows(layout.SCHEDULES) == []
    assert rig.ran(10) == [20] * 120


def test_one_accounts_catching_up_does_not_hold_up_anothers_tick():
    rig = Timed()
    event = {"type": "schedule", "account": "acme", "function": "f", "every": 1, "catch_up": "all"}
    rig.publish(*[event | {"id": f"s{n}"} for n in range(150)])
    rig.schedule("small", every=3_600)
    rig.advance(3_600)
    TimerRunner(rig.service.owners["free"]).step()
    assert rig.operations.account("small").queued == 1
    assert rig.operations.account("acme").queued <= 500


def test_a_schedule_keeps_its_function_and_a_removed_one_leaves_nothing():
    rig = Timed(dedupe_window=1)
    rig.schedule(every=DAY)
    rig.sweep()
    assert rig.ran(DAY) == [DAY]
    rig.unschedule()
    rig.sweep()
    assert rig.rows(layout.SCHEDULES) == rig.rows(layout.NAMES) == rig.rows(layout.TIMERS) == []


def test_idle_schedules_are_not_read():
    rig = Timed()
    event = {"type": "schedule", "function": "f", "id": "s", "cron": "@daily"}
    rig.publish(*[event | {"account": f"a{number}"} for number in range(200)])
    rig.pump()
    stats = rig.engines["free"].stats
    rows, writes = stats.rows, stats.writes
    assert not rig.timers["free"].step()
    assert (stats.rows - rows, stats.writes - writes) == (1, 0)


def test_the_listing_has_the_last_and_next_tick_and_pages_over_removed_ones():
    rig = Timed()
    for number in range(6):
        rig.schedule(id=f"gone{number}", every=10)
        rig.command("unschedule", "acme", function="f", id=f"gone{number}")
    rig.enqueue("zenith", "g", tier="pro", delay=DAY)
    for account in ("acme", "zenith"):
        rig.schedule(account, every=10)
    rig.ran(25)
    (own,) = rig.operations.schedules("acme", limit=1).schedules
    assert (own.every, own.last_tick) == (10, rig.tick_id(20))
    assert [to_ms(x) - rig.start_ms for x in (own.last_tick_at, own.next_tick_at)] == [20e3, 30e3]
    first = rig.operations.schedules(limit=1)
    both = first.schedules + rig.operations.schedules(after=first.next).schedules
    assert sorted(each.account for each in both) == ["acme", "zenith"]


def test_the_audit_finds_and_repairs_a_schedule_with_no_timer():
    rig = Timed()
    rig.schedule(every=100)
    ((key, _),) = rig.rows(layout.TIMERS)
    rig.databases["free"].transact(lambda tx: tx.clear(key))
    assert [each.code for each in rig.operations.check().problems] == ["no_timer"]
    assert rig.operations.check(repair=True).ok
    assert rig.ran(100) == [100]
