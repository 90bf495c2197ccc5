"""Moves, erases, snapshots and replays while events wait among the arrivals."""

import pytest

from fairlane.dequeue import owner
from fairlane.dequeue.maintenance.horizon import HorizonSearch
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.meta import read_cursors
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.replay.survey import survey
from fairlane.schemas.leases import LeaseRequest
from tests.processors.test_older_copy import copy_database
from tests.support.moving import HOUR, MovingRig, once


@pytest.fixture
def rig():
    return MovingRig()


def hand_over(rig, *ids, **fields):
    """Have the processor store events, and run no round."""
    rig.publish(*({"account": "acme", "function": "f", "id": each, **fields} for each in ids))
    rig.apply("free")


def step_without_rounds(rig, database, steps=10):
    for _ in range(steps):
        for name in rig.databases:
            rig.apply(name)
            if name != database:
                rig.service.catch_up(name)
            rig.movers[name].step()
            rig.relays[name].drain()


def logged(rig):
    return survey(rig.backend, "free", lambda *_: None).progress


def cursors(rig):
    return rig.engines["free"].read(read_cursors)


@pytest.mark.parametrize("state", ["owner", "preparing"])
def test_a_move_takes_along_what_the_source_has_yet_to_apply(rig, state):
    rig.enqueue("acme", count=2, id="i")
    rig.ask_move("pro")
    if state == "preparing":
        rig.step_to("free", "preparing")
    hand_over(rig, "i2")
    hand_over(rig, "other", function="g")
    hand_over(rig, "i0", type="cancel")
    step_without_rounds(rig, "free")
    rig.finish()
    assert rig.contents("free") == {}
    assert rig.run_all() == {"i1": 1, "i2": 1, "other": 1}


def test_a_move_ends_only_once_the_destination_has_applied_it(rig):
    rig.enqueue("acme", count=3, id="i")
    rig.ask_move("pro")
    step_without_rounds(rig, "pro", 30)
    assert (rig.home("free").state, rig.home("pro").state) == ("gone", "catching_up")
    rig.finish()
    assert rig.run_all() == once("i", 3)


def test_a_repeat_that_lands_before_its_marker_is_applied_does_not_run(rig):
    rig.enqueue("acme", count=2, id="i")
    rig.settle(rig.lease())
    rig.ask_move("pro")
    step_without_rounds(rig, "pro", 30)
    hand_over(rig, "i0", "i1")
    step_without_rounds(rig, "pro", 2)
    assert rig.run_all() == {"i1": 1}
    rig.finish()


def test_an_ordered_key_waits_for_all_of_a_batch_that_takes_several_rounds(monkeypatch):
    monkeypatch.setattr(owner, "_ROUND_BYTES", 0)
    rig = MovingRig()
    rig.command("configure", "acme", function="f", ordered=True)
    rig.enqueue("acme", id="first", key="k")
    rig.settle(rig.lease(), "fail", delay=HOUR)
    rig.enqueue("acme", count=900, key="k")
    rig.ask_move("pro")
    step_without_rounds(rig, "pro", 30)
    while rig.service.owners["pro"].step():
        assert rig.service.lease(LeaseRequest("e1", 10)).leases == []
    rig.finish()
    rig.advance(HOUR)
    assert [lease.id for lease in rig.lease(10)] == ["first"]


def test_a_mover_goes_on_with_a_database_that_was_rebuilt_behind_its_back(rig):
    for number in range(30):
        rig.enqueue("acme", id=f"i{number}")
    job = rig.lease(ttl=HOUR)
    with rig.moving_slowly("pro"):
        mover = rig.movers["free"]
    rig.lose("free")
    rig.replay("free")
    rig.movers["free"] = mover
    rig.finish()
    assert rig.settle(job) == ["lost"]
    assert rig.run_all() == once("i", 30)


def test_an_erase_removes_what_had_yet_to_be_applied(rig):
    rig.enqueue("acme")
    hand_over(rig, "late", function="g", data="secret")
    rig.publish({"type": "erase", "account": "acme"})
    step_without_rounds(rig, "free")
    rig.service.scan()
    assert rig.lease(10) == []
    rig.finish()
    assert [key for key, value in rig.rows("free").items() if b"acme" in value] == []
    assert rig.contents("free") == {}


def restore_from_snapshot(rig, database):
    cut = rig.trim(database)
    take_snapshot(rig.backend, database)
    cut()
    rig.lose(database)
    rig.replay(database)


def test_a_snapshot_has_items_wherever_they_wait(rig):
    rig.enqueue("acme", count=2, id="filed")
    rig.file_pending()
    rig.lease()
    rig.enqueue("acme", id="pending")
    hand_over(rig, "arriving", function="g")
    restore_from_snapshot(rig, "free")
    assert rig.run_all() == once("filed", 2) | {"pending": 1, "arriving": 1}


def test_a_snapshot_has_a_held_event_that_is_released_as_it_begins(rig, monkeypatch):
    rig.enqueue("old", tier="pro", id="old")
    rig.engines["free"].down = True
    rig.send("pro", {"account": "new", "function": "f", "id": "held", "tier": "pro"})
    rig.pump()
    rig.engines["free"].down = False
    rig.clock.advance(60)

    def release(_):
        rig.apply("pro")
        assert not any(key.startswith(layout.HELD) for key in rig.rows("pro"))
        return []

    monkeypatch.setattr("fairlane.fdb_layer.export.all_erasures", release)
    restore_from_snapshot(rig, "pro")
    assert rig.run_all() == {"old": 1, "held": 1}


def test_a_checkpoint_follows_the_owner_even_if_that_never_catches_up(rig):
    rig.enqueue("acme")
    for number in range(3):
        applied = cursors(rig)
        hand_over(rig, f"i{number}")
        for _ in range(2):
            rig.relays["free"].drain()
            assert max(logged(rig).values()) <= max(applied.values())
        rig.service.catch_up("free")
        applied = cursors(rig)
        hand_over(rig, f"j{number}")
        rig.relays["free"].drain()
        assert logged(rig) == applied
        rig.pump()
        assert logged(rig) == cursors(rig)


def test_a_replay_keeps_an_item_that_follows_a_cancel_which_was_never_applied(rig):
    """The replay reads `events` before `bulk`, and so the second enqueue before the cancel."""
    rig.enqueue("acme", id="job", data=1, delay=100 * HOUR)
    rig.publish({"type": "cancel", "account": "acme", "function": "f", "id": "job"}, bulk=True)
    rig.apply("free")
    rig.clock.advance(48 * HOUR)
    hand_over(rig, "job", data=2)
    rig.relays["free"].drain()
    rig.lose("free")
    rig.replay("free")
    assert [bytes(lease.data) for lease in rig.drain()] == [b"2"]


def test_the_horizon_waits_until_the_log_shows_its_events_as_applied(rig):
    rig.enqueue("acme")
    hand_over(rig, "late")
    search = HorizonSearch(rig.backend, rig.databases["pro"]).run()
    assert [next(search) for _ in range(20)][-1] is False
    rig.service.catch_up("free")
    applied = cursors(rig)
    list(search)
    assert logged(rig) == applied


def test_an_older_copy_does_not_run_again_what_it_had_in_arrivals_and_rosters(rig):
    rig.enqueue("acme", id="running")
    job = rig.lease()
    rig.enqueue("acme", id="pending")
    hand_over(rig, "arriving")
    hand_over(rig, "unfinished", delay=HOUR)
    put_back = copy_database(rig)
    rig.settle(job)
    assert rig.run_all() == {"pending": 1, "arriving": 1}
    put_back()
    assert rig.lease(10) == []
    for _ in range(20):
        rig.wait(5)
    rig.advance(HOUR)
    assert rig.run_all() == {"unfinished": 1}
    rig.finish()


def test_a_takeover_has_what_the_source_had_yet_to_apply(rig):
    rig.enqueue("acme", count=2, id="i")
    hand_over(rig, "i2")
    hand_over(rig, "i0", type="cancel")
    rig.replay("pro", source="free")
    rig.finish()
    assert rig.contents("free") == {}
    assert rig.run_all() == {"i1": 1, "i2": 1}
