"""Pauses that end by themselves, an operator's and a handler's."""

from datetime import timedelta

import pytest

from fairlane import Executor, InvalidInput, Snooze
from fairlane._operations import Operations
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import all_rows
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.times import to_datetime
from fairlane.testing import MemoryQueue
from tests.support.rig import Rig

SCOPES = {
    "account": {},
    "environment": {"env": "default"},
    "function": {"function": "f"},
    "key": {"function": "f", "key": "k"},
}
LEVELS = ["key", "function", "account"]


def ran(rig, after=0):
    rig.advance(after)
    return sorted(lease.id for lease in rig.drain())


def sweep(rig):
    sweeper = Sweeper(rig.backend, rig.service.owners["free"])
    for _ in range(4):
        rig.advance(1_000)
        rig.command("configure", "zenith", weight=2)
        take_snapshot(rig.backend, "free")
        while sweeper.step():
            pass


def snoozed(rig, level, delay=30):
    """One item of `f` and `k` has paused `level`, and another waits."""
    rig.enqueue("acme", key="k", id="a")
    leases = rig.lease()
    rig.enqueue("acme", key="k", id="b")
    assert rig.settle(leases, "snooze", delay=delay, pause=level) == ["ok"]
    rig.pump()


@pytest.mark.parametrize("level", SCOPES)
def test_an_operators_pause_ends_after_its_duration(engine, level):
    rig = Rig({"free": engine})
    rig.enqueue("acme", key="k", id="before")
    rig.command("configure", "acme", **SCOPES[level], paused=True, duration=600)
    rig.enqueue("acme", key="k", id="during")
    operations = Operations(rig.backend)
    why = operations.explain("acme", "f", "during")
    until = to_datetime(rig.clock.now_ms() + 600_000)
    assert (why.reason, why.level, why.until) == ("paused", level, until)
    assert operations.account("acme").paused_until == (until if level == "account" else None)
    assert ran(rig, 599.9) == []
    assert ran(rig, 0.1) == ["before", "during"]
    assert operations.check().ok


@pytest.mark.parametrize(
    ("level", "others"), [("key", ["function", "key"]), ("function", ["function"]), ("account", [])]
)
@pytest.mark.parametrize("filed", [False, True])
def test_a_snooze_closes_its_scope_and_no_other_across_a_restart(engine, level, others, filed):
    rig, count = Rig({"free": engine}), 50
    rig.enqueue("acme", key="k", count=count)
    if filed:
        rig.file_pending()
    leases = rig.lease()
    rig.enqueue("acme", key="other", id="key")
    rig.enqueue("acme", "g", key="k", id="function")
    rig.enqueue("zenith", key="k", id="account")
    assert rig.settle(leases, "snooze", delay=30, pause=level) == ["ok"]
    assert ran(rig) == ["account", *others]
    rig.restart()
    assert ran(rig, 29.9) == []
    assert len(ran(rig, 0.1)) == count + 2 - len(others)
    assert Operations(rig.backend).check().ok


def test_a_shorter_snooze_does_not_shorten_a_pause_and_a_longer_one_lengthens_it():
    rig = Rig()
    rig.enqueue("acme", key="k", count=4)
    for lease, delay in zip(rig.lease(3), (10, 30, 5), strict=True):
        rig.settle([lease], "snooze", delay=delay, pause="key")
    assert ran(rig, 29) == []
    assert len(ran(rig, 1)) == 4


@pytest.mark.parametrize("duration", [None, 600])
@pytest.mark.parametrize("applied_first", [True, False])
def test_a_snooze_does_not_end_an_operators_pause(duration, applied_first):
    rig = Rig()
    rig.enqueue("acme")
    leases = rig.lease()
    rig.publish({"type": "configure", "account": "acme", "paused": True, "duration": duration})
    if applied_first:
        rig.pump()
    rig.advance(1)
    rig.settle(leases, "snooze", delay=30, pause="account")
    assert ran(rig, 598) == []
    assert len(ran(rig, 1)) == (duration is not None)


def test_an_operators_last_word_holds():
    rig = Rig()
    snoozed(rig, "account")
    rig.command("configure", "acme", paused=None)
    assert ran(rig) == ["b"]
    rig.command("configure", "acme", paused=True, duration=5)
    rig.command("configure", "acme", paused=True)
    assert ran(rig, 100) == []
    rig.command("configure", "acme", paused=True, duration=5)
    assert ran(rig, 5) == ["a"]
    snoozed_again = rig.enqueue("acme", count=2)
    rig.settle(rig.lease(), "snooze", delay=30, pause="account")
    assert ran(rig) == []
    assert ran(rig, 30) == sorted(snoozed_again)


def test_a_lost_lease_or_an_item_with_no_key_pauses_nothing():
    rig = Rig()
    rig.enqueue("acme", id="i", count=2)
    leases = rig.lease()
    assert rig.settle(leases, "snooze", delay=30, pause="key") == ["ok"]
    rig.settle(leases, "snooze", delay=30, pause="account")
    assert len(ran(rig)) == 1


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("upheaval", ["move", "replay", "snapshot", "takeover"])
def test_a_pause_follows_its_account(level, upheaval):
    rig = Rig(metadata={"database": "pro"})
    snoozed(rig, level)
    if upheaval == "move":
        rig.command("move", "acme", to="pro")
    elif upheaval == "takeover":
        replay(rig.backend, "pro", "free", pause=lambda _: rig.pump())
    else:
        if upheaval == "snapshot":
            take_snapshot(rig.backend, "free")
        rig.engines["free"].wipe()
        replay(rig.backend, "free")
        rig.restart()
    assert ran(rig, 29) == []
    assert ran(rig, 1) == ["a", "b"]


@pytest.mark.parametrize("level", LEVELS)
def test_an_item_that_a_move_waits_for_can_still_pause(level):
    rig = Rig()
    rig.enqueue("acme", key="k", id="a")
    leases = rig.lease(ttl=100)
    rig.command("move", "acme", to="pro")
    rig.enqueue("acme", key="k", id="b")
    rig.settle(leases, "snooze", delay=30, pause=level)
    assert ran(rig, 29) == []
    assert ran(rig, 1) == ["a", "b"]


def test_an_ended_pause_of_a_key_is_swept_away():
    rig = Rig(dedupe_window=60)
    snoozed(rig, "key")
    assert ran(rig, 30) == ["a", "b"]
    sweep(rig)
    database = rig.databases["free"]
    assert not [*all_rows(database, layout.KEY_QUEUES), *all_rows(database, layout.TIMERS)]


def test_after_a_429_no_item_of_the_key_calls_for_30_seconds():
    queue, executor, calls = MemoryQueue(), Executor(), []
    start = queue.now()

    @executor.function("call")
    def call(item):
        calls.append((item.key, queue.now() - start))
        if item.key == "limited" and queue.now() == start:
            raise Snooze(30, pause="key")

    event = {"account": "acme", "function": "call"}
    queue.producer().enqueue_many([event | {"key": "limited"}] * 50 + [event | {"key": "free"}] * 5)
    queue.drain(executor, within=60)
    now, later = timedelta(0), timedelta(seconds=30)
    assert sorted(calls) == [("free", now)] * 5 + [("limited", now)] + [("limited", later)] * 50


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"weight": 2, "duration": 5}, "needs `paused`"),
        ({"paused": False, "duration": 5}, "needs `paused`"),
        ({"paused": True, "duration": -1}, "duration"),
    ],
)
def test_a_duration_that_makes_no_sense_is_refused(fields, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        Rig().command("configure", "acme", **fields)


def test_an_unknown_level_is_refused_where_it_is_raised():
    with pytest.raises(InvalidInput, match="`pause` must be"):
        Snooze(30, pause="queue")


def test_the_timer_of_a_pause_that_was_resumed_and_swept_away_does_nothing():
    rig = Rig(dedupe_window=60)
    rig.command("configure", "acme", **SCOPES["key"], paused=True, duration=100_000)
    rig.command("configure", "acme", **SCOPES["key"], paused=None)
    sweep(rig)
    assert not [*all_rows(rig.databases["free"], layout.FUNCTIONS)]
    assert ran(rig, 100_000) == []
    assert rig.next_wake_ms() is None
