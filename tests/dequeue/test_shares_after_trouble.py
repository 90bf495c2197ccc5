"""An account is not held back for time that its jobs did not use."""

import pytest

from fairlane.dequeue.service import Delivery
from fairlane.schemas.leases import Result
from tests.support.executor_pool import ExecutorPool, load, place
from tests.support.rig import Rig

each_level = pytest.mark.parametrize("level", ["account", "function", "key"])


def quiet_wait_ms(rig, level):
    """Of a quiet sibling's next item, beside a backlog of 20 seconds."""
    for number in range(10):
        load(rig, count=100, data=20, **place(level, f"busy{number}"))
    pool = ExecutorPool(rig, 1)
    pool.run(0.1)
    load(rig, count=1, data=20, **place(level, "quiet"))
    began_ms, until_ms = pool.run(3)
    return min([*pool.starts(**{level: "quiet"}), until_ms]) - began_ms


@each_level
def test_a_late_result_leaves_no_debt_to_those_who_ran_meanwhile(level):
    rig = Rig()
    load(rig, count=1, data=20, **place(level, "late"))
    [late] = rig.lease(ttl=60)
    rig.advance(3)
    load(rig, count=1, data=20, **place(level, "quiet"))
    ExecutorPool(rig, 1).run(0.1)
    rig.service.settle([Result(late.token, "complete", held=0.02)])
    assert quiet_wait_ms(rig, level) < 300


def cancelled_beside_a_backlog(rig, level, **request):
    """So that its item, which is the oldest, does not start again."""
    [lease] = rig.lease(ttl=10, **request)
    load(rig, count=100, data=20, **place(level, "busy"))
    rig.command("cancel", lease.account, function=lease.function, id=lease.id)
    return lease


@each_level
def test_a_lease_that_never_reached_its_executor_costs_nothing(level):
    rig = Rig()
    load(rig, count=1, data=20, **place(level, "quiet"))
    lease = cancelled_beside_a_backlog(rig, level)
    rig.advance(3)
    rig.service.undelivered(Delivery([lease]))
    rig.service.scan()
    assert quiet_wait_ms(rig, level) < 300


@each_level
@pytest.mark.parametrize(
    ("runs_alone", "earlier", "held_back"), [(True, 0, False), (True, 1, True), (False, 0, True)]
)
def test_an_expiry_costs_only_a_job_that_may_have_caused_it(level, runs_alone, earlier, held_back):
    rig = Rig()
    load(rig, count=1, data=20, **place(level, "quiet"))
    for _ in range(earlier):
        rig.lease(ttl=1)
        rig.advance(2)
    cancelled_beside_a_backlog(rig, level, runs_alone=runs_alone)
    rig.advance(11)
    assert (quiet_wait_ms(rig, level) > 300) == held_back


@each_level
def test_the_members_of_a_long_batch_pay_only_their_parts(level):
    rig = Rig()
    load(rig, count=20, data=20, **place(level, "quiet"))
    leases = rig.lease(20, ttl=100)
    load(rig, count=1, data=20, **place(level, "quiet"), delay=1000)
    load(rig, count=100, data=20, **place(level, "busy"))
    rig.advance(60)
    ExecutorPool(rig, 1).run(0.1)
    rig.settle(leases, held=0.001)
    assert quiet_wait_ms(rig, level) < 300


@each_level
def test_running_jobs_are_not_paid_for_again_when_more_work_comes(level):
    rig = Rig()
    load(rig, count=1, data=20, **place(level, "quiet"))
    rig.lease(ttl=100)
    load(rig, count=1000, data=20, **place(level, "busy"))
    pool = ExecutorPool(rig, 3)
    pool.run(4)
    load(rig, count=1, data=20, **place(level, "quiet"))
    pool.run(0.3)
    assert pool.starts(**{level: "quiet"})


def test_an_account_gets_all_of_its_limit_again_when_its_jobs_have_ended():
    rig = Rig()
    rig.command("configure", "limited", concurrency=10, weight=100)
    load(rig, "limited", 100)
    load(rig, "other", 500)
    for _ in range(4):
        leases = rig.lease(30)
        assert sum(each.account == "limited" for each in leases) == 10
        rig.settle(leases)
