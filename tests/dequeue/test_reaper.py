"""Leases through repeated outages: a dead executor's expire, and a live one's do not."""

import pytest

from fairlane.schemas.errors import Unavailable
from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig()


def outage(rig, seconds):
    rig.engines["free"].down = True
    rig.service.scan()
    rig.advance(seconds)
    rig.engines["free"].down = False
    rig.service.scan()


def expired(rig):
    return rig.service.counts["free", "expired"]


@pytest.mark.parametrize(("down", "up"), [(0.1, 5), (1, 10), (100, 15), (5, 3)])
def test_a_dead_executors_lease_expires_after_one_ttl_of_uptime(rig, down, up):
    rig.enqueue("a")
    rig.lease(ttl=30)
    for _ in range(30 // up):
        assert not expired(rig)
        outage(rig, down)
        rig.advance(up)
    assert expired(rig) == 1


@pytest.mark.parametrize("down", [0.1, 29, 600])
def test_each_renewal_earns_a_new_grace(rig, down):
    rig.enqueue("a")
    leases = rig.lease(ttl=30)
    for _ in range(5):
        outage(rig, down)
        rig.advance(29)
        assert rig.settle(leases, "extend") == ["ok"]


def test_an_executor_that_missed_many_short_uptimes_still_gets_its_turn(rig):
    rig.enqueue("a")
    leases = rig.lease(ttl=5)
    for _ in range(20):
        outage(rig, 10)
        rig.advance(2)
    assert rig.settle(leases) == ["ok"]


def test_a_renewed_lease_does_not_expire_with_the_rest_of_its_grant(rig):
    rig.enqueue("a", count=2, id="i")
    kept, dropped = rig.lease(2, ttl=30)
    outage(rig, 1)
    rig.advance(25)
    assert rig.settle([kept], "extend") == ["ok"]
    outage(rig, 600)
    rig.advance(5)
    assert rig.settle([kept, dropped]) == ["ok", "lost"]


def test_a_database_that_only_answers_reads_uses_up_no_grace(rig, monkeypatch):
    def refuse(*_, **__):
        raise Unavailable("the disk is full")

    rig.enqueue("a")
    leases = rig.lease(ttl=30)
    with monkeypatch.context() as patch:
        patch.setattr(rig.engines["free"], "transact", refuse)
        for _ in range(30):
            assert rig.settle(leases, "extend") == ["retry"]
            rig.service.scan()
            rig.advance(2)
    rig.service.scan()
    rig.advance(29)
    assert rig.settle(leases) == ["ok"]


def test_a_service_that_waits_for_a_lost_log_resumes_once_and_then_expires_leases(rig, monkeypatch):
    rig.enqueue("a")
    rig.lease(ttl=5)
    waits = []

    def time_out(topic):
        waits.append(topic)
        rig.clock.advance(6)
        raise Unavailable("the log is down")

    rig.service.crew.stopwatch = lambda: rig.clock.now_ms() / 1000
    monkeypatch.setattr(rig.log, "describe", time_out)
    owner = rig.service.owners["free"]
    owner.forget()
    for _ in range(10):
        owner.step()
        rig.clock.advance(1)
    assert (len(waits), expired(rig)) == (1, 1)
