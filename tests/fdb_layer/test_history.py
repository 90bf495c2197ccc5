"""An item keeps its last runs, and an account's items can be listed in any state."""

import pytest

from fairlane import InvalidInput
from tests.support.moving import MovingRig


def run(rig, outcome, executor="e1", **fields):
    leases = rig.lease(executor=executor)
    rig.advance(1)
    assert rig.settle(leases, outcome, **fields) == ["ok"]


def runs(rig, id="a"):
    found = rig.operations.explain("acme", "f", id)
    return [(each.executor, each.outcome, each.error) for each in found.history]


def listed(rig, limit=3, **wanted):
    items, after = [], None
    while True:
        page = rig.operations.items("acme", after=after, limit=limit, **wanted)
        items += [(each.id, each.state) for each in page.items]
        if (after := page.next) is None:
            return items


def test_history_outlives_completion_a_replay_and_a_move(engine):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", id="a", key="k")
    run(rig, "fail", error="first", delay=0)
    run(rig, "fail", "e2", error="second", delay=0)
    run(rig, "complete", "e3")
    found = rig.operations.explain("acme", "f", "a")
    assert (found.state, found.attempts, found.error, found.key) == ("completed", 2, "second", "k")
    assert runs(rig) == [
        ("e1", "fail", "first"),
        ("e2", "fail", "second"),
        ("e3", "complete", None),
    ]
    assert {(each.ended_at - each.started_at).total_seconds() for each in found.history} == {1}
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    rig.move("pro")
    rig.finish()
    assert rig.operations.explain("acme", "f", "a") == found


@pytest.mark.parametrize("delay", [0, 1], ids=["at once", "delayed"])
def test_a_first_success_is_one_run(delay):
    rig = MovingRig()
    rig.enqueue("acme", id="a", delay=delay)
    rig.wait(delay)
    run(rig, "complete")
    assert runs(rig) == [("e1", "complete", None)]


def test_the_last_ten_runs_stay_through_a_death_a_redrive_and_a_cancel():
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    for _ in range(10):
        run(rig, "snooze", delay=0)
    rig.lease(ttl=1)
    for _ in range(3):
        rig.wait(4)
    run(rig, "fail", error="é" * 1000, fatal=True)
    rig.command("redrive", "acme", function="f", id="a")
    rig.command("cancel", "acme", function="f", id="a")
    rig.lose("free")
    rig.replay("free")
    assert [outcome for _, outcome, _ in runs(rig)] == ["snooze"] * 8 + ["expired", "fail"]
    assert runs(rig)[-1][2] == "é" * 98 + "…"


def test_a_later_item_with_the_same_id_has_its_own_history():
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    run(rig, "complete")
    rig.wait(rig.config.dedupe_window.ms / 1000 + 1)
    rig.enqueue("acme", id="a")
    assert runs(rig) == []
    rig.command("cancel", "acme", function="f", id="a")
    assert runs(rig) == []


def test_results_whose_histories_fill_a_transaction_go_on_in_another(monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.owner._ROUND_BYTES", 500)
    monkeypatch.setattr("fairlane.dequeue.handed_in._STEP_RESULTS", 2)
    rig = MovingRig()
    rig.enqueue("acme", id="a", count=9)
    assert rig.settle(rig.lease(9), "fail", delay=0) == ["ok"] * 9
    rig.lease(9, ttl=1)
    for _ in range(8):
        rig.wait(4)
    assert [len(runs(rig, f"a{n}")) for n in range(9)] == [2] * 9
    assert rig.service.counts["free", "expired"] == 9


def test_explain_says_that_an_early_cancel_drops_the_enqueue():
    rig = MovingRig()
    rig.command("cancel", "acme", function="f", id="a")
    rig.enqueue("acme", id="a")
    assert rig.drain() == []
    assert "even if the cancel came first" in rig.operations.explain("acme", "f", "a").message


def furnished(rig):
    """Returns the items that have ended, the newest first, and the others."""
    ended = []
    for number in range(8):
        id, state = f"e{number}", ("completed", "dead", "cancelled")[number % 3]
        rig.enqueue("acme", f"f{number % 2}", id=id)
        if state == "cancelled":
            rig.advance(1)
            rig.command("cancel", "acme", function=f"f{number % 2}", id=id)
        else:
            run(rig, "complete" if state == "completed" else "fail", fatal=True)
        ended.insert(0, (id, state))
    rig.enqueue("acme", id="r", count=4)
    leases = rig.lease(4, ttl=600)
    rig.enqueue("acme", "g", id="q", count=5, env="test")
    rig.enqueue("other", id="o", delay=600)
    live = [(f"q{n}", "queued") for n in range(5)] + [(f"r{n}", "running") for n in range(4)]
    return ended, live, leases


def test_pages_give_each_item_once_and_the_ended_ones_newest_first(engine):
    rig = MovingRig({"free": engine})
    ended, live, _ = furnished(rig)
    for limit in (1, 3, 9, 50):
        items = listed(rig, limit)
        assert (sorted(items[:9]), items[9:]) == (live, ended)
    for state in ("completed", "dead", "cancelled", "skipped"):
        assert listed(rig, 2, state=state) == [each for each in ended if each[1] == state]
    assert sorted(listed(rig, state="queued")) == sorted(listed(rig, env="test")) == live[:5]
    assert sorted(listed(rig, state="running")) == sorted(listed(rig, function="f")) == live[5:]


def test_the_list_is_whole_at_each_step_of_a_move():
    rig = MovingRig()
    ended, live, leases = furnished(rig)
    rig.ask_move("pro")
    for _ in range(12):
        rig.step()
        items = listed(rig)
        # A running item is listed as queued while its lease is on the way.
        assert (sorted(id for id, _ in items[:9]), items[9:]) == ([id for id, _ in live], ended)
    assert (rig.home("free").state, sorted(items[:9])) == ("gone", live)
    rig.advance(1)
    rig.settle(leases)
    rig.finish()
    items = listed(rig)
    assert (sorted(items[5:9]), items[9:]) == ([(f"r{n}", "completed") for n in range(4)], ended)


def test_an_id_is_found_without_its_function():
    rig = MovingRig()
    for number in range(7):
        rig.enqueue("acme", f"f{number}", id="ab"[number % 2])
    found = rig.operations.items("acme", id="a").items
    assert sorted(each.function for each in found) == ["f0", "f2", "f4", "f6"]
    assert listed(rig, 1, id="b") == [("b", "queued")] * 3
    assert listed(rig, id="c") == []


def test_a_list_that_cannot_be_made_says_why():
    rig = MovingRig()
    rig.enqueue("acme", id="a", count=5)
    with pytest.raises(InvalidInput, match=r"unknown state `complete`; use .*`completed`"):
        listed(rig, state="complete")
    with pytest.raises(InvalidInput, match="`after`"):
        rig.operations.items("acme", after="nonsense")


def test_purged_items_are_listed_as_cancelled_before_they_are_cleared():
    rig = MovingRig()
    rig.enqueue("acme", id="a", count=2)
    (running,) = rig.lease()
    rig.publish({"type": "purge", "account": "acme"})
    rig.apply("free")
    rig.service.catch_up("free")
    assert [state for _, state in listed(rig)] == ["running", "cancelled"]
    assert listed(rig, state="running") == [(running.id, "running")]
