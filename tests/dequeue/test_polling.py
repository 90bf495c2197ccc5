"""Long polls. The clock stands still, so only a wake-up can end one early."""

import asyncio
import threading

import pytest

from fairlane.dequeue.polling import Poller
from fairlane.dequeue.service import DequeueService
from fairlane.dequeue.threads import start_threads
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.rig import Rig

LONG = LeaseRequest("e", wait=20)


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
def test_a_freed_slot_wakes_a_poll(limit):
    rig = Rig()
    rig.command("configure", "a", **limit)
    rig.enqueue("a", count=2, id="i", key="k")

    async def check():
        poller = Poller(rig.service)
        (first,) = (await poller.lease(LONG)).leases
        poll = await waiting(poller)
        await poller.settle([Result(first.token, "complete")])
        assert [lease.id for lease in (await poll).leases] == ["i1"]

    asyncio.run(check())


def test_the_scanner_wakes_a_poll_for_a_new_item_and_a_slot_freed_elsewhere(monkeypatch):
    monkeypatch.setattr("fairlane.dequeue.threads.SCAN_MS", 60_000)
    monkeypatch.setattr("fairlane.dequeue.scanner.SCAN_MS", 60_000)
    rig, supervisor = Rig(), Supervisor()
    rig.command("configure", "a", concurrency=1)
    service = DequeueService(rig.backend)

    async def check():
        poller = Poller(service)
        poll = await waiting(poller)
        rig.enqueue("a", count=2, id="i")
        first = (await poll).leases
        poll = await waiting(poller)
        rig.settle(first)
        assert [lease.id for lease in first + (await poll).leases] == ["i0", "i1"]

    start_threads(service, supervisor)
    try:
        asyncio.run(check())
    finally:
        supervisor.halted.set()
        for engine in rig.engines.values():
            engine.close()
        supervisor.finish()


def test_one_item_goes_to_one_of_many_polls_and_closing_ends_the_rest():
    rig = Rig()

    async def check():
        poller = Poller(rig.service)
        polls = [await waiting(poller) for _ in range(5)]
        rig.enqueue("a")
        await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
        poller.close()
        assert sorted([len((await poll).leases) for poll in polls]) == [0, 0, 0, 0, 1]

    asyncio.run(check())


def test_a_cancelled_poll_releases_what_it_had_leased():
    rig = Rig()
    rig.enqueue("a", id="1")
    claiming, cancelled = threading.Event(), threading.Event()
    rig.engines["free"].interleave = lambda: (claiming.set(), cancelled.wait(20))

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

    asyncio.run(check())


@pytest.mark.parametrize("obstacle", ["limit", "throttle", "pause", "database", "log"])
def test_a_poll_for_blocked_work_does_not_spin(obstacle):
    rig = Rig()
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
    tries, lease = [], rig.service.lease
    rig.service.lease = lambda *given, **named: tries.append(1) or lease(*given, **named)

    async def check():
        assert (await Poller(rig.service).lease(LeaseRequest("e", wait=0.1))).leases == []

    asyncio.run(check())
    assert len(tries) <= 1
