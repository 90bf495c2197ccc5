"""A group's `then` runs once, after each member has ended, whatever happens meanwhile."""

from random import Random

import msgspec
import pytest

from fairlane import NotFound
from fairlane.dequeue.scheduler.groups import ending
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import Faults, SimulatedEngine
from fairlane.ingest.groups import group_events
from tests.support.moving import MovingRig
from tests.support.sweeping import sweep

DAY = 86_400


def group(size, id="g", then=True, **fields):
    items = [{"function": f"row{n % 2}", **fields} for n in range(size)]
    return list(group_events("acme", items, id, {"function": "done"} if then else None))


def send(rig, events, bulk=None):
    rig.publisher.publish(list(events), bulk)
    rig.pump()


def members(rig, count=500, **fields):
    return rig.lease(count, functions=["row0", "row1"], **fields)


def summaries(rig):
    """Run the `then` items that are due, and return each one's counts that are not 0."""
    rig.pump()
    leases = rig.lease(100, functions=["done"])
    rig.settle(leases)
    counts = [msgspec.structs.asdict(lease.group) for lease in leases]
    return [{name: n for name, n in each.items() if n and name != "id"} for each in counts]


def status(rig, id="g"):
    return rig.operations.group("acme", id)


def test_then_has_the_count_of_each_way_to_end(engine):
    rig = MovingRig({"free": engine})
    items = [{"function": "row0", "id": id} for id in ("ok", "retried", "dead", "cancelled")]
    items.append({"function": "late", "start_within": 1})
    send(rig, group_events("acme", items, "g", {"function": "done", "data": 7}))
    rig.command("cancel", "acme", function="row0", id="cancelled")
    leases = {lease.id: [lease] for lease in members(rig)}
    rig.settle(leases["ok"])
    rig.settle(leases["dead"], "fail", fatal=True)
    rig.settle(leases["retried"], "fail", delay=0)
    rig.wait(2)
    told = rig.operations.explain("acme", "done", "g")
    assert (told.state, told.reason, told.due_at, told.group) == ("queued", "group", None, "g")
    assert "1 of its 5" in told.message
    assert (summaries(rig), status(rig).pending, status(rig).finished) == ([], 1, False)
    rig.settle(members(rig))
    rig.pump()
    rig.command("redrive", "acme", function="row0", id="dead")  # too late for `then`
    rig.settle(members(rig))
    (first,) = rig.lease(functions=["done"])
    rig.settle([first], "fail", delay=0)
    assert summaries(rig) == [{"size": 5, "completed": 2, "dead": 1, "cancelled": 1, "skipped": 1}]
    assert (summaries(rig), status(rig).finished) == ([], True)
    assert rig.operations.check().problems == []


def test_an_empty_group_ends_at_once():
    rig = MovingRig()
    send(rig, group(0))
    assert summaries(rig) == [{}]


def test_then_waits_for_members_that_are_still_in_the_log_and_ignores_a_reschedule():
    rig = MovingRig()
    *rows, then = group(4)
    send(rig, [then, *rows[:3]])
    rig.command("reschedule", "acme", function="done", id="g", delay=0)
    rig.settle(members(rig))
    assert summaries(rig) == []
    send(rig, rows[3:], bulk=True)
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 4, "completed": 4}]


def test_a_publish_that_is_repeated_after_half_of_it_has_run_adds_nothing():
    rig = MovingRig()
    send(rig, group(8)[:5])
    leases = members(rig, 4)
    rig.settle(leases[:1])
    rig.settle(leases[1:2], "fail", fatal=True)
    for _ in range(2):
        rig.wait(1)
        send(rig, group(8))
    rig.settle(members(rig))
    assert summaries(rig) == []
    rig.settle(leases[2:])
    assert summaries(rig) == [{"size": 8, "completed": 7, "dead": 1}]
    send(rig, group(8))
    assert rig.drain() == []


@pytest.mark.parametrize("state", ["pending", "filed", "running", "running, filed", "completed"])
def test_a_member_that_is_a_duplicate_ends_with_the_item_that_it_meets(engine, state):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", "row0", id="a")
    if state.endswith("filed"):
        rig.file_pending()
    leases = members(rig) if state not in ("pending", "filed") else []
    if state == "completed":
        rig.settle(leases)
    send(
        rig, group_events("acme", [{"function": "row0", "id": "a"}] * 2, "g", {"function": "done"})
    )
    if state != "completed":
        assert summaries(rig) == []
        assert rig.settle(leases or members(rig)) == ["ok"]
    assert summaries(rig) == [{"size": 2, "completed": 2}]
    assert rig.drain() == []


def test_a_cancel_ends_waiting_running_and_late_members(engine, monkeypatch):
    monkeypatch.setattr(ending, "_CHANGED_ITEMS", 2)
    monkeypatch.setattr(ending, "_SEARCHED_SEATS", 2)
    rig = MovingRig({"free": engine})
    *rows, then = group(12)
    send(rig, [*rows[:10], then])
    leases = members(rig, 3)
    rig.settle(leases[:1])
    rig.settle(leases[1:2], "fail", fatal=True)
    rig.command("cancel_group", "acme", id="g")
    rig.publisher.publish(rows[:11])
    rig.apply("free")
    rig.service.scan()
    assert (members(rig), summaries(rig), status(rig).was_cancelled) == ([], [], True)
    rig.settle(leases[2:], "release")
    assert summaries(rig) == [{"size": 12, "completed": 1, "dead": 1, "cancelled": 10}]
    rig.move("pro")
    rig.finish()
    send(rig, rows)
    assert (rig.drain(), len(rig.operations.dead().dead), status(rig).cancelled) == ([], 1, 10)
    assert len(rig.operations.items("acme").items) == 13


@pytest.mark.parametrize("steps", range(0, 12, 2))
def test_members_may_end_on_both_sides_of_a_move(steps):
    rig = MovingRig()
    send(rig, group(9))
    rig.settle(members(rig, 2))
    rig.settle(members(rig, 1), "fail", fatal=True)
    running = members(rig, 1, ttl=600)
    rig.ask_move("pro")
    for _ in range(steps):
        rig.step()
    rig.settle(members(rig))
    assert summaries(rig) == []
    rig.settle(running)
    rig.finish()
    rig.wait(1)
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 9, "completed": 8, "dead": 1}]
    assert not [key for key in rig.rows("free") if key.startswith(layout.GROUPS)]
    rig.move("free")
    rig.finish()
    assert (rig.drain(), status(rig).completed) == ([], 8)


def test_a_replay_at_each_stage_counts_each_member_once():
    rig = MovingRig()

    def rebuild():
        rig.pump()
        rig.lose("free")
        rig.replay("free")
        rig.pump()

    send(rig, group(4))
    rig.settle(members(rig, 1), "fail", fatal=True)
    rig.settle(members(rig, 2))
    rebuild()
    assert (summaries(rig), status(rig).pending) == ([], 1)
    rig.settle(members(rig))
    rebuild()
    assert summaries(rig) == [{"size": 4, "completed": 3, "dead": 1}]
    rebuild()
    assert rig.drain() == []


def test_a_group_outlasts_the_dedupe_window_and_then_leaves_nothing():
    rig = MovingRig()
    items = [{"function": "row0"}, {"function": "row1", "delay": 5 * DAY}]
    send(rig, group_events("acme", items, "g", {"function": "done"}))
    rig.settle(members(rig))
    sweep(rig, 6 * DAY)
    rig.move("pro")
    rig.finish()
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 2, "completed": 2}]
    sweep(rig, 6 * DAY)
    with pytest.raises(NotFound):
        status(rig)
    assert rig.operations.items("acme").items == []


def test_an_id_that_is_used_again_after_the_window_is_a_new_group():
    rig = MovingRig()
    send(rig, group(3))
    rig.command("cancel_group", "acme", id="g")
    assert summaries(rig) == [{"size": 3, "cancelled": 3}]
    rig.wait(DAY + 1)
    *rows, then = group(2)
    send(rig, [then])
    rig.move("pro")
    rig.finish()
    assert summaries(rig) == []
    send(rig, rows)
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 2, "completed": 2}]


def test_commits_with_unknown_results_count_nothing_twice():
    rig = MovingRig({"free": SimulatedEngine(Faults(Random(1), conflict=0.2, unknown=0.3))})
    send(rig, group(30))
    while leases := members(rig, 4):
        rig.settle(leases)
    assert summaries(rig) == [{"size": 30, "completed": 30}]


def test_members_that_a_purge_or_their_own_options_drop_are_counted():
    rig = MovingRig()
    items = [{"function": "row0", "key": "k", "singleton": "skip"}] * 3 + [{"function": "row1"}] * 3
    *rows, then = group_events("acme", items, "g", {"function": "done"})
    send(rig, [*rows[:4], then])
    rig.publisher.publish(rows[4:], bulk=True)
    rig.advance(1)
    rig.command("purge", "acme", function="row1")
    rig.settle(members(rig))
    assert summaries(rig) == [{"size": 6, "completed": 1, "skipped": 2, "cancelled": 3}]


@pytest.mark.parametrize(("large", "small"), [("acme", "other"), ("other", "acme")])
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_long_cancel_holds_up_no_other_group(large, small, cancelled, monkeypatch):
    monkeypatch.setattr(ending, "_CHANGED_ITEMS", 2)
    rig = MovingRig()
    send(rig, group_events(large, [{"function": "row0"}] * 100, "g", None))
    rig.publish({"type": "cancel_group", "account": large, "id": "g"})
    rig.publisher.publish(
        list(group_events(small, [{"function": "row1"}] * cancelled, "g", {"function": "done"}))
    )
    if cancelled:
        rig.publish({"type": "cancel_group", "account": small, "id": "g"})
    rig.apply("free")
    rig.service.scan()
    for _ in range(6):
        rig.advance(0.01)
        rig.timers["free"].step()
    assert [each.account for each in rig.lease(functions=["done"])] == [small]


@pytest.mark.parametrize("failover", [False, True])
def test_no_member_starts_while_a_long_cancel_is_under_way(monkeypatch, failover):
    monkeypatch.setattr(ending, "_CHANGED_ITEMS", 2)
    rig = MovingRig()
    send(rig, group(12))
    rig.enqueue("acme", "row0", id="plain")
    rig.publish({"type": "cancel_group", "account": "acme", "id": "g"})
    rig.apply("free")
    rig.service.scan()
    started = []
    for _ in range(8):
        if failover:
            rig.restart()
            rig.service.scan()
        started += members(rig)
        rig.timers["free"].step()
    assert [each.id for each in started] == ["plain"]
    assert summaries(rig) == [{"size": 12, "cancelled": 12}]
