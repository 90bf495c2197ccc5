"""One account's bad rows, or a rule that raises for it, stop only that account, until repaired."""

import pytest

from fairlane.dequeue.scheduler import arrivals, leasing, results, sweeping, timers
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.timers import PAUSE_END
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.records import FunctionName
from tests.support.aside import aside, engine_of, last_key, put, raising, settle_down
from tests.support.moving import MovingRig

BAD = layout.account_id("bad")
FUNCTION = layout.function_id(FunctionName("bad", "default", "f"))
GOOD = [f"good{n}" for n in range(3)]


@pytest.fixture
def rig():
    return MovingRig()


def publish(rig, id, **fields):
    rig.publish(*({"account": x, "function": "f", "id": id, **fields} for x in ("bad", *GOOD)))
    settle_down(rig)


def run_all(rig):
    done = []
    for _ in range(3):
        settle_down(rig)
        done += [(each.account, each.id) for each in rig.drain()]
    return sorted(done)


def of(accounts, *ids):
    return sorted((account, id) for account in accounts for id in ids)


@pytest.mark.parametrize(
    ("prefix", "filed", "value"),
    [
        (layout.RECORDS + FUNCTION, False, None),
        (layout.RECORDS + FUNCTION, False, b"\xc1"),
        (layout.FUNCTIONS + FUNCTION + layout.INFO, False, b"\xc1"),
        (layout.FUNCTIONS + FUNCTION + layout.INFO, False, None),
        (layout.KEY_QUEUES + FUNCTION, True, b"\xc1"),
    ],
    ids=["no record", "bad record", "bad function", "no function", "bad filed item"],
)
def test_a_bad_row_stops_only_its_account_which_loses_nothing(rig, prefix, filed, value):
    publish(rig, "first", key="k")
    if filed:
        rig.file_pending()
    old = put(rig, key := last_key(rig, prefix), value)
    rig.restart()
    assert run_all(rig) == of(GOOD, "first")
    assert aside(rig) == ["bad"]
    for id in ("second", "cancelled"):
        publish(rig, id)
    rig.command("cancel", "bad", function="f", id="cancelled")
    epoch = rig.service.owners["free"].holder.epoch
    settle_down(rig, 60)
    assert rig.service.owners["free"].holder.epoch == epoch  # the retry cost nobody a reload
    assert run_all(rig) == of(GOOD, "second", "cancelled")
    assert not rig.operations.check().ok
    assert rig.operations.status().databases[0].set_aside == ["bad"]
    rig.restart()
    put(rig, key, old)
    settle_down(rig, 60)
    assert run_all(rig) == of(["bad"], "first", "second")
    assert aside(rig) == []
    assert rig.operations.check().problems == []


def test_it_is_reported_and_a_repair_resumes_it_at_once(engine):
    rig = MovingRig({"free": engine})
    publish(rig, "lost")
    publish(rig, "whole")
    put(rig, layout.record_key(FUNCTION, "lost"), None)
    rig.restart()
    publish(rig, "later")
    status = rig.operations.status().databases[0]
    assert status.set_aside == ["bad"]
    assert "a roster lists an item" in status.warnings[0]
    for id in ("whole", "later"):
        assert rig.operations.explain("bad", "f", id).reason == "set_aside"
    with pytest.raises(Unavailable, match="set aside"):
        rig.operations.explain("bad", "f", "lost")
    take_snapshot(rig.backend, "free")
    found = rig.operations.check(repair=True).problems
    assert sorted(each.code for each in found) == ["lost_item", "stray_member"]
    assert run_all(rig) == of(["bad"], "whole", "later") + of(GOOD, "lost", "whole", "later")
    assert rig.operations.status().databases[0].set_aside == []


def test_an_arrival_that_raises_is_kept_in_order_with_those_after_it(rig, monkeypatch):
    def concerns(state, created):
        return any(each.name.account == "bad" for each in created)

    raising(monkeypatch, arrivals, "_admit", concerns)
    for n in range(30):
        publish(rig, str(n))
    rig.command("configure", "bad", paused=True)
    assert len(run_all(rig)) == 30 * len(GOOD)
    monkeypatch.undo()
    rig.clock.advance(60)
    assert rig.lease() == run_all(rig) == aside(rig) == []
    rig.command("configure", "bad", paused=False)
    assert [each.id for each in rig.drain()] == [str(n) for n in range(30)]


def test_a_result_that_raises_is_kept_and_its_item_does_not_run_again(rig, monkeypatch):
    publish(rig, "a")
    publish(rig, "b")
    leases = rig.lease(100, ttl=30)
    first, second = ([each for each in leases if each.id == id] for id in "ab")
    raising(monkeypatch, results, "_end", lambda _, function, *rest: function.id == FUNCTION)
    assert set(rig.settle(first)) == {"retry"}
    assert set(rig.settle(first)) == {"ok"}
    assert set(rig.settle(second, "extend", ttl=300)) == {"ok"}
    settle_down(rig, 100)
    assert aside(rig) == ["bad"]
    monkeypatch.undo()
    settle_down(rig, 100)
    assert set(rig.settle(second)) == {"ok"}
    assert rig.operations.explain("bad", "f", "a").state == "completed"
    settle_down(rig, 1_000)
    assert run_all(rig) == aside(rig) == rig.operations.check().problems == []


def test_a_lease_that_raises_leaves_the_others_theirs(rig, monkeypatch):
    publish(rig, "a")
    raising(monkeypatch, leasing, "note_starts", lambda _, function, __: function.id == FUNCTION)
    assert run_all(rig) == of(GOOD, "a")
    monkeypatch.undo()
    settle_down(rig, 60)
    assert run_all(rig) == of(["bad"], "a")


def test_a_timer_that_raises_fires_once_it_can(rig, monkeypatch):
    publish(rig, "a")
    rig.settle(rig.lease(100), "snooze", delay=5, pause="account")
    end_pauses = timers.HANDLERS[PAUSE_END]

    def broken(state, due):
        if any(timer.account == BAD for timer in due):
            raise RuntimeError("planted")
        end_pauses(state, due)

    monkeypatch.setitem(timers.HANDLERS, PAUSE_END, broken)
    settle_down(rig, 6)
    assert run_all(rig) == of(GOOD, "a")
    assert aside(rig) == ["bad"]
    monkeypatch.undo()
    settle_down(rig, 60)
    settle_down(rig, 3)
    assert run_all(rig) == of(["bad"], "a")


def test_a_marker_that_cannot_be_read_does_not_stop_the_sweeper(rig):
    publish(rig, "a")
    run_all(rig)
    put(rig, layout.record_key(FUNCTION, "a"), b"\xc1")
    owner = rig.service.owners["free"]
    rig.clock.advance(30 * 86_400)

    def sweep(state):
        return sweeping.sweep(state, _Past(rig.clock.now_ms()), 0, 1_000)

    with pytest.raises(Unavailable, match="`bad`"):
        owner.run(sweep)
    owner.run(sweep)
    assert last_key(rig, layout.RECORDS) == layout.record_key(FUNCTION, "a")
    assert len(engine_of(rig).read(lambda tx: tx.scan(layout.under(layout.RECORDS, 9)))) == 1


class _Past:
    def __init__(self, ms):
        self.of = lambda _: ms


def test_an_account_that_is_set_aside_can_be_erased(rig):
    publish(rig, "a")
    put(rig, layout.record_key(FUNCTION, "a"), b"\xc1")
    rig.restart()
    publish(rig, "b")
    rig.command("erase", "bad")
    for _ in range(4):
        settle_down(rig, 60)
    assert run_all(rig) == of(GOOD, "a", "b")
    assert aside(rig) == rig.operations.check().problems == []
    assert engine_of(rig).read(lambda tx: tx.scan(layout.under(layout.RECORDS + BAD, 1))) == []


def test_a_fault_of_no_account_is_raised(rig, monkeypatch):
    publish(rig, "a")
    monkeypatch.setattr("fairlane.dequeue.scheduler.rounds.review_accounts", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rig.service.scan()
    assert aside(rig) == []


def test_an_unreadable_home_stops_neither_others_nor_the_reports(rig):
    publish(rig, "a")
    rig.file_pending()
    publish(rig, "b")
    put(rig, layout.ACCOUNTS + BAD + layout.INFO, b"\xc1")
    rig.restart()
    assert run_all(rig) == of(GOOD, "a", "b")
    assert rig.operations.status().databases[0].set_aside == [BAD.hex()]
    assert "unreadable" in {each.code for each in rig.operations.check().problems}
