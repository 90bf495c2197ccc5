"""What became of each move, and forcing one without disturbing another."""

import pytest

from fairlane.schemas.homes import KEPT_MOVES
from tests.support.moving import HOUR, MovingRig


@pytest.fixture
def rig():
    rig = MovingRig()
    rig.enqueue("acme", id="job")
    return rig


@pytest.fixture(params=["within", "between"])
def to(request, rig):
    neighbour = "free-1" if rig.place() == "free-0" else "free-0"
    return neighbour if request.param == "within" else "pro-0"


def history(rig):
    recent = rig.operations.account("acme").recent_moves
    assert rig.operations.moves().recent[:KEPT_MOVES] == recent
    return [(move.source, move.to, move.outcome) for move in reversed(recent)]


@pytest.mark.parametrize("named", [True, False])
def test_force_keeps_the_move_that_waits(rig, named):
    start, to = rig.place(), "pro-0"
    with rig.moving_slowly(to):
        rig.move("pro-1")
        (move,) = rig.operations.moves().moves
        assert (move.to, move.epoch, move.next_to, move.force) == (to, 2, "pro-1", False)
        rig.move(to, force=True, **{"epoch": 2} if named else {})
    rig.finish()
    assert history(rig) == [(start, to, "completed"), (to, "pro-1", "completed")]
    assert [move.force for move in rig.operations.moves().recent] == [False, True]


def test_forcing_a_move_that_has_ended_does_nothing(rig, to):
    rig.move(to)
    rig.move("pro-1")
    rig.move(to, force=True, epoch=2)
    assert (rig.place(), len(history(rig))) == ("pro-1", 2)
    job = rig.lease(ttl=HOUR)
    rig.move(to)
    rig.move(to, force=True, epoch=2)  # the same shard, but a later move
    rig.wait(5)
    assert rig.settle(job) == ["ok"]


def test_a_move_can_be_forced_by_its_epoch_before_its_switch(rig):
    job, to = rig.lease(ttl=HOUR), "pro-0"
    rig.ask_move(to)
    rig.move(to, force=True, epoch=2)
    rig.finish()
    assert rig.settle(job) == ["lost"]


def test_outcomes_follow_the_account_and_outlive_a_replay(rig):
    start = rig.place()
    for to in ("pro-1", start, "pro-1", "pro-0"):
        rig.advance(1)
        rig.ask_move(to)
    with rig.moving_slowly("pro-0"):
        for to in (start, "pro-0"):
            rig.advance(1)
            rig.move(to)
    rig.advance(1)
    rig.finish()
    expected = [
        (start, "pro-1", "called_off"),
        (start, "pro-1", "replaced"),
        ("pro-0", start, "called_off"),
        (start, "pro-0", "completed"),
    ]
    assert history(rig) == expected
    rig.lose("pro")
    rig.replay("pro")
    assert history(rig) == expected


def test_only_the_last_moves_are_kept(rig):
    for number in range(KEPT_MOVES + 2):
        rig.advance(1)
        rig.move(("pro-0", "free-0")[number % 2])
    both = [("free-0", "pro-0", "completed"), ("pro-0", "free-0", "completed")]
    assert history(rig) == both * (KEPT_MOVES // 2)


def test_a_name_that_was_erased_starts_with_no_moves_and_can_be_forced(rig):
    rig.move("pro-0")
    rig.command("erase", "acme")
    rig.wait(5)
    rig.enqueue("acme", id="again", tier="free")
    assert history(rig) == []
    job = rig.lease(ttl=HOUR)
    with rig.moving_slowly("pro-1"):
        rig.move("pro-1", force=True, epoch=rig.operations.account("acme").move.epoch)
    rig.finish()
    assert rig.settle(job) == ["lost"]
