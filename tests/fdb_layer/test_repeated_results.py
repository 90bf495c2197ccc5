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


def take_over(rig):
    rig.pump()
    rig.replay("pro", source="free")
    rig.finish()


def replay_elsewhere(rig):
    rig.pump()
    rig.lose("free")
    rig.replay("pro", source="free", source_lost=True)


def replay_elsewhere_and_rebuild(rig):
    replay_elsewhere(rig)
    rig.replay("free")


def replay_elsewhere_and_remove(rig):
    replay_elsewhere(rig)
    databases, tiers = ({"pro": x["pro"]} for x in (rig.config.databases, rig.config.tiers))
    rig.reconfigure(databases=databases, tiers=tiers, default_tier="pro")
    rig.pump()


REPLAYS = [replay, take_over, replay_elsewhere_and_rebuild, replay_elsewhere_and_remove]


@pytest.mark.parametrize("since", [*REPLAYS, replay_elsewhere])
def test_a_replay_keeps_the_answers_of_an_items_earlier_leases(since):
    rig = MovingRig(metadata={"database": "pro"})
    rig.enqueue("acme", id="a")
    leases = []
    for _ in range(3):
        leases += rig.lease()
        rig.settle(leases[-1:], "snooze", delay=0)
    rig.drain()
    since(rig)
    assert rig.settle(leases, "snooze", delay=0) == ["ok"] * 3
    assert "ok" not in rig.settle(leases)


@pytest.mark.parametrize("since", [run_again, move, *REPLAYS, MovingRig.restart])
@pytest.mark.parametrize("outcome", OUTCOMES)
def test_only_the_result_that_was_taken_is_answered_ok(engine, outcome, since):
    rig = MovingRig({"free": engine}, metadata={"database": "pro"})
    rig.enqueue("acme", id="a")
    leases = rig.lease()
    assert rig.settle(leases, outcome, **OUTCOMES[outcome]) == ["ok"]
    since(rig)
    answers = {each: rig.settle(leases, each, **OUTCOMES[each]) for each in OUTCOMES}
    assert answers == {each: ["ok" if each == outcome else "lost"] for each in OUTCOMES}


@pytest.mark.parametrize("into", ["free", "pro", "pro from a live source"])
def test_it_is_not_answered_lost_while_the_replay_has_yet_to_bring_its_answer(into):
    rig = MovingRig(metadata={"database": "pro"})
    rig.enqueue("acme", id="a")
    leases, answers = rig.lease(), set()
    rig.settle(leases)
    rig.enqueue("other")

    def repeat(*_):
        rig.service.scan()
        answers.update(rig.settle(leases))

    if into in rig.databases:
        rig.lose("free")
    for accounts in (["other"], []):
        rig.replay(
            into.split()[0], source="free", accounts=accounts, source_lost=True, progress=repeat
        )
        repeat()
    assert answers - {"retry"} == {"ok"}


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
