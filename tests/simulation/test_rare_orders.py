"""Orders of events that the simulation, or a reading of the promises, showed to go wrong."""

from contextlib import suppress

import pytest
from msgspec.structs import replace

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.fdb_layer import layout
from fairlane.processors import apply
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.assignments import AccountQuery
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig

HOUR = 3_600
DAY = 24 * HOUR
JOB = {"account": "acme", "function": "f", "id": "x"}


@pytest.fixture
def rig():
    return Rig()


def rebuild(rig, name):
    rig.engines[name].wipe()
    replay(rig.backend, name)
    rig.restart()


def sweep(rig, name):
    sweeper = Sweeper(rig.backend, rig.service.owners[name])
    rig.clock.advance(10)
    rig.send(name, [])
    rig.apply(name)
    while sweeper.step():
        pass


def apply_bulk_lane(rig):
    """And leave the held events where they are."""
    topic = Topic("free", "bulk")
    for partition in range(len(rig.log.bounds(topic))):
        if records := rig.log.read(topic, partition, 0):
            rig.processors["free"].apply(topic, partition, records)


def move_on(rig, name):
    rig.service.scan()
    return rig.movers[name].step()


def state(unit):
    home = unit.account(layout.account_id("acme")).home
    return home and home.state


def ids(leases):
    return [lease.id for lease in leases]


@pytest.mark.parametrize("end", ["cancel", "discard"])
def test_a_replay_keeps_an_item_whose_id_was_ended_long_ago_on_another_lane(rig, end):
    rig.enqueue("acme", id="x", data="old")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.publish({"type": end, **JOB}, bulk=True)
    rig.pump()
    rig.advance(2 * DAY)
    rig.enqueue("acme", id="x", data="new")
    rebuild(rig, "free")
    assert [bytes(lease.data) for lease in rig.drain()] == [b'"new"']


def test_a_lost_database_does_not_forward_again_what_has_been_swept(rig):
    rig.enqueue("acme", id="other")
    rig.send("pro", JOB)
    rig.apply("pro")
    rig.apply("free")
    rig.service.scan()
    assert rig.settle(rig.lease(2)) == ["ok", "ok"]
    rig.clock.advance(2 * DAY)
    sweep(rig, "free")
    rebuild(rig, "pro")
    assert rig.drain() == []


def test_a_marker_outlasts_a_frozen_processor_that_forwards_again(rig):
    rig.enqueue("acme", id="x")
    rig.drain()
    rig.advance(DAY - 1)
    rig.send("pro", JOB)
    rig.pump()
    (*_, forward) = (x for n in range(2) for x in rig.log.read(Topic("free", "events"), n, 0))
    assert forward.value.startswith(b'{"forward"')
    sweep(rig, "free")
    rig.send("free", forward.value)
    assert rig.drain() == []


def test_a_replay_leaves_to_a_live_source_what_that_has_forwarded_meanwhile(rig):
    rig.enqueue("acme", id="other")
    rig.enqueue("taken", tier="pro")

    def meanwhile(phase, *_):
        if phase == "outcomes":
            rig.send("pro", JOB)
            rig.apply("pro")

    assert replay(rig.backend, "free", "pro", progress=meanwhile).forwarded == 0
    assert ids(rig.drain()).count("x") == 1


def test_a_replay_keeps_the_outcomes_of_an_account_that_began_during_it(rig):
    rig.enqueue("taken", tier="pro", delay=HOUR)
    ran = []

    def meanwhile(phase, *_):
        if phase == "outcomes" and not ran:
            rig.enqueue("acme", id="done", tier="pro")
            ran.extend(rig.drain())
            rig.publish(JOB)

    replay(rig.backend, "free", "pro", progress=meanwhile)
    assert ids(ran + rig.drain()) == ["done", "x"]


def test_a_redrive_is_not_masked_by_a_stale_one_while_its_dead_letter_is_on_its_way(rig):
    rig.enqueue("acme", id="x")
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.enqueue("acme", id="long")
    long = rig.lease(ttl=HOUR)
    rig.command("move", "acme", to="pro")
    rig.publish({"type": "redrive", **JOB}, {"type": "redrive", "death": "earlier", **JOB})
    rig.pump()
    rig.settle(long)
    assert ids(rig.drain()) == ["x"]


def test_a_snapshot_does_not_count_if_its_database_was_rebuilt_meanwhile(rig, monkeypatch):
    rig.enqueue("acme", id="x")
    append = rig.log.append

    def interrupt(entries):
        monkeypatch.undo()
        rig.clock.advance(1)
        rebuild(rig, "free")
        take_snapshot(rig.backend, "free")
        append(entries)

    monkeypatch.setattr(rig.log, "append", interrupt)
    with pytest.raises(Refused, match="rebuilt during the snapshot"):
        take_snapshot(rig.backend, "free")


def test_keys_with_due_work_do_not_wait_for_the_copy_of_a_scheduled_backlog(engine):
    rig = Rig({"free": engine})
    job = {"account": "acme", "function": "f"}
    rig.publish(*(job | {"key": f"later{n}", "delay": HOUR} for n in range(1_500)))
    rig.publish(*(job | {"key": f"now{n}"} for n in range(20)))
    rig.pump()
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    for _ in range(20):
        rig.step()
        if leases := rig.lease(100, shards=["pro-0", "pro-1"]):
            break
    assert len(leases) == 20
    rig.settle(leases)
    rig.advance(HOUR)
    assert len(set(ids(rig.drain()))) == 1_500


@pytest.mark.parametrize("mover_first", [False, True])
def test_a_fence_holds_though_the_lost_source_had_begun_a_move_of_its_own(rig, mover_first):
    rig.enqueue("acme", id="x", tier="pro")
    shard = rig.backend.directory.find(["acme"])["acme"].shard
    rig.publish({"type": "move", "account": "acme", "to": {"pro-0": "pro-1"}.get(shard, "pro-0")})
    rig.apply("pro")
    move_on(rig, "pro")
    rig.engines["pro"].down = True
    replay(rig.backend, "free", "pro", source_lost=True)
    rig.clock.advance(60)
    rig.engines["pro"].down = False
    rig.restart()
    while mover_first and move_on(rig, "pro"):
        pass
    assert ids(rig.drain()) == ["x"]
    assert Operations(rig.backend).check().problems == []


def test_markers_are_kept_for_the_events_that_the_last_snapshot_found_held(rig):
    rig.send("pro", JOB)
    rig.engines["free"].down = True
    rig.apply("pro")
    take_snapshot(rig.backend, "pro")
    rig.engines["free"].down = False
    assert ids(rig.drain()) == ["x"]
    rig.clock.advance(2 * DAY)
    sweep(rig, "free")
    rebuild(rig, "pro")
    assert rig.drain() == []


def test_a_refused_replay_leaves_the_account_with_its_source(rig):
    rig.enqueue("acme", id="x")
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    while (reached := rig.databases["pro"].view(state)) != "owner":
        if reached != "catching_up":  # the source never hears that the last batch has come
            rig.apply("free")
        move_on(rig, "free")
        rig.apply("pro")
    rig.relays["pro"].drain()
    with pytest.raises(Refused, match="if `pro` is lost"):
        replay(rig.backend, "free", "pro")
    rebuild(rig, "pro")
    assert ids(rig.drain()) == ["x"]


def test_a_leaving_account_that_a_replay_has_left_out_forwards_its_events(rig):
    rig.enqueue("acme", id="x")
    rig.enqueue("other", delay=HOUR)
    with rig.moving_slowly("pro"):
        rig.engines["free"].wipe()
    replay(rig.backend, "free", accounts=["other"])
    rig.send("free", {"type": "move", "account": "acme", "to": "free"})
    rig.pump()
    replay(rig.backend, "free")
    assert ids(rig.drain()) == ["x"]
    status = Operations(rig.backend).account("acme")
    assert (status.database, status.move) == ("free", None)


def test_a_replay_refuses_an_account_that_is_on_its_way_from_a_third_database():
    names = ("free", "pro", "max")
    rig = Rig(
        databases={name: {"path": name} for name in names},
        tiers={name: {"database": name} for name in names},
    )
    rig.enqueue("acme", id="x")
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    while rig.backend.directory.find(["acme"])["acme"].database != "pro":
        rig.apply("pro")
        rig.apply("free")
        move_on(rig, "free")
    with pytest.raises(Refused, match="`acme` is between `pro` and another"):
        replay(rig.backend, "max", "pro")
    assert ids(rig.drain()) == ["x"]


def test_a_finished_replay_survives_the_loss_of_its_destination(rig):
    rig.enqueue("acme", id="x", tier="pro")
    replay(rig.backend, "free", "pro")
    rebuild(rig, "free")
    assert ids(rig.drain()) == ["x"]


def test_a_database_that_is_emptied_while_an_account_catches_up_is_only_unavailable(rig):
    rig.enqueue("acme", id="x")
    free = rig.databases["free"]
    home = free.view(lambda unit: unit.account(layout.account_id("acme")).home)
    free.change(lambda unit: unit.set_home(replace(home, state="catching_up")))
    rig.service.scan()
    free.engine.interleave = lambda: (setattr(free.engine, "interleave", None), free.engine.wipe())
    with pytest.raises(Unavailable, match="is empty"):
        rig.processors["free"].maintain()


def test_an_assignment_that_has_been_acted_on_survives_the_loss_of_every_database(rig):
    rig.send("free", JOB | {"tier": "pro"})
    rig.apply("free")
    for engine in rig.engines.values():
        engine.wipe()
    replay(rig.backend, "free")
    assert rig.backend.directory.lookup([AccountQuery("acme", "free")])[0].database == "pro"
    replay(rig.backend, "pro")
    rig.restart()
    assert ids(rig.drain()) == ["x"]


def test_markers_count_though_a_rebuilt_destination_reads_a_forward_first(rig):
    rig.enqueue("acme", id="x")
    rig.drain()
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    while rig.backend.directory.find(["acme"])["acme"].database != "pro":
        rig.apply("pro")
        rig.apply("free")
        move_on(rig, "free")
    rig.send("free", JOB)
    rig.apply("free")
    rebuild(rig, "pro")
    assert rig.drain() == []
    assert Operations(rig.backend).account("acme").move is None


@pytest.mark.parametrize("lost_before_it_agrees", [False, True])
def test_the_destination_of_a_return_is_not_rebuilt_as_still_leaving(
    rig, monkeypatch, lost_before_it_agrees
):
    def publish_late(log, database):
        rig.engines["free"].wipe()
        return publish_outbox(log, database)

    rig.enqueue("acme", id="first", delay=HOUR)
    rig.publish({"type": "move", "account": "acme", "to": "pro"})
    while rig.databases["free"].view(state) != "gone":
        rig.apply("pro")
        rig.apply("free")
        move_on(rig, "free")
    rig.send("pro", {"type": "cancel", **JOB})
    rig.send("pro", {"type": "move", "account": "acme", "to": "free"})
    with monkeypatch.context() as patch, suppress(Unavailable):
        if lost_before_it_agrees:
            patch.setattr(apply, "publish_outbox", publish_late)
        while rig.databases["pro"].view(state) != "leaving":
            rig.apply("pro")
            move_on(rig, "pro")
            rig.apply("free")
    rig.apply("pro")
    move_on(rig, "pro")
    rebuild(rig, "free")
    for _ in range(3):
        rig.advance(60)
        rig.pump()
    rig.enqueue("acme", id="x")
    assert rig.drain() == []
    assert Operations(rig.backend).account("acme").move is None


@pytest.mark.parametrize("key", [None, "k"])
def test_a_new_item_waits_for_settings_that_a_replay_has_held(rig, key):
    """The account's home had not reached the log, so the replay could only hold its events."""
    rig.publish({"type": "configure", "account": "acme", "function": "f", "concurrency": 0})
    rig.apply("free")
    rebuild(rig, "free")
    rig.publish(JOB | {"key": key}, bulk=True)
    apply_bulk_lane(rig)
    assert rig.lease() == []
    rig.command("configure", "acme", function="f", concurrency=None)
    assert ids(rig.drain()) == ["x"]


def test_a_first_tick_waits_for_an_earlier_event_of_its_schedule_that_a_replay_has_held(rig):
    schedule = {"type": "schedule", **JOB, "every": 10, "catch_up": "all"}
    rig.publish(schedule)
    rig.apply("free")
    rebuild(rig, "free")
    rig.clock.advance(20)
    rig.publish(schedule, bulk=True)
    apply_bulk_lane(rig)
    rig.advance(10)
    rig.timers["free"].step()
    rig.advance(1)
    assert len(rig.drain()) == 3
