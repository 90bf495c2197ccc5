"""A group waits until each member's work is over, whichever item does it and whoever else waits."""

import pytest

from fairlane.dequeue.scheduler.groups import waiting
from fairlane.dequeue.scheduler.timers import HANDLERS
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.waiters import WAITERS_TIMER
from fairlane.ingest.groups import group_events
from fairlane.processors.replay.snapshot import take_snapshot
from tests.fdb_layer.test_groups import DAY, group, members, send, status, summaries, sweep
from tests.support.moving import MovingRig

# How a member of a second group comes to share one item with a member of the first.
SHARING = {
    "id": {"id": "row"},
    "skip": {"key": "k", "singleton": "skip"},
    "replace": {"key": "k", "singleton": "replace"},
    "debounce": {"key": "k", "debounce": 1},
}
WAYS = pytest.mark.parametrize("way", SHARING)
UPHEAVALS = pytest.mark.parametrize("upheaval", ["none", "kill", "move", "replay", "snapshot"])


def share(rig, way, *names, others=()):
    for name in names:
        items = [{"function": "row0", **SHARING[way]}, *others]
        send(rig, group_events("acme", items, name, {"function": "done"}))
        rig.advance(0.01)
    rig.wait(1)


def shake(rig, upheaval):
    rig.pump()
    here = rig.backend.directory.find(["acme"])["acme"].database
    if upheaval == "kill":
        rig.restart()
    elif upheaval == "move":
        rig.move("pro" if here == "free" else "free")
    elif upheaval != "none":
        if upheaval == "snapshot":
            take_snapshot(rig.backend, here)
        rig.lose(here)
        rig.replay(here)
    rig.finish()
    rig.wait(2)


def told(rig):
    """By group, the counts of the `then` items that are due."""
    rig.pump()
    leases = rig.lease(100, functions=["done"])
    rig.settle(leases)
    ends = ("completed", "dead", "cancelled", "skipped")
    return {x.id: {end: n for end in ends if (n := getattr(x.group, end))} for x in leases}


def redrive(rig, lease):
    rig.command("redrive", "acme", function=lease.function, id=lease.id)


@UPHEAVALS
def test_a_member_that_is_redriven_is_waited_for_again(upheaval):
    rig = MovingRig()
    send(rig, group(2))
    for _ in range(2):
        (first,) = rig.lease(functions=["row0"])
        rig.settle([first], "fail", fatal=True)
        shake(rig, upheaval)
        assert (status(rig).dead, status(rig).pending) == (1, 1)
        redrive(rig, first)
        shake(rig, upheaval)
    rig.settle(rig.lease(functions=["row1"]))
    assert (summaries(rig), status(rig).dead) == ([], 0)
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 2, "completed": 2}]


@pytest.mark.parametrize(
    ("events", "end"),
    [(["discard"], "dead"), (["cancel"], "dead"), (["redrive", "cancel"], "cancelled")],
)
@pytest.mark.parametrize("way", ["id", "skip"])
def test_a_dead_letter_that_is_removed_counts_as_dead(way, events, end):
    rig = MovingRig()
    share(rig, way, "a", "b", others=[{"function": "row1"}])
    (lease,) = rig.lease(functions=["row0"])
    rig.settle([lease], "fail", fatal=True)
    for kind in events:
        rig.command(kind, "acme", function="row0", id=lease.id)
    shake(rig, "replay")
    rig.settle(members(rig))
    assert told(rig) == {name: {"completed": 1, end: 1} for name in "ab"}


@WAYS
@UPHEAVALS
def test_each_then_runs_after_the_item_that_does_its_members_work(way, upheaval):
    rig = MovingRig()
    share(rig, way, "a", "b", "c")
    shake(rig, upheaval)
    assert told(rig) == {}
    (lease,) = members(rig)
    assert told(rig) == {}
    rig.settle([lease])
    shake(rig, upheaval)
    assert told(rig) == {
        name: {"completed" if lease.id in ("row", f"{name}/0") else "skipped": 1} for name in "abc"
    }


@pytest.mark.parametrize("way", ["id", "skip", "debounce"])
def test_any_number_of_groups_wait_for_one_item(engine, way, monkeypatch):
    monkeypatch.setattr(waiting, "_TOLD_ITEMS", 3)
    rig = MovingRig({"free": engine})
    names = [f"g{number}" for number in range(20)]
    share(rig, way, *names)
    shake(rig, "replay")
    shake(rig, "move")
    assert told(rig) == {}
    rig.settle(members(rig), "fail", fatal=True)
    assert told(rig) == {name: {"dead": 1} for name in names}
    assert sorted(x.function for x in rig.operations.functions("acme").functions) == [
        "done",
        "row0",
    ]


@WAYS
def test_a_redrive_just_before_the_last_member_ends_holds_every_group(way, monkeypatch):
    monkeypatch.setattr(waiting, "_TOLD_ITEMS", 1)
    rig = MovingRig()
    names = [f"g{number}" for number in range(18)]
    share(rig, way, *names, others=[{"function": "row1"}])
    (lease,) = rig.lease(functions=["row0"])
    rig.settle([lease], "fail", fatal=True)
    rig.pump()
    last = members(rig)
    rig.publish({"type": "redrive", "account": "acme", "function": "row0", "id": lease.id})
    rig.apply("free")
    rig.service.scan()
    rig.settle(last)
    assert told(rig) == {}
    rig.settle(members(rig))
    found = told(rig)
    assert (len(found), [each for each in found.values() if "dead" in each]) == (18, [])


def test_a_member_waits_through_edits_of_no_group_for_longer_than_the_window():
    rig = MovingRig()
    edit = {"function": "row0", "key": "k", "debounce": 5 * DAY}
    send(rig, group_events("acme", [edit], "g", {"function": "done"}))
    for _ in range(3):
        rig.publish({"account": "acme", **edit})
        sweep(rig, 3 * DAY)
    shake(rig, "move")
    rig.wait(3 * DAY)
    assert told(rig) == {}
    rig.settle(members(rig))
    assert told(rig) == {"g": {"skipped": 1}}
    sweep(rig, 9 * DAY)
    sweep(rig, 9 * DAY)
    node = layout.account_id("acme")
    spaces = tuple(x + node for x in (layout.GROUPS, layout.WAITERS, layout.RECORDS))
    assert [key for key in rig.rows("pro") if key.startswith(spaces)] == []


@pytest.mark.parametrize(("outcome", "first"), [("complete", "completed"), ("release", None)])
def test_a_member_that_is_replaced_as_it_runs(outcome, first):
    rig = MovingRig()
    share(rig, "replace", "a")
    running = members(rig, ttl=600)
    share(rig, "replace", "b")
    rig.settle(running, outcome)
    assert told(rig) == ({"a": {first: 1}} if first else {})
    rig.settle(members(rig))
    assert told(rig) == {"b": {"completed": 1}} | ({} if first else {"a": {"skipped": 1}})


@WAYS
@UPHEAVALS
@pytest.mark.parametrize(("cancelled", "other"), ["ab", "ba"])
def test_cancelling_one_group_cancels_nothing_that_another_needs(way, upheaval, cancelled, other):
    rig = MovingRig()
    share(rig, way, "a", "b")
    rig.command("cancel_group", "acme", id=cancelled)
    shake(rig, upheaval)
    assert told(rig) == {cancelled: {"cancelled": 1}}
    (lease,) = members(rig)
    rig.settle([lease])
    assert told(rig)[other] in ({"completed": 1}, {"skipped": 1})


@WAYS
@pytest.mark.parametrize("step", [1, -1])
def test_the_item_is_cancelled_with_the_last_group_that_needs_it(way, step):
    rig = MovingRig()
    names = [f"g{number}" for number in range(18)]
    share(rig, way, *names)
    for name in names[::step]:
        rig.command("cancel_group", "acme", id=name)
    assert (members(rig), told(rig)) == ([], {name: {"cancelled": 1} for name in names})
    assert rig.operations.check().problems == []


@WAYS
def test_a_shared_item_that_is_running_is_not_asked_to_stop_until_none_needs_it(way):
    rig = MovingRig()
    share(rig, way, "a", "b")
    (lease,) = members(rig, ttl=600)
    for name, reason in (("a", "running"), ("b", "cancelling")):
        rig.command("cancel_group", "acme", id=name)
        rig.wait(2)
        assert rig.operations.explain("acme", "row0", lease.id).reason == reason
    rig.settle([lease], "release")
    assert told(rig) == {name: {"cancelled": 1} for name in "ab"}


@pytest.mark.parametrize("way", ["skip", "debounce"])
def test_a_cancel_leaves_a_stand_in_that_is_in_no_group(way):
    rig = MovingRig()
    plain = {"account": "acme", "function": "row0", "id": "plain", **SHARING[way]}
    rig.publish(plain | {"id": "first"} if way == "debounce" else plain)
    share(rig, way, "a")
    rig.publish(plain)
    rig.command("cancel_group", "acme", id="a")
    rig.wait(1)
    assert (told(rig), rig.run_all()) == ({"a": {"cancelled": 1}}, {"plain": 1})


@WAYS
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_late_member_of_a_cancelled_group_takes_nothing_from_another(way, order):
    rig = MovingRig()
    rig.command("cancel_group", "acme", id="a")
    share(rig, way, *order)
    share(rig, way, "a")
    shake(rig, "replay")
    rig.settle(members(rig))
    assert told(rig) == {"a": {"cancelled": 1}, "b": {"completed": 1}}


def test_a_purge_of_the_stand_in_ends_those_that_wait_for_it():
    rig = MovingRig()
    share(rig, "skip", "a", "b")
    rig.command("purge", "acme", function="row0")
    assert told(rig) == {name: {"cancelled": 1} for name in "ab"}


@pytest.mark.parametrize("way", ["skip", "debounce"])
@pytest.mark.parametrize("page", [1, 200])
def test_a_move_right_after_a_replay_leaves_no_member_untold(way, page, monkeypatch):
    monkeypatch.setattr(waiting, "_TOLD_ITEMS", page)
    rig = MovingRig()
    share(rig, way, "first", "second")

    def late_at_the_source(state, timers):
        if state.database == "pro":
            return waiting.tell_waiters(state, timers)
        for timer in timers:
            state.timers.set(timer.kind, state.now_ms + 60_000, timer.subject)

    monkeypatch.setitem(HANDLERS, WAITERS_TIMER, late_at_the_source)
    rig.lose("free")
    rig.replay("free")
    rig.move("pro")
    rig.finish()
    rig.wait(2)
    assert rig.settle(rig.lease(functions=["row0"])) == ["ok"]
    rig.wait(2)
    assert sorted(told(rig)) == ["first", "second"]
