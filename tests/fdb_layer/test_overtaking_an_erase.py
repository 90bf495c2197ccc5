"""An enqueue that is published after an erase, and applied before it, runs once."""

import pytest
from msgspec import Raw

from fairlane.processors.replay.snapshot import take_snapshot
from tests.support.moving import HOUR, MovingRig, rig_on


def overtaken(rig, tier):
    """The erase lies on a topic that nobody has read. Returns the later item's lease."""
    rig.enqueue("acme", id="old", tier="pro")
    old = rig.lease(ttl=HOUR)
    rig.advance(1)
    rig.send("free", {"type": "erase", "account": "acme"})
    rig.advance(1)
    rig.send("pro", {"account": "acme", "function": "f", "id": "new", "tier": tier})
    rig.apply("pro")
    return old, rig.lease(ttl=HOUR)


@pytest.mark.parametrize("kind", ["simulated", "fdb"])
@pytest.mark.parametrize("tier", ["free", "pro"])
@pytest.mark.parametrize("ends", ["before", "after"])
def test_it_completes_once_and_stays_completed(tier, ends, kind, request):
    with rig_on(kind, request, real_log=kind == "fdb") as rig:
        old, new = overtaken(rig, tier)
        if ends == "after":
            rig.pump()
            (move,) = rig.operations.moves().moves
            assert (move.waiting_for, move.running_item.id) == ("running_item", "new")
        assert rig.settle(new, result=Raw(b"7")) == ["ok"]
        rig.finish()
        assert rig.settle(old) == ["lost"]
        for _ in range(2):
            rig.enqueue("acme", id="new")
            assert rig.run_all() == {}
            told = rig.operations.explain("acme", "f", "new")
            assert (told.state, bytes(told.result)) == ("completed", b"7")
            rig.lose(tier)
            rig.replay(tier)
        assert rig.place().startswith(tier)


@pytest.mark.parametrize("tier", ["free", "pro"])
@pytest.mark.parametrize("fatal", [False, True])
def test_it_keeps_its_attempts(tier, fatal):
    rig = MovingRig()
    rig.settle(overtaken(rig, tier)[1], "fail", delay=HOUR, fatal=fatal)
    rig.finish()
    assert rig.drain() == []
    rig.advance(HOUR)
    assert [lease.attempt for lease in rig.drain()] == ([] if fatal else [2])
    assert [letter.id for letter in rig.operations.dead().dead] == (["new"] if fatal else [])


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("into", ["pro", "free"])
def test_it_is_not_lost_with_its_database(into, snapshot):
    rig = MovingRig()
    overtaken(rig, "pro")
    if snapshot:
        take_snapshot(rig.backend, "pro")
    rig.relays["pro"].drain()
    rig.apply("free")
    rig.lose("pro")
    if into == "free":
        rig.replay("free", source="pro", source_lost=True)
    rig.replay("pro")
    rig.finish()
    assert rig.run_all() == {"new": 1}
