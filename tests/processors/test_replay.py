"""Rebuilding a database in place from its topics."""

from contextlib import suppress

import pytest

from fairlane.processors.prepare import prepare
from fairlane.processors.replay.rebuild import ReplayReport
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import InvalidInput, Refused
from tests.support.moving import HOUR, Killed, MovingRig, kill_points, once, rig_on


@pytest.fixture
def rig():
    return MovingRig()


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
@pytest.mark.parametrize("log", ["whole", "trimmed"])
@pytest.mark.parametrize("database", ["pro", "free"], ids=["plain", "metadata"])
def test_replay_restores_exactly_what_was_there(kind, log, database, request):
    with rig_on(kind, request) as rig:
        rig.furnish(tier=database)
        if log == "trimmed":
            cut = rig.trim(database)
            take_snapshot(rig.backend, database)
            cut()
        before, shard = rig.contents(database), rig.place()
        rig.lose(database)
        report = rig.replay(database)
        assert (report.accounts, report.snapshot_ms is not None) == (1, log == "trimmed")
        rig.pump()
        assert (rig.contents(database), rig.place()) == (before, shard)
        rows = rig.rows(database)
        assert rig.replay(database) == ReplayReport()
        assert rig.rows(database) == rows
        rig.expect_furnished(throttle_state=log == "trimmed")


def test_a_database_can_be_lost_again_and_again(rig):
    rig.furnish(large="x")
    before = rig.contents("free")
    for _ in range(3):
        rig.lose("free")
        rig.replay("free")
        rig.pump()
        assert rig.contents("free") == before


def test_only_work_whose_outcome_had_not_reached_the_log_runs_again(rig):
    rig.enqueue("acme", count=4, id="i")
    logged, unlogged, running = rig.lease(3)
    rig.settle([logged])
    rig.pump()
    rig.settle([unlogged])
    rig.lose("free")
    rig.send("free", {"account": "acme", "function": "f", "id": "meanwhile"})
    rig.replay("free")
    assert rig.settle([running]) == ["lost"]
    assert rig.run_all() == {"i1": 1, "i2": 1, "i3": 1, "meanwhile": 1}


def test_items_without_ids_keep_their_identity(rig):
    for _ in range(3):
        rig.send("free", [{"account": "acme", "function": "f"}] * 2)
        rig.advance(1)
    rig.pump()
    done = rig.lease(3)
    rig.settle(done)
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    left = rig.run_all()
    assert len(left) == 3
    assert not left.keys() & {lease.id for lease in done}


@pytest.mark.parametrize("snapshot", ["none", "before the cancel", "after it"])
@pytest.mark.parametrize("days", [0, 3])
def test_a_cancelled_item_never_runs_after_a_restart_and_a_replay(rig, snapshot, days):
    """Scenario 9."""
    rig.enqueue("acme", count=2, id="i", delay=HOUR)
    if snapshot == "before the cancel":
        take_snapshot(rig.backend, "free")
    rig.command("cancel", "acme", function="f", id="i0")
    if snapshot == "after it":
        take_snapshot(rig.backend, "free")
    rig.restart()
    rig.advance(days * 24 * HOUR)
    rig.lose("free")
    rig.replay("free")
    rig.advance(HOUR)
    assert rig.run_all() == {"i1": 1}


def test_an_id_used_again_after_its_window_comes_back_with_its_new_payload(rig):
    rig.enqueue("acme", id="i", data=1)
    rig.drain()
    rig.advance(25 * HOUR)
    rig.enqueue("acme", id="i", data=2)
    rig.enqueue("acme", id="i", data=3)
    rig.lose("free")
    rig.replay("free")
    assert [bytes(lease.data) for lease in rig.drain()] == [b"2"]


def test_redrives_and_discards_are_not_applied_twice(rig):
    rig.enqueue("acme", count=3, id="i")
    rig.settle(rig.lease(3), "fail", fatal=True)
    for verdict, name in (("redrive", "i0"), ("discard", "i1"), ("redrive", "i2")):
        rig.advance(1)
        rig.command(verdict, "acme", function="f", id=name)
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"i2": 1}
    assert [letter.id for letter in rig.operations.dead().dead] == ["i0"]


@pytest.mark.parametrize("lane", ["events", "bulk", "moves", "outcomes"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_log_that_no_longer_covers_the_state_is_refused_by_name(rig, lane, snapshot):
    if snapshot:
        take_snapshot(rig.backend, "pro")
    rig.enqueue("acme")
    rig.move("pro")
    for bulk in (False, True):
        rig.send("pro", {"account": "acme", "function": "f"}, lane="bulk" if bulk else "events")
    rig.pump()
    rig.trim("pro", [lane])()
    rig.lose("pro")
    with pytest.raises(Refused, match=f"no longer covers database `pro`.* `{lane}` topic"):
        rig.replay("pro")
    assert rig.rows("pro") == {}


def test_init_does_not_pass_a_lost_database_off_as_new(rig):
    rig.enqueue("acme")
    rig.lose("free")
    with pytest.raises(Refused, match="fairlane replay --into free"):
        prepare(rig.backend)


def test_some_accounts_can_be_restored_first(rig):
    for account in ("urgent", "other"):
        rig.enqueue(account, count=2, id=account)
    rig.lose("free")
    with pytest.raises(InvalidInput, match="no account `typo`"):
        rig.replay("free", accounts=["typo"])
    assert rig.replay("free", accounts=["urgent"]).accounts == 1
    rig.enqueue("other", count=3, id="other")
    rig.command("cancel", "other", function="f", id="other0")
    assert rig.run_all() == once("urgent", 2)
    with pytest.raises(Refused, match="`other` has not been restored"):
        take_snapshot(rig.backend, "free")
    assert rig.replay("free").accounts == 1
    assert rig.run_all() == {"other1": 1, "other2": 1}
    rig.finish()


def test_a_replay_killed_at_any_point_leases_nothing_and_goes_on():
    for switch in kill_points(2):
        rig = MovingRig()
        rig.enqueue("acme", count=3, id="i")
        take_snapshot(rig.backend, "free")
        rig.settle(rig.lease())
        rig.enqueue("acme", id="i3")
        before = rig.contents("free")
        rig.lose("free")
        with suppress(Killed), rig.wired(switch):
            rig.replay("free")
        rig.pump()
        assert rig.contents("free") == before or rig.lease() == []
        rig.replay("free")
        assert rig.run_all() == {"i1": 1, "i2": 1, "i3": 1}
        rig.finish()


def test_a_resumed_replay_does_not_start_again(rig):
    rig.enqueue("acme", count=12, id="i", data="x" * 300_000)
    rig.lose("free")

    def stop_in_the_events(phase, done, total):
        if phase == "events":
            assert done < total
            raise Killed

    with pytest.raises(Killed):
        rig.replay("free", progress=stop_in_the_events)
    assert 0 < rig.replay("free").records < 12
    assert rig.run_all() == once("i", 12)


def test_the_metadata_is_rebuilt_with_assignments_that_had_not_reached_its_log(rig):
    rig.publish({"account": "acme", "function": "f", "id": "i", "tier": "pro"})
    rig.apply("pro")
    shard = rig.place()
    rig.lose("free")
    rig.replay("free")
    assert rig.place() == shard


def test_both_databases_can_be_lost_and_the_metadatas_comes_first(rig):
    rig.publish({"account": "acme", "function": "f", "id": "i", "tier": "pro"})
    rig.apply("pro")
    rig.relays["pro"].drain()
    shard = rig.place()
    rig.lose("free")
    rig.lose("pro")
    with pytest.raises(Refused, match="replay it first"):
        rig.replay("pro")
    rig.replay("free")
    rig.replay("pro")
    assert rig.place() == shard
    assert rig.run_all() == {"i": 1}
    rig.finish()


@pytest.mark.parametrize("route", [["pro"], ["pro", "free"], ["pro", "free", "pro"]], ids=len)
@pytest.mark.parametrize("lost", ["free", "pro"])
def test_replay_knows_where_past_moves_left_an_account(rig, route, lost):
    rig.furnish(large="x")
    for to in route:
        rig.move(to)
    before = {name: rig.contents(name, fields=()) for name in rig.databases}
    rig.lose(lost)
    rig.replay(lost)
    rig.finish()
    assert rig.home(route[-1]).at.epoch == len(route) + 1
    assert rig.contents(route[-1], fields=()) == before[route[-1]]
    rig.expect_furnished(large="x")


@pytest.mark.parametrize("lost", ["free", "pro"])
@pytest.mark.parametrize(("snapshot", "in_parts"), [(False, False), (True, False), (False, True)])
def test_either_side_can_be_lost_at_any_point_of_a_move(lost, snapshot, in_parts):
    for switch in kill_points(10):
        rig = MovingRig()
        rig.enqueue("other", tier=lost, delay=HOUR)
        rig.enqueue("acme", count=4, id="i")
        old, job = rig.lease(2, ttl=HOUR)
        rig.settle([old])
        rig.pump()
        rig.ask_move("pro-0")
        logged = False
        with suppress(Killed), rig.wired(switch):
            rig.pump()
            rig.settle([job])
            rig.relays["pro"].drain()
            logged = True
            rig.pump()
        if snapshot:
            take_snapshot(rig.backend, lost)
        if lost == "pro" and rig.home("free").state in ("owner", "preparing"):
            logged = rig.settle([job]) == ["ok"]
        rig.lose(lost)
        if in_parts:
            rig.replay(lost, accounts=["other"])
            rig.pump()
        rig.replay(lost)
        rig.finish()
        rig.enqueue("acme", count=4, id="i")
        ran = rig.run_all()
        assert ran.pop("i1", 0) <= (not logged)
        assert (ran, rig.place()) == ({"i2": 1, "i3": 1}, "pro-0")


def test_a_source_replayed_after_the_switch_still_sends_its_newest_markers(rig):
    rig.enqueue("acme", id="job")
    job = rig.lease(ttl=HOUR)
    rig.move("pro")
    rig.settle(job)
    rig.relays["free"].drain()
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    rig.enqueue("acme", id="job")
    assert rig.run_all() == {}


def test_a_move_ends_although_a_partial_replay_passed_over_its_last_batch(rig):
    rig.enqueue("other", tier="pro", delay=HOUR)
    rig.enqueue("acme", id="job")
    job = rig.lease(ttl=HOUR)
    rig.move("pro")
    rig.settle(job, "release")
    for _ in range(10):
        rig.movers["free"].step()
        rig.apply("pro")
        rig.apply("free")
    assert rig.home("free").state == "gone"
    rig.lose("pro")
    rig.replay("pro", accounts=["other"])
    rig.pump()
    rig.replay("pro")
    rig.finish()
    assert rig.run_all() == {"job": 1}


def test_an_ordered_key_still_waits_for_its_copy_after_the_destination_is_replayed(rig):
    rig.command("configure", "acme", function="f", ordered=True)
    rig.enqueue("acme", count=1_100, id="i", key="k")
    rig.settle(rig.lease(), "fail", delay=HOUR)
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    rig.relays["pro"].drain()
    rig.lose("pro")
    rig.replay("pro")
    assert rig.lease() == []
    rig.finish()
    rig.advance(HOUR)
    assert [lease.id for lease in rig.lease(10)] == ["i0"]
