"""Snapshots."""

from contextlib import suppress
from itertools import count

import pytest

from fairlane.dequeue.maintenance.snapshots import snapshot_is_due
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused, Unavailable
from tests.support.moving import HOUR, Killed, MovingRig, Switch, kill_points, once

DAY = 24 * HOUR


@pytest.fixture
def rig():
    return MovingRig()


def test_work_goes_on_between_the_pages_of_a_snapshot(rig):
    rig.enqueue("acme", count=60, id="i", data="x" * 100_000)
    ran, sent = [], count()

    def meanwhile(_):
        done, failed, _running = rig.lease(3, ttl=HOUR)
        rig.settle([done])
        rig.settle([failed], "fail", delay=1)
        ran.append(done.id)
        rig.enqueue("acme", id=f"new{next(sent)}")

    cut = rig.trim("free")
    take_snapshot(rig.backend, "free", meanwhile)
    cut()
    rig.lose("free")
    rig.replay("free")
    rig.advance(1)
    assert len(ran) > 5
    left = once("i", 60) | once("new", len(ran))
    assert rig.run_all() == {name: 1 for name in left if name not in ran}


def test_a_snapshot_counts_only_once_it_has_ended():
    for switch in kill_points(2):
        rig = MovingRig()
        rig.enqueue("acme", count=2, id="i", data="x" * 500_000)
        with suppress(Killed), rig.wired(switch):
            take_snapshot(rig.backend, "free")
        rig.lose("free")
        rig.replay("free")
        assert rig.run_all() == once("i", 2)


def test_a_snapshot_of_a_database_that_is_rebuilt_meanwhile_is_refused(rig):
    rig.enqueue("acme", count=3, id="i", data="x" * 500_000)

    def rebuild(_):
        rig.lose("free")
        rig.replay("free")

    with pytest.raises(Refused, match="rebuilt during the snapshot"):
        take_snapshot(rig.backend, "free", rebuild)


def test_a_snapshot_that_spans_a_replay_of_some_accounts_loses_none_of_the_others(rig, monkeypatch):
    for account in ("acme", "globex"):
        rig.enqueue(account, id=account)
    rig.lose("free")
    monkeypatch.setattr(
        "fairlane.processors.replay.snapshot.reconcile",
        lambda *_: rig.replay("free", accounts=["acme"]),
    )
    with pytest.raises(Unavailable):
        take_snapshot(rig.backend, "free")
    rig.replay("free")
    assert rig.run_all() == {"acme": 1, "globex": 1}


def test_events_that_were_held_survive_in_a_snapshot(rig):
    rig.engines["free"].down = True
    rig.send("pro", {"account": "new", "function": "f", "id": "held"})
    rig.pump()
    cut = rig.trim("pro")
    take_snapshot(rig.backend, "pro")
    cut()
    rig.lose("pro")
    rig.engines["free"].down = False
    rig.replay("pro")
    assert rig.run_all() == {"held": 1}


@pytest.mark.parametrize(
    ("settings", "interval"),
    [
        ({}, DAY),
        ({"snapshot_interval": "1h"}, HOUR),
        ({"log": {"path": "log", "retention": "6h"}}, 2 * HOUR),
    ],
)
def test_snapshots_fall_due_well_inside_retention(settings, interval):
    rig = MovingRig(**settings)
    for _ in range(2):
        rig.clock.advance(interval - 1)
        assert not snapshot_is_due(rig.databases["free"])
        rig.clock.advance(1)
        assert snapshot_is_due(rig.databases["free"])
        take_snapshot(rig.backend, "free")


def test_a_snapshot_that_was_cut_off_is_soon_due_again(rig):
    with pytest.raises(Killed), rig.wired(Switch(2)):
        take_snapshot(rig.backend, "free")
    rig.clock.advance(600)
    assert snapshot_is_due(rig.databases["free"])
