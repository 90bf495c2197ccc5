"""Items that are in the owner's memory and its rosters, and in no queue."""

from collections import Counter

import pytest

from fairlane.dequeue.scheduler import filing
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.rosters import listed_under
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.moving import MovingRig


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


def listed(rig):
    """How many items are pending, and how many run."""
    spaces = (layout.PENDING, layout.LEASES)
    return rig.engines["free"].read(lambda tx: tuple(len(listed_under(tx, x)) for x in spaces))


def one_each(rig, accounts, id="1", **fields):
    rig.publish(*({"account": each, "function": "f", "id": id, **fields} for each in accounts))
    rig.pump()


def state(rig, account, id="1"):
    return rig.operations.explain(account, "f", id).state


def test_an_item_is_counted_and_explained_at_each_step(rig):
    def seen():
        status = rig.operations.account("a")
        return listed(rig), state(rig, "a"), status.queued, status.running

    one_each(rig, "abc", data={"n": 1})
    assert seen() == ((3, 0), "queued", 1, 0)
    leases = rig.lease(5)
    assert seen() == ((0, 3), "running", 0, 1)
    assert rig.settle(leases) == ["ok"] * 3
    assert seen() == ((0, 0), "completed", 0, 0)
    one_each(rig, "abc")
    assert rig.drain() == []


@pytest.mark.parametrize("scope", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
@pytest.mark.parametrize(("setting", "starts"), [({"paused": True}, 0), ({"concurrency": 2}, 2)])
def test_a_new_setting_holds_for_what_waits_already(rig, scope, setting, starts):
    rig.enqueue("a", count=5, key="k")
    assert listed(rig) == (5, 0)
    rig.command("configure", "a", **scope, **setting)
    assert len(rig.lease(5) + rig.lease(5)) == starts


@pytest.mark.parametrize("scope", [{}, {"function": "f"}, {"function": "f", "key": "k"}])
def test_a_new_limit_counts_what_runs_already(rig, scope):
    rig.enqueue("a", count=5, key="k")
    running = rig.lease(1) + rig.lease(1)
    assert listed(rig) == (3, 2)
    rig.command("configure", "a", **scope, concurrency=2)
    assert rig.lease(5) == []
    rig.settle(running[:1])
    assert len(rig.lease(5)) == 1


@pytest.mark.parametrize(("before", "after"), ["fg", "gf"])
def test_a_new_throttle_holds_in_a_claim_with_items_from_before_it(rig, before, after):
    rig.command("configure", "a", concurrency=100)
    rig.enqueue("a", before)
    rig.command("configure", "a", throttle={"limit": 1, "period": 3600, "burst": 1})
    rig.enqueue("a", after, count=5)
    assert listed(rig) == (6, 0)
    assert len(rig.lease(20) + rig.lease(20)) == 1


def test_a_new_owner_leases_each_item_once_and_keeps_the_limit(rig):
    rig.command("configure", "a", concurrency=3)
    rig.enqueue("a", count=10)
    one_each(rig, "bcd")
    leases = rig.lease(4)
    rig.restart()
    rig.pump()
    leases += rig.lease(20) + rig.lease(20)
    assert Counter(lease.account for lease in leases) == {"a": 3, "b": 1, "c": 1, "d": 1}
    rig.settle(leases)
    assert len({lease.id for lease in leases + rig.drain() if lease.account == "a"}) == 10


@pytest.mark.parametrize("outcome", ["fail", "snooze", "release", "extend"])
def test_one_result_leaves_the_other_leases_of_its_grant_alone(rig, outcome):
    one_each(rig, "abc")
    first, *others = rig.lease(5)
    assert rig.settle([first], outcome, delay=1) == ["ok"]
    rig.restart()
    assert listed(rig)[1] == 2 + (outcome == "extend")
    assert rig.settle(others) == ["ok", "ok"]
    assert rig.settle([first]) == ["ok" if outcome == "extend" else "lost"]


def test_a_cancel_reaches_an_item_that_waits_or_runs(rig):
    one_each(rig, "ab")
    (running,) = rig.lease()
    for account in "ab":
        rig.command("cancel", account, function="f", id="1")
    assert rig.service.settle([Result(running.token, "extend")])[0].cancelled
    rig.settle([running], "fail")
    assert rig.drain() == []
    assert [state(rig, account) for account in "ab"] == ["cancelled"] * 2


def test_a_long_lease_keeps_its_token_and_its_end(rig):
    one_each(rig, "ab")
    kept, lost = rig.lease(2, ttl=30)
    for _ in range(29):
        rig.advance(1)
    assert listed(rig) == (0, 2)
    assert rig.lease() == []
    assert rig.settle([kept]) == ["ok"]
    for _ in range(3):
        rig.advance(1)
    assert [lease.account for lease in rig.drain()] == [lost.account]


def test_a_backlog_goes_to_its_queues_in_order(rig):
    for id in "123":
        one_each(rig, "a", id)
    rig.advance(60)
    assert listed(rig) == (0, 0)
    one_each(rig, "a", "4")
    assert [rig.lease()[0].id for _ in range(4)] == list("1234")


def test_items_beyond_the_room_in_memory_are_filed_at_once(rig, monkeypatch):
    monkeypatch.setattr(filing, "_MOST_ITEMS", 2)
    one_each(rig, "ab")
    one_each(rig, "cd")
    assert listed(rig) == (2, 0)
    assert sorted(lease.account for lease in rig.drain()) == list("abcd")
    one_each(rig, "e")
    assert listed(rig) == (1, 0)


@pytest.mark.parametrize("to", ["pro", "free-1"])
def test_a_move_takes_its_own_items_out_of_rosters(rig, to):
    for id in "12":
        one_each(rig, ["acme", "other"], id)
    running = rig.lease(2)
    rig.move(to)
    assert rig.settle(running) == ["ok", "ok"]
    rig.finish()
    ran = Counter((lease.account, lease.id) for lease in running + rig.drain())
    assert ran == {(account, id): 1 for account in ("acme", "other") for id in "12"}
    assert rig.place().startswith(to)


def test_a_snapshot_holds_what_is_in_rosters(rig):
    one_each(rig, "abc", data="kept")
    rig.lease()
    cut = rig.trim("free")
    take_snapshot(rig.backend, "free")
    cut()
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    assert sorted(lease.account for lease in rig.drain()) == list("abc")


def test_a_new_owner_hears_of_a_cancel_that_came_while_there_was_none(rig):
    one_each(rig, "a")
    for number in range(60):
        rig.publish({"account": "b", "function": "g", "id": str(number)})
        rig.apply("free")
    rig.publish({"type": "cancel", "account": "a", "function": "f", "id": "1"})
    rig.apply("free")
    rig.restart()
    ask = rig.service.ask(LeaseRequest("e", functions=["f"]))
    rig.service.scan()
    assert not ask.leases
