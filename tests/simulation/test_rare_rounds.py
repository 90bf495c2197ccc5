"""Things that happen in the middle of an owner's round, which the simulation showed to go wrong."""

import pytest

from fairlane.dequeue.scheduler import recovery, rounds
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.defaults import lease_all, set_defaults
from tests.support.moving import HOUR, MovingRig
from tests.support.rig import copying_stalled


@pytest.fixture
def rig():
    return MovingRig()


def test_a_snooze_that_comes_during_a_slow_round_counts_from_then(rig, monkeypatch):
    rig.enqueue("acme", id="x")
    (lease,) = rig.lease(ttl=HOUR)

    def slowly(*arguments):
        monkeypatch.undo()
        rig.clock.advance(2)
        rig.service.report([Result(lease.token, "snooze", delay=3)])
        return rounds.take_in(*arguments)

    monkeypatch.setattr(rounds, "take_in", slowly)
    rig.service.scan()
    rig.advance(2)
    assert rig.lease() == []
    rig.advance(1)
    assert [each.id for each in rig.lease()] == ["x"]


def test_an_owner_that_is_replaced_while_it_loads_is_only_unavailable(rig, monkeypatch):
    rig.enqueue("acme", id="x")
    rig.restart()
    slow = rig.service.owners["free"]

    def overtaken(*arguments):
        monkeypatch.undo()
        rig.restart()
        rig.drain()
        recovery.restore(*arguments)

    monkeypatch.setattr(recovery, "restore", overtaken)
    with pytest.raises(Unavailable, match="no longer owns"):
        slow.step()


@pytest.mark.timeout(30)  # the fault is a request that never ends
def test_a_database_takes_no_part_in_the_total_of_an_account_that_has_just_left_it(rig):
    set_defaults(rig, tier="pro", function="f", total_concurrency=1)
    rig.enqueue("acme", count=2)
    rig.lease(ttl=HOUR)
    rig.enqueue("paying", "other", tier="pro", delay=HOUR)
    rig.ask_move("pro")
    rig.step_to("free", "leaving")
    ask = rig.service.ask(LeaseRequest("e", 1))
    for name in ("pro", "free"):  # one picks its item, and the other then learns of the move
        rig.service.owners[name].step()
    rig.service.asks.close(ask)
    with copying_stalled():
        rig.enqueue("paying", count=2)
        assert [lease.account for lease in lease_all(rig)] == ["paying"]
