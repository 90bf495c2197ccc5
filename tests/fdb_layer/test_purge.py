"""Purging: what it covers stops at once, and is cleared in the background."""

from contextlib import suppress
from functools import partial

import pytest

from fairlane import InvalidInput, Producer
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.scheduler import purging
from fairlane.fdb_layer import layout
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.leases import Result
from tests.support.moving import HOUR, Killed, MovingRig, kill_points, once


@pytest.fixture
def rig(engine):
    return MovingRig({"free": engine})


def purge(rig, **scope):
    """Apply one, and leave the clearing for the next `pump`."""
    rig.advance(0.001)
    rig.publish({"type": "purge", "account": "acme", **scope})
    rig.advance(0.001)
    rig.apply("free")
    rig.service.scan()


def ids(leases):
    return sorted(each.id for each in leases)


def expect_empty(rig):
    found = rig.operations.account("acme")
    assert (found.queued, found.running, found.dead, found.purging) == (0, 0, 0, False)
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("filed", [False, True])
@pytest.mark.parametrize(
    ("scope", "left"),
    [
        ({}, []),
        ({"env": "test"}, ["f", "f-j", "f-k", "g"]),
        ({"function": "f"}, ["g", "test"]),
        ({"env": "test", "function": "f"}, ["f", "f-j", "f-k", "g"]),
        ({"function": "f", "key": "k"}, ["f", "f-j", "g", "test"]),
    ],
)
def test_it_cancels_its_scope_and_nothing_else(rig, scope, left, filed):
    for id, fields in {
        "f": {},
        "f-k": {"key": "k"},
        "f-j": {"key": "j"},
        "g": {"function": "g", "key": "k"},
        "test": {"env": "test", "key": "k"},
    }.items():
        rig.enqueue("acme", id=id, **fields)
    rig.enqueue("other", id="other")
    if filed:
        rig.file_pending()
    purge(rig, **scope)
    early = rig.lease(50) + rig.lease(50)
    rig.settle(early)
    assert ids(early + rig.drain()) == sorted([*left, "other"])
    expect_empty(rig)


def test_items_in_every_state_end_as_cancelled(rig, monkeypatch):
    monkeypatch.setattr(purging, "_PAGE_ITEMS", 3)
    rig.furnish()
    rig.enqueue("acme", "ranked", 5, id="ranked", priority=2, key="k", delay=5)
    purge(rig)
    explain = partial(rig.operations.explain, "acme", "plain")
    for _ in ("before the clearing", "after it"):
        states = {id: explain(id).state for id in ("now", "large", "later", "retry", "dead")}
        assert set(states.values()) == {"cancelled"}
        assert explain("done").state == "completed"
        rig.pump()
    expect_empty(rig)
    assert not any(key.startswith(layout.PAYLOADS) for key in rig.rows("free"))
    rig.advance(HOUR + 1)
    assert rig.drain() == []
    assert rig.operations.account("acme").concurrency == 50


@pytest.mark.parametrize("cleared", [False, True])
def test_a_running_item_is_asked_to_stop_and_is_not_retried(rig, cleared):
    rig.enqueue("acme", count=2, id="r")
    failing, finishing = rig.lease(2)
    purge(rig)
    if cleared:
        rig.pump()
    assert rig.operations.explain("acme", "f", failing.id).reason == "cancelling"
    (reply,) = rig.service.settle([Result(failing.token, "extend")])
    assert reply.cancelled
    assert rig.settle([failing], "fail", delay=0) + rig.settle([finishing]) == ["ok", "ok"]
    assert rig.drain() == []
    states = [rig.operations.explain("acme", "f", x.id).state for x in (failing, finishing)]
    assert states == ["cancelled", "completed"]
    expect_empty(rig)


@pytest.mark.parametrize("count", [1, 100])
def test_an_item_that_was_still_in_the_log_never_starts(rig, count):
    rig.enqueue("acme", id="first")
    purge(rig, function="f")
    rig.enqueue("acme", id="known")
    assert ids(rig.drain()) == ["known"]
    events = [{"account": "acme", "function": "f", "id": f"old{n}"} for n in range(count)]
    rig.publish(*events, bulk=True)
    rig.advance(0.001)
    rig.publish(
        {"type": "purge", "account": "acme"}, {"account": "acme", "function": "f", "id": "new"}
    )
    rig.apply("free")  # the `events` lane first
    rig.service.scan()
    assert rig.operations.explain("acme", "f", "old0").state == "cancelled"
    assert ids(rig.drain()) == ["new"]
    expect_empty(rig)


def test_an_id_stays_taken_for_the_window_as_after_a_cancel(rig):
    rig.enqueue("acme", count=2, id="x")
    purge(rig)
    rig.publish({"account": "acme", "function": "f", "id": "x0"})
    rig.apply("free")
    rig.advance(rig.config.dedupe_window.ms / 1000 + 1)
    rig.enqueue("acme", id="x1")
    assert ids(rig.drain()) == ["x1"]


@pytest.mark.parametrize("earlier", [{}, {"singleton": "skip"}])
def test_a_purged_item_holds_no_singleton_s_key(rig, earlier):
    rig.enqueue("acme", id="old", key="k", **earlier)
    purge(rig)
    rig.enqueue("acme", id="new", key="k", singleton="skip")
    assert ids(rig.drain()) == ["new"]


def test_a_long_backlog_holds_up_no_other_function_or_account(rig, monkeypatch):
    monkeypatch.setattr(purging, "_PAGE_ITEMS", 20)
    rig.enqueue("acme", "large", 300, id="old")
    rig.enqueue("acme", "small", priority=1)
    purge(rig)
    rig.publish(
        {"account": "acme", "function": "small", "id": "behind", "priority": 1},
        {"account": "other", "function": "f", "id": "other"},
    )
    rig.apply("free")
    started = []
    for _ in range(3):
        started += rig.lease(10)
        rig.timers["free"].step()
    assert ids(started) == ["behind", "other"]
    found = rig.operations.account("acme")
    assert found.purging and 200 < found.queued < 300 and found.purged_at
    assert rig.operations.check().problems == []


@pytest.mark.parametrize("step", range(0, 12, 2))
@pytest.mark.parametrize("scope", [{}, {"function": "f", "key": "k"}])
def test_it_holds_at_any_step_of_a_move(step, scope, monkeypatch):
    monkeypatch.setattr("fairlane.fdb_layer.moves.transfers._BATCH_ROWS", 10)
    rig = MovingRig()
    rig.enqueue("acme", count=40, id="old", key="k")
    rig.ask_move("pro")
    for _ in range(step):
        rig.step()
    purge(rig, **scope)
    rig.publish({"account": "acme", "function": "f", "id": "new", "key": "k"})
    rig.apply("free"), rig.apply("pro")
    rig.service.scan()
    early = rig.lease(50)
    rig.settle(early)
    rig.finish()
    assert ids(early + rig.drain()) == ["new"]
    expect_empty(rig)


@pytest.mark.parametrize("into", ["free", "pro"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_replay_brings_no_purged_item_back(into, snapshot):
    rig = MovingRig()
    rig.enqueue("acme", count=100, id="old")
    purge(rig, function="f")
    rig.publish({"account": "acme", "function": "f", "id": "new"})
    rig.apply("free")
    if snapshot:
        take_snapshot(rig.backend, "free")
    if into == "free":
        rig.lose("free")
    rig.replay(into, source="free")
    early = rig.lease(50)
    rig.settle(early)
    rig.finish()
    assert ids(early + rig.drain()) == ["new"]
    expect_empty(rig)


def test_a_database_that_the_account_has_left_clears_nothing_after_its_replay():
    rig = MovingRig()
    rig.enqueue("acme", id="old")
    purge(rig)
    rig.move("pro")
    rig.finish()
    take_snapshot(rig.backend, "free")
    rig.lose("free")
    rig.replay("free")
    rig.move("free")
    rig.finish()
    expect_empty(rig)


@pytest.mark.parametrize(("scope", "runs"), [({"function": "row"}, True), ({}, False)])
def test_a_group_counts_its_purged_members_as_cancelled(rig, scope, runs):
    with Producer._on(rig.publisher) as producer:
        rows = [{"function": "row"}] * 30
        producer.enqueue_group("acme", rows, id="import", then={"function": "done"})
    rig.publisher = rig.backend.publisher()
    rig.pump()
    rig.settle(rig.lease(5))
    purge(rig, **scope)
    assert [each.function for each in rig.drain()] == ["done"] * runs
    found = rig.operations.group("acme", "import")
    assert (found.completed, found.cancelled) == (5, 25)
    expect_empty(rig)


def test_the_clearing_survives_a_kill_at_any_point(monkeypatch):
    monkeypatch.setattr(purging, "_PAGE_ITEMS", 4)
    for switch in kill_points(3):
        rig = MovingRig()
        rig.enqueue("acme", count=10, id="old", key="k")
        rig.publish(
            {"type": "purge", "account": "acme"}, {"account": "acme", "function": "f", "id": "new0"}
        )
        with rig.wired(switch), suppress(Killed):
            rig.pump()
        rig.restart()
        assert rig.run_all() == once("new", 1)
        expect_empty(rig)


def test_a_function_s_purge_is_swept_only_once_it_is_cleared():
    rig = MovingRig(dedupe_window=1)
    rig.enqueue("acme", count=100, id="old")
    purge(rig, function="f")
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])

    def sweep():
        for _ in range(4):
            rig.advance(700)
            rig.publish({"account": "other", "function": "f", "delay": 10 * HOUR})
            rig.apply("free")
            rig.service.scan()
            take_snapshot(rig.backend, "free")
            while sweeper.step():
                pass

    sweep()
    assert rig.lease(10) == []
    rig.pump()
    sweep()
    assert rig.operations.functions("acme").functions == []


def test_a_key_needs_its_function():
    with pytest.raises(InvalidInput, match="`key` needs `function`"):
        MovingRig().publish({"type": "purge", "account": "acme", "key": "k"})


def test_an_account_s_many_purges_hold_up_no_other_s():
    rig = MovingRig()
    rig.enqueue("other", count=3)
    rig.publish(
        *({"type": "purge", "account": "acme", "function": "f", "key": f"k{n}"} for n in range(150))
    )
    rig.apply("free")
    rig.advance(0.01)
    purge(rig, account="other")
    rig.timers["free"].step()
    found = rig.operations.account("other")
    assert (found.queued, found.purging) == (0, False)


def test_a_tick_that_its_jitter_puts_after_the_purge_runs():
    rig = MovingRig()
    rig.command("schedule", "acme", function="f", id="s", cron="0 * * * *", jitter=HOUR / 2)
    rig.wait(HOUR - rig.clock.now_ms() / 1000 % HOUR + 0.01)
    rig.drain()
    purge(rig)
    rig.wait(HOUR / 2)
    assert len(rig.drain()) == 1
