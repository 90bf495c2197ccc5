"""Among one function's due items, a higher priority starts first."""

from random import Random

import pytest

from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import InvalidInput
from tests.support.moving import HOUR, MovingRig, rig_on


@pytest.fixture
def rig(engine):
    return MovingRig({"free": engine})


def item(id, priority, **fields):
    return {"account": "acme", "function": "f", "id": id, "priority": priority, **fields}


def one_by_one(rig):
    ids = []
    while leases := rig.lease():
        ids += [lease.id for lease in leases]
        rig.settle(leases)
    return ids


def mixed(count, keys):
    rng = Random(1)
    return [
        item(
            f"i{n}",
            rng.choice((-5, -1, 0, 0, 2, 5)),
            key=rng.choice([None, *map(str, range(keys))]),
        )
        for n in range(count)
    ]


def assert_highest_first(events, ids):
    priorities = {event["id"]: event["priority"] for event in events}
    assert sorted(ids) == sorted(priorities)
    assert [priorities[id] for id in ids] == sorted(priorities.values(), reverse=True)


@pytest.mark.parametrize(("count", "keys"), [(12, 2), (150, 0), (150, 2), (200, 90)])
@pytest.mark.parametrize("at_once", [1, 40])
def test_higher_goes_first_across_keys(rig, count, keys, at_once):
    events = mixed(count, keys)
    rig.publish(*events)
    rig.pump()
    assert rig.operations.check().problems == []
    ids = []
    while leases := rig.lease(at_once):
        ids += [lease.id for lease in leases]
    assert_highest_first(events, ids)
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("key", [None, "k"])
def test_only_due_items_count_and_a_retry_keeps_its_priority(rig, key):
    rig.enqueue("acme", count=30, id="plain", key=key)
    rig.publish(item("high", 5, key=key, delay=10), item("far", 5, key=key, delay=HOUR))
    rig.pump()
    assert rig.lease(ttl=100)[0].id == "plain0"
    rig.advance(10)
    (high,) = rig.lease()
    rig.settle([high], "fail", delay=5)
    assert (high.id, rig.lease(ttl=100)[0].id) == ("high", "plain1")
    rig.advance(5)
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.command("redrive", "acme", function="f", id="high")
    rig.command("reschedule", "acme", function="f", id="far", delay=0)
    assert one_by_one(rig)[:3] == ["high", "far", "plain2"]


def test_a_key_at_its_limit_hides_nothing_and_resumes_with_its_highest(rig):
    rig.command("configure", "acme", function="f", key_concurrency=1)
    rig.enqueue("acme", count=50, id="mid", key="busy", priority=3)
    held = rig.lease()
    rig.publish(item("top", 5, key="busy"), item("low", -2, key="other"))
    rig.pump()
    assert [lease.id for lease in rig.lease(10)] == ["low"]
    rig.settle(held)
    assert [lease.id for lease in rig.lease(10)] == ["top"]


def test_ordered_outranks_it_within_a_key_and_not_between_keys(rig):
    rig.command("configure", "acme", function="f", ordered=True)
    rig.publish(
        *(item(f"a{n}", priority, key="a") for n, priority in enumerate((-1, 5, 0, 3))),
        item("b", 1, key="b"),
    )
    rig.pump()
    assert one_by_one(rig) == ["b", "a0", "a1", "a2", "a3"]


def test_it_buys_an_account_nothing_against_another():
    rig = MovingRig()
    rig.enqueue("pushy", count=100, priority=5)
    rig.enqueue("modest", count=100, priority=-5)
    accounts = []
    for _ in range(60):
        leases = rig.lease()
        rig.advance(0.1)
        rig.settle(leases)
        accounts.append(leases[0].account)
    assert 25 <= accounts.count("modest") <= 35


@pytest.mark.parametrize("filed", ["low", "plain"])
def test_a_low_one_waits_whichever_of_the_two_is_filed(filed):
    rig, items = MovingRig(), {"low": item("low", -1), "plain": item("plain", 0)}
    rig.publish(items.pop(filed))
    rig.pump()
    rig.file_pending()
    rig.publish(*items.values())
    rig.restart()
    rig.pump()
    assert one_by_one(rig) == ["plain", "low"]


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_it_holds_through_a_move_and_a_replay(kind, request):
    with rig_on(kind, request, real_log=True) as rig:
        events = mixed(60, 5)
        rig.publish(*events[:30])
        rig.move("pro")
        rig.finish()
        take_snapshot(rig.backend, "pro")
        rig.publish(*events[30:])
        rig.pump()
        rig.lose("pro")
        rig.replay("pro")
        rig.finish()
        assert_highest_first(events, one_by_one(rig))


@pytest.mark.parametrize("keyed", [False, True])
def test_a_far_off_backlog_hides_it_from_neither_a_listing_nor_a_move(keyed):
    rig = MovingRig()
    events = [item(f"i{n}", 0, key=str(n) if keyed else None, delay=HOUR) for n in range(1_500)]
    due = [each | {"priority": (-1, 4)[n % 2], "delay": 0} for n, each in enumerate(events[:10])]
    rig.publish(*due, *events[10:])
    rig.pump()
    listed = rig.operations.queue("acme", "f", limit=10).waiting
    assert {each.id for each in listed} == {each["id"] for each in due}
    rig.ask_move("pro")
    rig.step_until(lambda: rig.contents("pro", fields=()))
    assert rig.operations.account("acme").move.left > 400
    assert_highest_first(due, [lease.id for lease in rig.lease(100)])
    rig.finish()
    assert rig.operations.account("acme").queued == 1_490


@pytest.mark.parametrize("priority", [6, -6, 1.5, "high"])
def test_a_wrong_one_is_refused_by_name(priority):
    with pytest.raises(InvalidInput, match="priority"):
        MovingRig().publish(item("a", priority))
