"""Reserved slots, which go only to accounts with nothing running in the executor."""

import asyncio
import threading

import pytest

from fairlane import Executor, InvalidInput
from fairlane.dequeue.polling import Poller
from fairlane.schemas.leases import LeaseRequest
from tests.executor.support import executor_of, running
from tests.support.executor_pool import load
from tests.support.rig import Rig
from tests.support.scripted_service import eventually


class Jobs:
    """A handler that runs until the test ends its item."""

    def __init__(self):
        self.started = []
        self.ended = set()
        self.over = threading.Event()

    def __call__(self, item):
        first = item[0] if isinstance(item, list) else item
        self.started.append(first.id)
        while first.id not in self.ended and not self.over.wait(0.005):
            pass


def ask_again(service):
    """Wait until the executor has had every chance to start more."""
    asked = len(service.requests)
    eventually(lambda: len(service.requests) >= asked + 2)


@pytest.mark.parametrize("batch", [False, True])
def test_newcomers_start_while_long_jobs_wait_for_every_slot(service, batch):
    jobs, executor = Jobs(), Executor(service.config, concurrency=5, reserve=2, grace=0)
    (executor.batch("f", size=2, wait=0) if batch else executor.function("f"))(jobs)
    for number in range(20):
        service.offer(f"long{number}", account="big", key=str(number))
    with running(executor):
        try:
            eventually(lambda: len(jobs.started) == 3)
            service.offer("a0", "a1", account="a")
            eventually(lambda: "a0" in jobs.started)
            ask_again(service)
            assert len(jobs.started) == 4  # the last slot is for neither `big` nor `a`
            service.offer("b0", account="b")
            eventually(lambda: "b0" in jobs.started)
            jobs.ended |= {"a0", "a1", "b0"}
            eventually(lambda: "a1" in service.ends())
            ask_again(service)
            assert len(jobs.started) == 6
            jobs.ended.add("long0")
            eventually(lambda: len(jobs.started) == 7)
        finally:
            jobs.over.set()


def test_a_reserved_slot_keeps_to_its_functions_limit(service):
    jobs = Jobs()
    executor = executor_of(service, jobs, {"concurrency": 3}, concurrency=6, reserve=4)
    executor.function("other")(jobs)
    for account in "abcde":
        service.offer(account, account=account)
    with running(executor):
        try:
            eventually(lambda: len(jobs.started) == 3)
            service.offer("z", account="z", function="other")
            eventually(lambda: "z" in jobs.started)
            ask_again(service)
            assert (len(jobs.started), len(service.offers)) == (4, 2)
        finally:
            jobs.over.set()


@pytest.mark.parametrize("reserve", [-1, 10, 1.5, None])
def test_a_reserve_must_leave_a_shared_slot(reserve):
    with pytest.raises(InvalidInput, match="`reserve` must be a whole number from 0 to 9"):
        Executor(concurrency=10, reserve=reserve)


@pytest.mark.parametrize("filed", [False, True])
def test_the_service_leases_one_item_to_each_account_that_is_not_busy(filed):
    rig = Rig()
    rig.command("configure", "big", weight=1000)
    rig.command("configure", "paused", paused=True)
    for account in ("big", "paused", "a", "b", "c"):
        load(rig, account, 6, function=lambda n: f"f{n % 2}", key=lambda n: f"k{n % 3}")
    if filed:
        rig.file_pending()
    assert sorted(lease.account for lease in rig.lease(10, busy=["big", "c"])) == ["a", "b"]
    assert [lease.account for lease in rig.lease(1, busy=["big"])] == ["c"]  # it has had least
    assert rig.lease(10, busy=["big", "a", "b", "c"]) == []
    assert len(rig.drain()) == 4 * 6 - 3


def test_a_poll_sleeps_through_the_work_of_busy_accounts(monkeypatch):
    rig, tries = Rig(), []
    load(rig, "big", 100)
    lease = rig.service.lease
    monkeypatch.setattr(rig.service, "lease", lambda *a, **k: tries.append(a) or lease(*a, **k))

    async def check():
        poller = Poller(rig.service)
        poll = asyncio.create_task(poller.lease(LeaseRequest("e", 5, wait=20, busy=["big"])))
        await asyncio.sleep(0.05)
        assert not tries
        rig.enqueue("new")
        assert [each.account for each in (await poll).leases] == ["new"]

    asyncio.run(check())
