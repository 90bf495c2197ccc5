"""A burst of a key's debounced items gives one run, with the newest data."""

import json
from functools import partial

import pytest

from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.records import FunctionName
from tests.support.moving import HOUR, MovingRig

KEY_QUEUE = layout.key_queue_id(layout.function_id(FunctionName("acme", "default", "f")), "doc")


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


def edit(id, **fields):
    return {"account": "acme", "function": "f", "id": id, "key": "doc", "debounce": 5} | fields


def send(rig, id, **fields):
    rig.publish(edit(id, **fields))
    rig.pump()


def told(rig, id):
    found = rig.operations.explain("acme", "f", id)
    return found.state, found.reason, found.skipped_by


def ids(leases):
    return [lease.id for lease in leases]


@pytest.mark.parametrize("together", [1, 7, 50])
def test_fifty_edits_give_one_run_with_the_last_data(rig, together):
    for n in range(50):
        rig.publish(edit(f"e{n}", data=[n, "x" * 3_000]))
        if (n + 1) % together == 0:
            rig.pump()
        rig.clock.advance(0.02)
    rig.wait(4.9)
    assert (rig.lease(), told(rig, "e49")[1]) == ([], "not_due")
    rig.wait(0.1)
    assert [json.loads(bytes(lease.data))[0] for lease in rig.drain()] == [49]
    assert told(rig, "e48")[:2] == told(rig, "e0")[:2] == ("skipped", "debounce")
    assert rig.service.skips == {("free", "debounce"): 49}
    assert not [key for key in rig.rows("free") if key[:1] in (layout.PAYLOADS, layout.KEY_QUEUES)]


def test_other_keys_and_plain_items_are_left_alone(rig):
    rig.publish(edit("plain", debounce=None), edit("other", key="doc-2"), edit("a"), edit("b"))
    rig.wait(5)
    assert rig.run_all() == {"plain": 1, "other": 1, "b": 1}


def test_edits_that_never_pause_give_a_run_every_max_delay(rig):
    ran = []
    for second in range(35):
        send(rig, str(second), max_delay=10)
        rig.advance(1)
        ran += ids(rig.drain())
    assert ran == ["9", "19", "29"]


def test_a_key_that_is_past_max_delay_keeps_its_place_through_edits():
    rig = MovingRig()
    send(rig, "first", max_delay=5)
    rig.advance(6)
    rig.publish(*(edit(f"k{n}", key=f"k{n}", debounce=None) for n in range(200)))
    rig.wait(1)
    send(rig, "last", max_delay=5)
    assert "last" in ids(rig.lease(20))


def test_an_edit_during_a_run_gives_exactly_one_more_and_never_beside_it(rig):
    send(rig, "a")
    rig.advance(5)
    running = rig.lease(ttl=100)
    send(rig, "b")
    send(rig, "c")
    rig.advance(10)
    assert rig.lease() == []
    found = rig.operations.explain("acme", "f", "c")
    assert (found.reason, found.behind) == ("key_busy", "a")
    assert told(rig, "a")[:2] == ("running", "running")
    rig.settle(running)
    assert rig.run_all() == {"c": 1}


@pytest.mark.parametrize("edited", ["during the run", "after it"])
@pytest.mark.parametrize("end", ["fail", "fatal", "snooze", "release", "expiry"])
def test_a_newer_item_replaces_one_that_did_not_finish(rig, edited, end):
    send(rig, "old")
    rig.advance(5)
    leases = rig.lease(ttl=2)
    if edited == "during the run":
        send(rig, "new")
    if end == "expiry":
        rig.wait(4)
    elif end == "fatal":
        rig.settle(leases, "fail", fatal=True)
    else:
        rig.settle(leases, end, **({} if end == "release" else {"delay": 1}))
    if edited == "after it":
        send(rig, "new")
    rig.command("redrive", "acme", function="f", id="old")
    rig.advance(HOUR)
    assert (rig.run_all(), told(rig, "old")) == ({"new": 1}, ("skipped", "debounce", "new"))


@pytest.mark.parametrize("newer", ["waiting", "running", "completed", "moved", "replayed"])
def test_an_older_event_that_comes_late_never_runs(newer):
    rig = MovingRig()
    rig.command("configure", "acme", weight=1)
    rig.send("pro", edit("old"))  # to be forwarded, once that database is back
    rig.engines["pro"].down = True
    rig.advance(1)
    send(rig, "new")
    rig.advance(5)
    leases = [] if newer == "waiting" else rig.lease()
    if newer not in ("waiting", "running"):
        rig.settle(leases)
        rig.pump()
    if newer == "replayed":
        rig.lose("free")
        rig.replay("free")
    if newer == "moved":
        rig.ask_move("pro")
    rig.engines["pro"].down = False
    rig.wait(10)
    rig.finish()
    assert ids(leases + rig.drain()) == ["new"]
    assert told(rig, "old") == ("skipped", "debounce", "new")


@pytest.mark.parametrize("snapshot", [False, True])
def test_max_delay_counts_from_the_first_through_a_replay_and_a_move(snapshot):
    rig = MovingRig()
    for id in "abc":
        send(rig, id, max_delay=10)
        if snapshot and id == "b":
            take_snapshot(rig.backend, "free")
        rig.advance(3)
    due = partial(rig.operations.explain, "acme", "f", "c")
    before = due()
    assert (before.due_at - before.enqueued_at).total_seconds() == 4
    rig.lose("free")
    rig.replay("free")
    rig.move("pro")
    rig.finish()
    assert due().due_at == before.due_at
    rig.advance(1)
    assert rig.run_all() == {"c": 1}


def test_a_repeated_event_replaces_nothing(rig):
    send(rig, "a")
    send(rig, "b")
    send(rig, "a")
    send(rig, "b")
    rig.advance(5)
    assert rig.run_all() == {"b": 1}


def test_an_ordered_key_keeps_its_order_when_max_delay_has_passed(rig):
    rig.command("configure", "acme", function="f", ordered=True)
    send(rig, "a", max_delay=5)
    rig.advance(6)
    send(rig, "plain", debounce=None)
    rig.advance(1)
    send(rig, "b", max_delay=5)
    assert ids(rig.drain()) == ["plain", "b"]


def test_a_key_runs_several_at_once_again_when_its_debounced_item_has_gone(rig):
    send(rig, "a")
    rig.enqueue("acme", count=3, id="plain", key="doc")
    assert len(rig.lease(10)) == 1
    rig.command("cancel", "acme", function="f", id="a")
    assert len(rig.lease(10)) == 2


@pytest.mark.parametrize("damage", ["lost", "left behind"])
@pytest.mark.parametrize("filed", [False, True])
def test_check_repairs_a_keys_list(damage, filed):
    rig = MovingRig()
    send(rig, "a")
    if filed:
        rig.file_pending()
    key = layout.scope_prefix(KEY_QUEUE) + layout.INFO
    value = rig.rows("free")[key]
    if damage == "lost":
        rig.engines["free"].transact(lambda tx: tx.clear(key))
    else:
        rig.command("cancel", "acme", function="f", id="a")
        rig.engines["free"].transact(lambda tx: tx.set(key, value))
    problems = rig.operations.check(repair=True).problems
    assert [(each.code, each.repaired) for each in problems] == [("wrong_exclusive", True)]
    assert rig.rows("free").get(key) == (value if damage == "lost" else None)
