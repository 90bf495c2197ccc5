"""The durable timer, with a handler that only notes its calls."""

import pytest

from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.scheduler.timers import HANDLERS
from fairlane.fdb_layer import layout
from tests.support.rig import Rig

KIND = b"?"


@pytest.fixture
def calls(monkeypatch):
    noted = []
    monkeypatch.setitem(HANDLERS, KIND, lambda state, timers: noted.extend(timers))
    return noted


def set_timers(rig, account, seconds, count=1, apart_ms=0):
    def work(state):
        for number in range(count):
            subject = layout.account_id(account) + number.to_bytes(4)
            state.timers.set(KIND, state.now_ms + seconds * 1000 + number * apart_ms, subject)

    rig.service.owners["free"].run(work)


def test_a_timer_fires_once_at_its_time_even_after_a_restart(engine, calls):
    rig = Rig({"free": engine})
    rig.enqueue("acme")
    set_timers(rig, "acme", 60)
    set_timers(rig, "acme", 60)
    due_ms = rig.clock.now_ms() + 60_000
    assert rig.next_wake_ms() == due_ms
    rig.advance(59.999)
    rig.pump()
    assert not calls
    rig.restart()
    rig.advance(0.001)
    rig.pump()
    assert [timer.due_ms for timer in calls] == [due_ms]
    assert rig.next_wake_ms() is None


def test_the_timers_of_an_account_that_has_left_are_dropped(calls):
    rig = Rig()
    rig.enqueue("acme")
    set_timers(rig, "acme", 60)
    rig.command("move", "acme", to="pro")
    rig.advance(60)
    rig.pump()
    assert not calls
    assert rig.next_wake_ms() is None


def test_waiting_timers_are_not_read(calls):
    rig = Rig()
    rig.enqueue("acme")
    set_timers(rig, "acme", 60, count=1_000)
    stats = rig.engines["free"].stats
    rows, writes = stats.rows, stats.writes
    assert not TimerRunner(rig.service.owners["free"]).step()
    assert (stats.rows - rows, stats.writes - writes) == (1, 0)


@pytest.mark.parametrize("apart_ms", [0, 1])
def test_one_accounts_many_timers_do_not_hold_up_anothers(calls, apart_ms):
    rig = Rig()
    for account in ("large", "small"):
        rig.enqueue(account)
    set_timers(rig, "large", 1, count=4_000, apart_ms=apart_ms)
    set_timers(rig, "small", 10)
    rig.advance(10)
    runner = TimerRunner(rig.service.owners["free"])
    for _ in range(5):
        runner.step()
    assert layout.account_id("small") in {timer.account for timer in calls}
    rig.pump()
    assert len(calls) == len(set(calls)) == 4_001


def test_a_timer_that_has_just_come_due_does_not_wait_for_the_search_of_a_backlog(calls):
    rig = Rig()
    for account in ("large", "small"):
        rig.enqueue(account)
    set_timers(rig, "large", 1, count=9_100, apart_ms=1)
    set_timers(rig, "small", 10)
    rig.advance(11)
    TimerRunner(rig.service.owners["free"]).step()
    assert layout.account_id("small") in {timer.account for timer in calls}
    assert len(calls) == len(set(calls))


def test_a_new_owner_fires_no_timer_ahead_of_what_was_published_while_none_ran():
    rig, names = Rig(), {"account": "acme", "function": "f"}
    rig.command("schedule", "acme", function="f", id="s", every=100)
    rig.enqueue("acme", id="put off", start_within=100)
    rig.restart()
    for _ in range(150):  # more arrivals than a few rounds read
        rig.publish({"account": "other", "function": "g"})
        rig.apply("free")
    rig.publish(
        names | {"type": "unschedule", "id": "s"},
        names | {"type": "reschedule", "id": "put off", "delay": 150},
    )
    rig.apply("free")
    rig.clock.advance(200)
    while rig.timers["free"].step():
        pass
    assert [lease.id for lease in rig.drain() if lease.account == "acme"] == ["put off"]
