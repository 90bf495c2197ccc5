"""An executor's death is blamed only on an item that ran alone in it."""

import pytest

from fairlane._operations import Operations
from tests.support.rig import Rig


@pytest.fixture
def rig(engine):
    return Rig({"free": engine})


def dead(rig):
    return [(letter.id, letter.expiries) for letter in Operations(rig.backend).dead().dead]


def lease_all(rig):
    return rig.lease(100, ttl=2, runs_alone=True)


def expire_and_spread(rig):
    rig.advance(2)
    rig.advance(2)


def test_only_a_run_that_was_alone_uses_up_the_last_expiry(rig):
    rig.enqueue("a", count=3, id="i")
    for expiries in range(5):
        leases = sorted(lease_all(rig), key=lambda lease: lease.id)
        assert [(each.expiries, each.alone) for each in leases] == [(expiries, expiries >= 2)] * 3
        if expiries == 4:
            assert rig.settle(leases[:2], "extend", alone=True) == ["ok", "ok"]
            rig.settle(leases[1:2], "extend", alone=False)
            rig.settle(leases, "extend")
        assert dead(rig) == []
        expire_and_spread(rig)
    assert dead(rig) == [("i0", 5)]
    assert {(lease.id, lease.attempt) for lease in lease_all(rig)} == {("i1", 1), ("i2", 1)}


def test_items_that_expired_together_come_back_at_different_times(rig):
    rig.enqueue("a", count=40, id="i")
    lease_all(rig)
    expire_and_spread(rig)
    leases = lease_all(rig)
    assert len(leases) == 40 and len({lease.due_at for lease in leases}) > 30


def test_an_executor_that_cannot_run_items_alone_is_not_asked_to(rig):
    rig.enqueue("a", id="1")
    for _ in range(3):
        assert [lease.alone for lease in rig.lease(ttl=2)] == [False]
        rig.advance(2)
    assert dead(rig) == [("1", 3)]


def test_one_expiry_at_most_means_no_second_run(rig, caplog):
    rig.command("configure", "a", function="f", max_expiries=1)
    rig.enqueue("a", id="1")
    assert [lease.alone for lease in lease_all(rig)] == [False]
    rig.advance(2)
    assert dead(rig) == [("1", 1)]
    (logged,) = (each for each in caplog.records if each.levelname == "ERROR")
    assert "is a dead letter" in logged.getMessage() and logged.item["id"] == "1"


def test_a_lease_says_when_a_failure_would_be_the_last(rig):
    rig.command("configure", "a", function="f", max_attempts=2)
    rig.enqueue("a", id="function's")
    rig.enqueue("a", id="own", max_attempts=3)
    for last in ([], ["function's"], ["own"]):
        leases = lease_all(rig)
        assert [lease.id for lease in leases if lease.last_attempt] == last
        rig.settle(leases, "fail", delay=0)
    assert len(dead(rig)) == 2
