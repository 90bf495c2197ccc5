"""A result that is sent again gets its first answer, whatever has become of its item since."""

import pytest
from msgspec import Raw

from fairlane.fdb_layer import layout
from tests.dequeue.test_sweeper import sweep
from tests.support.moving import MovingRig

OUTCOMES = {"complete": {}, "fail": {"delay": 0}, "snooze": {"delay": 0}, "release": {}}


def run_again(rig):
    for _ in range(12):
        rig.settle(rig.lease(), "snooze", delay=0)
    rig.drain()


def move(rig):
    rig.move("pro")
    rig.finish()


def replay(rig):
    rig.pump()
    rig.lose("free")
    rig.replay("free")


@pytest.mark.parametrize("since", [run_again, move, replay, MovingRig.restart])
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_only_the_result_that_was_taken_is_answered_ok(engine, outcome, since):
    rig = MovingRig({"free": engine})
    rig.enqueue("acme", id="a")
    leases = rig.lease()
    assert rig.settle(leases, outcome, **OUTCOMES[outcome]) == ["ok"]
    since(rig)
    answers = {each: rig.settle(leases, each, **OUTCOMES[each]) for each in OUTCOMES}
    assert answers == {each: ["ok" if each == outcome else "lost"] for each in OUTCOMES}


def test_receipts_of_earlier_leases_do_not_pile_up():
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    for _ in range(10):
        rig.settle(rig.lease(), "snooze", delay=0)
        rig.wait(3_600)
    rig.settle(rig.lease())
    sweep(rig)
    assert len([key for key in rig.rows("free") if key.startswith(layout.RECEIPTS)]) == 2


@pytest.mark.parametrize("since", [id, move, replay, MovingRig.restart])
@pytest.mark.parametrize("saved_by", ["extend", "fail", "snooze", "release"])
@pytest.mark.parametrize(
    "last", [{}, {"result": Raw(b"1")}, {"progress": Raw(b"[" * 99 + b"]" * 99)}]
)
def test_a_completion_keeps_the_progress_that_was_saved_before(saved_by, since, last):
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    leases = rig.lease()
    rig.settle(leases, saved_by, progress=Raw(b"7"), **OUTCOMES.get(saved_by, {}))
    rig.restart()
    assert rig.settle(rig.lease() or leases, **last) == ["ok"]
    since(rig)
    told = rig.operations.explain("acme", "f", "a")
    assert (told.state, bytes(told.progress)) == ("completed", b"7")


def test_a_replay_keeps_the_progress_of_an_item_that_was_running():
    rig = MovingRig()
    rig.enqueue("acme", id="a")
    leases = rig.lease(ttl=600)
    for second in range(1, 60):
        rig.wait(1)
        rig.settle(leases, "extend", progress=Raw(b"%d" % second))
    replay(rig)
    assert 49 <= int(bytes(rig.lease()[0].progress)) <= 59
    assert rig.operations.check().problems == []
