"""Replaying a database's accounts into another."""

from contextlib import suppress
from random import Random
from unittest.mock import patch

import pytest

from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.processors.backend import Backend
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.config import MetadataConfig
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic
from tests.support.moving import HOUR, THREE_DATABASES, Killed, MovingRig, kill_points, once, rig_on


@pytest.fixture
def rig():
    return MovingRig()


@pytest.fixture(params=[False, True], ids=["reachable", "lost"])
def lost(request):
    return request.param


def take_over(rig, lost, **options):
    rig.engines["pro"].down = lost
    return rig.replay("free", source="pro", source_lost=lost, **options)


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_accounts_are_reassigned_with_all_that_they_had(kind, lost, request):
    with rig_on(kind, request) as rig:
        rig.furnish(tier="pro")
        before = rig.contents("pro")
        if lost:
            rig.lose("pro")
        assert rig.replay("free", source="pro", source_lost=lost).accounts == 1
        rig.pump()
        assert rig.place().startswith("free-")
        assert rig.contents("free") == before
        assert rig.contents("pro", fields=()) == {}
        assert rig.replay("free", source="pro", source_lost=lost).accounts == 0
        rig.pump()
        assert rig.contents("free") == before
        if lost:
            rig.replay("pro")
        rig.finish()
        rig.expect_furnished(throttle_state=False)


def test_a_reachable_source_has_its_outcomes_drained_and_its_leases_ended(rig):
    rig.enqueue("acme", count=4, id="i", tier="pro")
    unrelayed, finishing, endless = rig.lease(3, ttl=HOUR)
    rig.settle([unrelayed])

    def meanwhile(seconds):
        assert rig.lease() == []
        assert rig.settle([finishing]) == ["ok"]
        rig.clock.advance(seconds)

    replay(rig.backend, "free", "pro", pause=meanwhile)
    rig.service.scan()  # until the owner has read that the replay is over, it answers `retry`
    assert rig.settle([endless]) == ["lost"]
    assert [(lease.id, lease.attempt) for lease in rig.drain()] == [("i2", 1), ("i3", 1)]
    rig.finish()


def test_a_source_that_does_not_answer_needs_the_operators_word(rig):
    rig.enqueue("acme", tier="pro")
    rig.engines["pro"].down = True
    with pytest.raises(Refused, match="--source-lost"):
        rig.replay("free", source="pro")
    assert rig.place().startswith("pro-")


def test_only_the_named_accounts_are_taken(rig, lost):
    for account in ("acme", "other"):
        rig.enqueue(account, id=account, tier="pro")
    take_over(rig, lost, accounts=["acme"])
    leases = rig.lease(10, shards=rig.config.shards_of("free"))
    assert [lease.id for lease in leases] == ["acme"]
    rig.engines["pro"].down = False
    assert rig.run_all() == {"other": 1}
    assert rig.place("other").startswith("pro-")
    rig.finish()


def test_events_that_the_lost_source_never_read_find_their_accounts(rig):
    rig.enqueue("neighbour", id="n0")
    rig.engines["pro"].down = True
    rig.enqueue("unmet", id="u0", tier="pro")
    rig.send("pro", {"account": "neighbour", "function": "f", "id": "n1"})
    rig.send("pro", {"account": "unassigned", "function": "f", "id": "u1", "tier": "pro"})
    report = take_over(rig, lost=True)
    assert (report.accounts, report.forwarded) == (2, 1)
    assert rig.run_all() == once("n", 2) | once("u", 2)


def test_a_second_replay_collects_what_stale_producers_sent_to_the_lost_source(rig):
    rig.enqueue("acme", id="first", tier="pro")
    take_over(rig, lost=True)
    assert rig.run_all() == {"first": 1}
    for name in ("first", "late"):
        rig.send("pro", {"account": "acme", "function": "f", "id": name})
    assert rig.run_all() == {}
    take_over(rig, lost=True)
    assert rig.run_all() == {"late": 1}


@pytest.mark.parametrize("first", ["scanner", "processor", "running processor"])
def test_a_lost_source_that_returns_leases_nothing_and_forwards_what_it_missed(rig, first):
    rig.enqueue("acme", count=2, id="i", tier="pro")
    old = rig.lease(ttl=HOUR)
    rig.engines["pro"].down = True
    rig.enqueue("acme", id="during")
    replay(rig.backend, "free", "pro", source_lost=True)
    assert rig.run_all() == once("i", 2) | {"during": 1}
    rig.send("pro", {"account": "acme", "function": "f", "id": "after"})
    rig.pump()
    rig.engines["pro"].down = False
    if first == "processor":
        rig.restart()
    if first == "scanner":
        assert rig.lease(10) == []
    assert rig.run_all() == {"after": 1}
    assert rig.settle(old) == ["lost"]
    assert rig.contents("pro", fields=()) == {}
    rig.enqueue("acme", count=3, id="i")
    rig.move("pro")
    assert rig.run_all() == {"i2": 1}
    rig.finish()


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_a_service_that_starts_without_the_log_leases_what_no_replay_took(kind, request):
    with rig_on(kind, request) as rig:
        for account, moves in {"stayed": [], "left": ["pro"], "back": ["pro", "free"]}.items():
            rig.enqueue(account, id=account)
            for tier in moves:
                rig.command("move", account, to=tier)
        rig.restart()
        with patch.object(rig.log, "describe", side_effect=Unavailable("the log is down")):
            leases = rig.lease(10)
            assert sorted(lease.id for lease in leases) == ["back", "left", "stayed"]
            assert rig.settle(leases) == ["ok"] * 3
        rig.finish()


@pytest.mark.parametrize("then", ["nothing", "moves on", "goes down", "loses its data"])
def test_a_lost_source_that_returns_without_the_log_leases_nothing(then):
    rig = MovingRig(**THREE_DATABASES)
    rig.enqueue("acme", id="x", tier="pro")
    rig.engines["pro"].down = True
    replay(rig.backend, "max", "pro", source_lost=True)
    if then == "moves on":
        rig.command("move", "acme", to="free")
    elif then == "loses its data":
        rig.lose("max")
    rig.engines["max"].down = then == "goes down"
    rig.engines["pro"].down, rig.log.down = False, True
    rig.restart()
    assert rig.lease(10, shards=rig.config.shards_of("pro")) == []


def test_the_metadatas_database_is_taken_over_once_another_is_named(rig):
    rig.enqueue("acme", id="a")
    rig.enqueue("other", id="o", tier="pro")
    rig.engines["free"].down = True
    with pytest.raises(Refused, match=r"name another database under \[metadata\]"):
        rig.replay("pro", source="free", source_lost=True)
    rig.reconfigure(metadata=MetadataConfig(database="pro"))
    rig.replay("pro", source="free", source_lost=True)
    assert [rig.place(account)[:3] for account in ("acme", "other")] == ["pro", "pro"]
    assert rig.run_all() == {"a": 1, "o": 1}


def test_a_source_that_answers_must_first_end_its_moves(rig):
    rig.enqueue("acme", id="job", tier="pro", delay=HOUR)
    rig.enqueue("other", id="other", tier="pro")
    with (
        rig.moving_slowly("free"),
        pytest.raises(Refused, match="`acme` is between `pro` and another database"),
    ):
        take_over(rig, False)
    assert rig.place("other").startswith("pro-")
    take_over(rig, False, accounts=["other"])
    assert rig.run_all() == {"other": 1}
    rig.lose("pro")
    rig.replay("pro")
    rig.finish()
    rig.advance(HOUR)
    assert rig.run_all() == {"job": 1}


def test_the_destination_can_be_lost_in_its_turn(rig, lost):
    rig.enqueue("acme", count=2, id="i", tier="pro")
    cut = rig.trim("pro")
    take_snapshot(rig.backend, "pro")
    cut()
    take_over(rig, lost)
    rig.settle(rig.lease())
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"i1": 1}


def test_a_takeover_killed_at_any_point_goes_on_and_runs_nothing_twice(lost):
    for switch in kill_points(4):
        rig = MovingRig()
        rig.enqueue("acme", count=4, id="i", tier="pro")
        rig.settle(rig.lease())
        rig.pump()
        with suppress(Killed), rig.wired(switch):
            take_over(rig, lost)
        rig.enqueue("acme", count=5, id="i")
        early = rig.lease()
        rig.settle(early)
        take_over(rig, lost)
        ran = rig.run_all()
        ran.update(lease.id for lease in early)
        rig.engines["pro"].down = False
        rig.service.scan()
        assert ran + rig.run_all() == {"i1": 1, "i2": 1, "i3": 1, "i4": 1}
        assert rig.place().startswith("free-")
        rig.finish()


@pytest.mark.parametrize("emptied_by", ["move", "replay"])
def test_no_event_is_forwarded_to_a_database_that_has_left_the_configuration(emptied_by):
    rig = MovingRig(**THREE_DATABASES)
    rig.enqueue("acme", id="i0")
    rig.move("pro")
    if emptied_by == "move":
        rig.move("max")
    else:
        rig.engines["pro"].down = True
        rig.replay("max", source="pro", source_lost=True)
    kept = ("free", "max")
    rig.reconfigure(
        databases={name: rig.config.databases[name] for name in kept},
        tiers={name: rig.config.tiers[name] for name in kept},
    )
    rig.send("free", {"account": "acme", "function": "f", "id": "i1"})
    assert rig.run_all() == once("i", 2)
    rig.move("free")
    rig.finish()


def without_a_route_to_pro(rig):
    """The replay's view of an installation whose `pro` is alive for everyone else."""
    engines = rig.engines | {"pro": SimulatedEngine()}
    engines["pro"].down = True
    backend = Backend(rig.config, rig.log, rig.backend.cache, engines, rig.clock, Random(1))
    backend.apply_arrivals = rig.backend.apply_arrivals
    return backend


@pytest.mark.parametrize("reachable", [False, True])
@pytest.mark.parametrize("known", [False, True])
def test_a_source_that_is_wrongly_said_to_be_lost_loses_no_event(reachable, known):
    """Its processor is always ahead on `events`, and reaches `moves` only at the very end."""
    rig, sent = MovingRig(), []
    rig.enqueue("acme" if known else "other", id="first", tier="pro")

    def send(*_, applied=True):
        sent.append(f"late{len(sent)}")
        rig.send("pro", {"account": "acme", "function": "f", "id": sent[-1], "tier": "pro"})
        topic, processor = Topic("pro", "events"), rig.processors["pro"]
        for partition in range(len(rig.log.bounds(topic)) if applied else 0):
            offset = processor.position(topic, partition)
            processor.apply(topic, partition, rig.log.read(topic, partition, offset))

    def pause(seconds):
        send()
        rig.clock.advance(seconds)

    send(applied=False)
    backend = rig.backend if reachable else without_a_route_to_pro(rig)
    replay(backend, "free", "pro", source_lost=True, progress=send, pause=pause)
    send()
    rig.finish()
    assert rig.place().startswith("free-")
    assert rig.run_all() == dict.fromkeys(["first", *sent], 1)


def test_a_source_that_answers_is_fenced_directly_although_it_is_said_to_be_lost(rig):
    rig.enqueue("acme", count=2, id="i", tier="pro")
    rig.settle(rig.lease())  # the result has not reached the log
    replay(rig.backend, "free", "pro", source_lost=True, pause=rig.clock.advance)
    assert [lease.id for lease in rig.lease(10)] == ["i1"]


def test_a_source_may_return_between_a_killed_replay_and_its_repeat():
    for switch in kill_points(2):
        rig = MovingRig()
        rig.enqueue("acme", id="job", tier="pro")
        with suppress(Killed), rig.wired(switch):
            take_over(rig, lost=True)
        rig.engines["pro"].down = False
        sent = ["job"]

        def send(*_, rig=rig, sent=sent):
            sent.append(f"late{len(sent)}")
            rig.send("pro", {"account": "acme", "function": "f", "id": sent[-1]})
            rig.apply("pro")

        rig.replay("free", source="pro", progress=send)
        rig.finish()
        assert rig.run_all() == dict.fromkeys(sent, 1)
