"""An account that is set aside still counts in its tier's totals and its database's snapshots."""

import pytest

from fairlane.dequeue.maintenance.snapshots import snapshot_is_due
from fairlane.dequeue.scheduler import arrivals, resuming, sweeping
from fairlane.dequeue.scheduler.timers import fire
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.horizons import Horizon
from fairlane.fdb_layer.timers import TICK, Timer
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused
from tests.support.aside import aside, engine_of, last_key, put, raising, settle_down
from tests.support.defaults import lease_all, set_defaults
from tests.support.moving import HOUR, MovingRig


@pytest.fixture
def rig(engine):
    return MovingRig({"free": engine})


def set_aside(rig, monkeypatch):
    def concerns(state, created):
        return any(each.name.account == "bad" for each in created)

    raising(monkeypatch, arrivals, "_admit", concerns)
    rig.enqueue("bad", "poison", id="poison")
    settle_down(rig)
    assert aside(rig) == ["bad"]


def two_running(rig, monkeypatch, ttl):
    set_defaults(rig, tier="free", function="f", total_concurrency=3)
    rig.enqueue("bad", count=2)
    leases = lease_all(rig, ttl=ttl)
    set_aside(rig, monkeypatch)
    rig.enqueue("good", count=9)
    return leases


def started(rig):
    return len(lease_all(rig, ttl=HOUR, functions=["f"]))


def test_its_leases_count_towards_a_total_until_they_end_or_run_out(rig, monkeypatch):
    first, second = two_running(rig, monkeypatch, ttl=30)
    assert started(rig) == 1
    rig.settle([first])
    assert started(rig) == 1
    rig.settle([second], "extend", ttl=100)
    settle_down(rig, 60)
    assert started(rig) == 0
    rig.restart()
    settle_down(rig)
    settle_down(rig, 60)
    assert started(rig) == 0
    settle_down(rig, 60)
    assert started(rig) == 1


def test_a_total_is_right_once_it_has_resumed(rig, monkeypatch):
    leases = two_running(rig, monkeypatch, ttl=HOUR)
    count = started(rig)
    monkeypatch.undo()
    settle_down(rig, 60)
    assert aside(rig) == []
    rig.settle(leases)
    assert count + started(rig) == 3


def test_a_snapshot_has_the_events_that_are_kept(rig, monkeypatch):
    rig.enqueue("bad", id="cancelled")
    set_aside(rig, monkeypatch)
    rig.command("cancel", "bad", function="f", id="cancelled")
    rig.command("configure", "bad", concurrency=7)
    rig.command("configure", "bad", function="paused", paused=True)
    rig.enqueue("bad", "paused", id="held")
    for number in range(50):
        rig.enqueue("bad", id=str(number), data="x" * (200_000 if number < 6 else 1))
    rig.clock.advance(rig.backend.config.snapshot_interval.ms / 1000)
    settle_down(rig)
    assert snapshot_is_due(rig.databases["free"])
    cut = rig.trim("free")
    take_snapshot(rig.backend, "free")
    cut()
    monkeypatch.undo()
    rig.lose("free")
    rig.replay("free")
    first = lease_all(rig)
    assert len(first) == 7
    rig.settle(first)
    done = {each.id: each for each in first + rig.drain()}
    assert set(done) == {"poison", *map(str, range(50))}
    assert len(bytes(done["5"].data)) == 200_002


def test_no_snapshot_replaces_the_last_that_has_an_unreadable_row_whole(rig):
    rig.enqueue("bad", id="a")
    put(rig, last_key(rig, layout.RECORDS), b"\xc1")
    rig.restart()
    settle_down(rig)
    settle_down(rig, rig.backend.config.snapshot_interval.ms / 1000)
    assert not snapshot_is_due(rig.databases["free"])
    with pytest.raises(Refused, match="`bad` is set aside"):
        take_snapshot(rig.backend, "free")


def half_resumed(rig, monkeypatch):
    """It has a backlog of kept events, of which each round applies one."""
    monkeypatch.undo()
    monkeypatch.setattr(resuming, "_KEPT_AT_ONCE", 1)
    owner = rig.service.owners["free"]
    while not owner.state.resuming:
        rig.clock.advance(1)
        owner.step()
    return owner


def test_a_marker_is_not_swept_ahead_of_a_repeat_that_is_kept(rig, monkeypatch):
    rig.enqueue("bad", id="done")
    rig.drain()
    set_aside(rig, monkeypatch)
    for id in ("a", "b", "c", "done"):
        rig.enqueue("bad", id=id)
    rig.clock.advance(72 * HOUR)
    owner = half_resumed(rig, monkeypatch)
    owner.run(lambda state: sweeping.sweep(state, Horizon(), 0, 1_000))
    settle_down(rig)
    assert {each.id for each in rig.drain()} == {"poison", "a", "b", "c"}


def test_a_schedule_does_not_tick_ahead_of_its_removal_that_is_kept(rig, monkeypatch):
    rig.command("schedule", "bad", function="f", id="s", every=5)
    set_aside(rig, monkeypatch)
    for id in "abc":
        rig.enqueue("bad", id=id)
    rig.command("unschedule", "bad", function="f", id="s")
    owner = half_resumed(rig, monkeypatch)
    rows = engine_of(rig).read(lambda tx: tx.scan(layout.under(layout.TIMERS + TICK, 9)))
    owner.run(lambda state: fire(state, [Timer.at(key) for key, _ in rows]))
    settle_down(rig)
    assert {each.id for each in rig.drain()} == {"poison", "a", "b", "c"}


def test_a_step_of_the_clock_does_not_put_off_its_next_try(rig, monkeypatch):
    set_aside(rig, monkeypatch)
    monkeypatch.undo()
    rig.clock._now_ms -= 24 * HOUR * 1000
    settle_down(rig)
    settle_down(rig, 600)
    assert aside(rig) == []
