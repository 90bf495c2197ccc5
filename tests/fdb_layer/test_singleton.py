"""A singleton is dropped for what its key has, or takes its place. Nothing leaves a key shut."""

import pytest

from fairlane.processors.replay.snapshot import take_snapshot
from tests.fdb_layer.test_debounce import ids, told
from tests.fdb_layer.test_large_batches import take
from tests.support.moving import HOUR, MovingRig, rig_on

RULES = ["skip", "replace"]


@pytest.fixture
def rig(engine):
    rig = MovingRig({"free": engine})
    yield rig
    assert rig.operations.check().problems == []


def sync(id, rule, **fields):
    return {"account": "acme", "function": "f", "id": id, "key": "crm", "singleton": rule} | fields


def send(rig, id, rule, **fields):
    rig.publish(sync(id, rule, **fields))
    rig.pump()


@pytest.mark.parametrize(("rule", "winner"), [("skip", "s0"), ("replace", "s299")])
def test_of_many_at_once_one_runs(rig, rule, winner):
    rig.publish(*(sync(f"s{n}", rule) for n in range(300)), sync("other", rule, key="erp"))
    assert rig.run_all() == {winner: 1, "other": 1}
    assert told(rig, "s298") == ("skipped", "singleton", winner)
    assert rig.service.skips == {("free", "singleton"): 299}


def holder(rig, kind, state):
    """Give the key an item `old`, and return its lease if it runs."""
    fields = {"plain": {}, "urgent": {"priority": 2}, "debounced": {"debounce": 1}}.get(kind, {})
    send(rig, "old", kind if kind in RULES else None, **fields)
    rig.advance(1)
    if state == "delayed":
        rig.command("reschedule", "acme", function="f", id="old", delay=HOUR)
    leases = rig.lease(ttl=5) if state in ("running", "retrying") else []
    if state == "retrying":
        rig.settle(leases, "fail", delay=HOUR)
    return leases if state == "running" else []


HOLDERS = pytest.mark.parametrize("kind", ["skip", "replace", "plain", "urgent", "debounced"])
STATES = pytest.mark.parametrize("state", ["due", "delayed", "running", "retrying"])


@HOLDERS
@STATES
def test_skip_drops_the_new_one_while_the_key_has_any_item(kind, state):
    rig = MovingRig()
    leases = holder(rig, kind, state)
    send(rig, "new", "skip")
    assert told(rig, "new") == ("skipped", "singleton", "old")
    rig.settle(leases)
    rig.advance(HOUR)
    assert ids(leases + rig.drain()) == ["old"]
    send(rig, "next", "skip")
    assert (rig.run_all(), rig.operations.check().problems) == ({"next": 1}, [])


@HOLDERS
@STATES
def test_replace_ends_the_old_one_and_starts_when_that_has_ended(kind, state):
    rig = MovingRig()
    leases = holder(rig, kind, state)
    send(rig, "new", "replace")
    if leases:
        assert (rig.lease(), told(rig, "old")[1]) == ([], "cancelling")
        assert told(rig, "new")[:2] == ("queued", "key_busy")
        rig.settle(leases, "fail")
    assert rig.run_all() == {"new": 1}
    rig.advance(HOUR)
    assert (rig.drain(), told(rig, "old")) == ([], ("skipped", "singleton", "new"))
    assert rig.operations.check().problems == []


def test_replace_takes_a_long_backlog_in_several_transactions(rig, monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.scheduler.exclusion._MOST_REPLACED", 10)
    rig.enqueue("acme", count=70, id="now", key="crm")
    rig.enqueue("acme", count=30, id="later", key="crm", delay=HOUR)
    rig.publish(sync("new", "replace"), sync("after", None))
    rig.wait(HOUR)
    assert rig.run_all() == {"new": 1, "after": 1}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("end", ["cancel", "cancel as it runs", "death", "crashes", "forced move"])
def test_no_end_leaves_the_key_shut(rule, end):
    rig = MovingRig()
    rig.command("configure", "acme", function="f", max_expiries=1)
    send(rig, "old", rule)
    leases = [] if end == "cancel" else rig.lease(ttl=2)
    if end.startswith("cancel"):
        rig.command("cancel", "acme", function="f", id="old")
    elif end == "death":
        rig.settle(leases, "fail", fatal=True)
    elif end == "crashes":
        rig.wait(5)
    else:
        rig.move("pro", force=True)
        rig.finish()
        assert rig.run_all() == {"old": 1}
    send(rig, "new", rule)
    rig.wait(5)
    assert (rig.run_all(), rig.operations.check().problems) == ({"new": 1}, [])
    assert len(rig.operations.dead("acme").dead) == (end in ("death", "crashes"))


def test_a_redriven_item_meets_its_key_as_a_new_one_does(rig):
    for id in "ab":
        send(rig, id, "skip")
        rig.settle(rig.lease(), "fail", fatal=True)
    for id in "ab":
        rig.command("redrive", "acme", function="f", id=id)
    rig.lose("free")
    rig.replay("free")
    assert (rig.run_all(), told(rig, "b")) == ({"a": 1}, ("skipped", "singleton", "a"))


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_replay_takes_its_decisions_from_the_log(snapshot):
    rig = MovingRig()
    send(rig, "done", "skip")
    leases = rig.lease()
    send(rig, "dropped", "skip")
    rig.settle(leases)
    if snapshot:
        take_snapshot(rig.backend, "free")
    rig.publish(sync("let in", "skip"), bulk=True)
    rig.pump()
    rig.advance(1)
    rig.publish(sync("unread", "skip"))  # a replay reads this lane first
    rig.lose("free")
    rig.replay("free")
    assert rig.run_all() == {"let in": 1}
    assert [told(rig, id)[2] for id in ("dropped", "unread")] == ["done", "let in"]


def test_a_replay_of_a_database_that_an_account_is_leaving_decides_nothing_twice():
    rig = MovingRig()
    rig.enqueue("acme", "slow")
    rig.lease(ttl=HOUR)
    send(rig, "first", "skip")
    rig.move("pro")
    rig.wait(3)
    assert rig.run_all() == {"first": 1}
    send(rig, "second", "skip")
    rig.send("free", sync("third", "skip", key="erp"), lane="bulk")
    rig.pump()
    rig.advance(1)
    rig.send("free", sync("fourth", "skip", key="erp"))
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    ran = rig.run_all()
    assert (ran["second"], ran["third"], ran["fourth"]) == (1, 1, 0)


@pytest.mark.parametrize("way", ["redrive", "redrive and discard", "reschedule", "reused id"])
def test_a_replay_does_not_skip_what_the_accounts_new_database_has_let_in(way):
    rig = MovingRig(dedupe_window=60)
    rig.enqueue("acme", "slow")
    rig.lease(ttl=HOUR)
    if way != "reschedule":
        send(rig, "x", "skip")
        rig.settle(rig.lease(), "complete" if way == "reused id" else "fail", fatal=True)
    rig.wait(61)
    send(rig, "holder", "skip")
    rig.move("pro")
    rig.wait(3)
    assert rig.run_all() == {"holder": 1}
    names = {"account": "acme", "function": "f", "id": "x"}
    late = {
        "redrive": [names | {"type": "redrive"}],
        "redrive and discard": [names | {"type": "redrive"}, names | {"type": "discard"}],
        "reschedule": [names | {"type": "reschedule", "delay": 1}],
        "reused id": [sync("x", "skip")],
    }
    for event in late[way]:
        rig.send("free", event)
        rig.pump()
    if way == "reschedule":  # so that the replay meets the two in different transactions
        rig.send("free", sync("x", "skip"), lane="bulk")
        rig.pump()
    assert told(rig, "x")[0] == "queued"
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    rig.wait(1)
    assert rig.run_all()["x"] == 1


def test_a_replay_does_not_replace_what_has_died_in_the_accounts_new_database():
    rig = MovingRig()
    rig.enqueue("acme", "slow")
    rig.lease(ttl=HOUR)
    send(rig, "old", None)
    rig.move("pro")
    rig.wait(3)
    rig.settle(rig.lease(), "fail", fatal=True)
    rig.send("free", sync("new", "replace"))
    rig.pump()
    rig.lose("free")
    rig.replay("free")
    rig.finish()
    assert (rig.run_all()["new"], told(rig, "old")[0]) == (1, "dead")


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_all_three_options_hold_through_a_move_and_a_replay(kind, request):
    def wave(name):
        rig.publish(
            sync(f"skip {name}", "skip", key="s"),
            sync(f"replace {name}", "replace", key="r"),
            sync(f"edit {name}", None, key="d", debounce=5, max_delay=60),
        )

    with rig_on(kind, request, real_log=True) as rig:
        wave("before")
        rig.pump()
        running = rig.lease(10, ttl=HOUR)
        assert sorted(ids(running)) == ["edit before", "replace before", "skip before"]
        rig.publish(
            sync("late", None, start_within=HOUR / 2, delay=HOUR),
            sync("in time", None, start_within=2 * HOUR, delay=HOUR),
        )
        rig.move("pro")
        wave("during")
        rig.pump()
        assert rig.lease(10) == []
        rig.settle(running, "fail", delay=1)
        rig.finish()
        wave("after")
        rig.wait(2 * HOUR)
        rig.lose("pro")
        rig.replay("pro")
        rig.finish()
        assert rig.run_all() == dict.fromkeys(
            ("skip before", "replace after", "edit after", "in time"), 1
        )
        assert [told(rig, id)[1:] for id in ("skip during", "edit before", "late")] == [
            ("singleton", "skip before"),
            ("debounce", "edit during"),
            ("start_within", None),
        ]
        wave("again")
        rig.wait(5)
        assert len(rig.drain()) == 3


def test_thousands_of_keys_at_once_fit_their_transactions():
    rig = MovingRig()

    def wave(name):
        fields = {"data": "x" * 1000, "start_within": 60}
        rig.publish(
            *(sync(f"{name}{n:0250}", "replace", key=f"{n:0250}", **fields) for n in range(1500))
        )
        rig.pump()

    wave("a")
    running = take(rig, 1500)
    wave("b")
    assert rig.settle(running, "fail", error="e" * 1000) == ["ok"] * 1500
    assert rig.service.skips == {("free", "singleton"): 1500}
