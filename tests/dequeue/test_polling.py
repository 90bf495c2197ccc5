"""Long polls. The clock stands still, so only a wake-up can end one early."""

import asyncio
import threading

import pytest

from fairlane.dequeue.polling import Poller
from fairlane.dequeue.threads import start_threads
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.rig import Rig

LONG = LeaseRequest("e", wait=20)


@pytest.fixture
def rig():
    rig = Rig()
    rig.pump()
    return rig


def run(rig, check):
    """With the threads that run a service's rounds."""
    supervisor = Supervisor()
    start_threads(rig.service, supervisor)
    try:
        asyncio.run(check())
    finally:
        supervisor.halted.set()
        for engine in rig.engines.values():
            engine.close()
        supervisor.finish()


async def waiting(poller, request=LONG):
    poll = asyncio.create_task(poller.lease(request))
    await asyncio.sleep(0.02)
    assert not poll.done()
    return poll


@pytest.mark.parametrize(
    "limit",
    [
        {"concurrency": 1},
        {"function": "f", "concurrency": 1},
        {"function": "f", "key_concurrency": 1},
    ],
    ids=["account", "function", "key"],
)
def test_a_freed_slot_wakes_a_poll(rig, limit):
    rig.command("configure", "a", **limit)
    rig.enqueue("a", count=2, id="i", key="k")

    async def check():
        poller = Poller(rig.service)
        (first,) = (await poller.lease(LONG)).leases
        poll = await waiting(poller)
        await poller.settle([Result(first.token, "complete")])
        assert [lease.id for lease in (await poll).leases] == ["i1"]

    run(rig, check)


def test_a_new_item_wakes_a_poll(rig):
    async def check():
        poll = await waiting(Poller(rig.service))
        rig.publish({"account": "a", "function": "f", "id": "i"})
        rig.apply("free")
        assert [lease.id for lease in (await poll).leases] == ["i"]

    run(rig, check)


def test_one_item_goes_to_one_of_many_polls_and_closing_ends_the_rest(rig):
    async def check():
        poller = Poller(rig.service)
        polls = [await waiting(poller) for _ in range(5)]
        rig.publish({"account": "a", "function": "f"})
        rig.apply("free")
        await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
        poller.close()
        assert sorted([len((await poll).leases) for poll in polls]) == [0, 0, 0, 0, 1]

    run(rig, check)


def test_a_cancelled_poll_releases_what_it_had_leased(rig):
    rig.enqueue("a", id="1")
    claiming, cancelled = threading.Event(), threading.Event()
    count = rig.service.crew.on_round

    def hold(state):
        count(state)
        if state.waits:
            claiming.set()
            cancelled.wait(20)

    rig.service.crew.on_round = hold

    async def check():
        poller = Poller(rig.service)
        poll = asyncio.create_task(poller.lease(LONG))
        await asyncio.to_thread(claiming.wait, 20)
        poll.cancel()
        await asyncio.wait([poll])
        cancelled.set()
        (lease,) = (await poller.lease(LONG)).leases
        assert (lease.id, lease.attempt) == ("1", 1)
        assert rig.service.counts["free", "leased"] == 2

    run(rig, check)


@pytest.mark.parametrize("obstacle", ["limit", "throttle", "pause", "database", "log"])
def test_a_poll_for_blocked_work_does_not_spin(rig, obstacle):
    rig.enqueue("a", count=3)
    held = rig.lease()
    settings = {
        "limit": {"concurrency": 1},
        "throttle": {"throttle": {"limit": 1, "period": 60}},
        "pause": {"env": "default", "paused": True},
    }
    if obstacle in settings:
        rig.command("configure", "a", **settings[obstacle])
        rig.lease()
    else:
        rig.engines["free"].down = True
        rig.service.scan()
    if obstacle == "log":
        rig.engines["free"].down = False
        rig.engines["pro"].down = rig.log.down = True
        rig.service.scan()
        assert rig.settle(held, "release") == ["ok"]
    rounds = []

    async def check():
        for owner in rig.service.owners.values():
            owner.step = lambda *x, step=owner.step, **y: rounds.append(1) or step(*x, **y)
        assert (await Poller(rig.service).lease(LeaseRequest("e", wait=0.2))).leases == []

    run(rig, check)
    assert len(rounds) <= 15
