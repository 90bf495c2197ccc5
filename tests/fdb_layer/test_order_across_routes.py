"""`ordered` holds whichever database, partition or lane an enqueue went to."""

import time

import pytest

from fairlane.ingest.log.partitioning import partition_of
from fairlane.schemas.routes import Topic
from tests.support.defaults import set_defaults
from tests.support.moving import THREE_DATABASES, MovingRig, rig_on


def job(id, function="f", **fields):
    return {"account": "acme", "function": function, "id": id, "key": "k"} | fields


def furnished(rig):
    set_defaults(rig, function="f", ordered=True)
    rig.enqueue("acme", "other", id="first", tier="free")
    rig.move("pro")
    rig.drain()
    return rig


@pytest.fixture
def rig():
    return furnished(MovingRig(**THREE_DATABASES))


def send(rig, database, *events, **options):
    for event in events:
        rig.clock.advance(0.01)
        rig.send(database, event, **options)


def startable(rig):
    """With no processor but that of the account's database."""
    rig.apply("pro")
    rig.service.scan()
    leases = rig.lease(10)
    rig.settle(leases)
    return sorted(lease.id for lease in leases)


def ran(rig):
    return [lease.id for lease in rig.drain()]


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_only_later_items_of_ordered_keys_wait_for_the_old_route(kind, request):
    with rig_on(kind, request, real_log=kind != "simulated") as rig:
        furnished(rig)
        for database, id in (("pro", "0"), ("free", "1"), ("pro", "2")):
            send(rig, database, job(id))
            time.sleep(0.002)  # a real log orders two routes' events only to the millisecond
            rig.apply("pro")
        send(rig, "pro", job("plain", "g"), job("no key", key=None), job("else", account="other"))
        rig.backend.directory.lookup_for_events({"other": "pro"}, {})
        assert startable(rig) == ["0", "else", "no key", "plain"]
        assert startable(rig) == []
        told = rig.operations.explain("acme", "f", "2")
        assert told.reason == "earlier_event" and "`free`" in told.message
        assert ran(rig) == ["1", "2"]


@pytest.mark.parametrize("known", [False, True])
def test_a_database_that_is_down_holds_up_only_the_keys_whose_events_it_has(rig, known):
    send(rig, "free", job("0"))
    assert ran(rig) == ["0"]
    if not known:
        rig.restart()
    rig.engines["free"].down = True
    send(rig, "pro", job("1"))
    assert ran(rig) == ["1"]
    send(rig, "free", job("2"))
    send(rig, "pro", job("3"))
    assert ran(rig) == []
    rig.engines["free"].down = False
    rig.advance(5)
    assert ran(rig) == ["2", "3"]


@pytest.mark.parametrize("lane", ["events", "bulk"])
def test_it_holds_across_partitions_and_lanes(rig, lane):
    """An account's events go to another partition once some have been added."""
    count = rig.log.describe(Topic("pro", "events")).partitions
    old = next(x for x in "abcdefgh" if partition_of(x, count) != partition_of("acme", count))
    send(rig, "pro", job("0"), key=old, lane=lane)
    send(rig, "pro", job("1"), key="acme")
    topic, number = Topic("pro", "events"), partition_of("acme", count)
    processor = rig.processors["pro"]
    processor.apply(topic, number, rig.log.read(topic, number, processor.position(topic, number)))
    rig.service.scan()
    assert rig.operations.explain("acme", "f", "1").reason == "earlier_event"
    assert rig.lease() == []
    assert ran(rig) == ["0", "1"]


def test_it_waits_for_an_event_at_each_hop_and_behind_a_later_one(rig):
    rig.move("max")
    rig.move("pro")
    send(rig, "free", job("0"))
    send(rig, "max", job("1"))
    send(rig, "pro", job("2"))
    for database in ("max", "free"):
        assert startable(rig) == []
        rig.apply(database)
    assert ran(rig) == ["0", "1", "2"]


def test_a_backlog_asks_once_and_runs_on_while_the_log_is_down(rig):
    send(rig, "pro", *(job(str(number)) for number in range(5)))
    rig.pump()
    rig.log.down = True
    assert [startable_ids(rig) for _ in range(5)] == [[str(number)] for number in range(5)]


def startable_ids(rig):
    leases = rig.lease(10)
    rig.settle(leases)
    return [lease.id for lease in leases]


def test_a_new_owner_says_that_it_needs_the_log(rig):
    send(rig, "pro", job("0"))
    rig.pump()
    rig.restart()
    rig.log.down = True
    assert rig.lease() == []
    assert "the log cannot be read" in rig.operations.explain("acme", "f", "0").message
    rig.log.down = False
    assert ran(rig) == ["0"]


@pytest.mark.parametrize("late", ["free", "pro"])
def test_it_holds_across_an_erase_that_nobody_waits_for(rig, late):
    """The name's next account is in `free`, and producers still know the way to `pro`."""
    send(rig, "pro", {"type": "erase", "account": "acme"})
    ids = []
    for number in range(20):
        send(rig, ("pro", "free")[number % 3 == 2], job(str(number)))
        for name in rig.databases:
            if name != late or number % 7 == 6:
                rig.apply(name)
                rig.service.catch_up(name)
                rig.movers[name].step()
        ids += startable_ids(rig)
    rig.finish()
    assert ids + ran(rig) == list(map(str, range(20)))
