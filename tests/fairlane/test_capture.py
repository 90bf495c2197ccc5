"""During a capture no public class reaches a real queue, whenever its object was made."""

import asyncio
import inspect
from unittest.mock import AsyncMock, Mock

import pytest

import fairlane
from fairlane import (
    Admin,
    AsyncProducer,
    Executor,
    InvalidInput,
    LeaseClient,
    Producer,
    QueueFull,
    Refused,
)
from fairlane.outbox import Outbox
from fairlane.testing import MemoryQueue
from tests.support.running_service import serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("site")) as site:
        site.enqueue("acme", "f", "real")
        yield site


def assert_untouched(site):
    site.enqueue("acme", "later", "last")  # whatever was published before it has been applied
    with Admin(site.config) as admin:
        items = admin.items("acme").items
        assert {(each.id, each.state, len(each.history)) for each in items} == {
            ("real", "queued", 0),
            ("last", "queued", 0),
        }
        assert admin.explain("acme", "f", "real").reason != "paused"


@pytest.mark.parametrize("made", ["before", "during"])
def test_no_client_reaches_the_real_queue(site, made):
    def clients():
        return [kind(site.config) for kind in (Producer, AsyncProducer, Admin, LeaseClient)]

    earlier = clients() if made == "before" else None
    with MemoryQueue().capturing() as queue:
        producer, async_producer, admin, client = earlier or clients()
        producer.enqueue("acme", "f", id="1")
        asyncio.run(async_producer.enqueue("acme", "f", id="2", delay=60))
        admin.pause("acme")
        assert queue.explain("acme", "f", "1").reason == "paused"
        assert client.lease("test", wait=30) == []
        admin.resume("acme")
        (item,) = client.lease("test", max=10)
        assert item.id == "1" and client.complete(item, "value")
        assert asyncio.run(async_producer.result("acme", "f", "1")) == "value"
        admin.purge("acme")
        producer.enqueue("acme", "f", id="3")
        states = {each.id: each.state for each in admin.items("acme").items}
        assert states == {"1": "completed", "2": "cancelled", "3": "queued"}
    if earlier:
        assert admin.explain("acme", "f", "real").state == "queued"
    else:  # A cached object that one test made is no way out for the next.
        admin.pause("acme")
        assert [item.id for item in client.lease("test")] == []
        with MemoryQueue().capturing() as other:
            producer.enqueue("acme", "f", id="4")
            assert [each.id for each in admin.items("acme").items] == ["4"]
            assert [item.id for item in client.lease("test")] == ["4"]
            assert other.explain("acme", "f", "4").state == "running"
    for each in (producer, admin, client):
        each.close()
    asyncio.run(async_producer.close())
    assert_untouched(site)


def test_a_running_executor_leases_nothing_and_leaves_the_items_to_drain(site, monkeypatch):
    executor, ran, polls = Executor(site.config), [], []
    executor.function("f")(lambda item: ran.append(item.id))

    async def run_an_application():
        async with executor.running():
            await asyncio.to_thread(until, lambda: len(polls) > 1)

    with MemoryQueue().capturing() as queue, monkeypatch.context() as watching:
        calls = fairlane.executor.client.LeaseCalls
        lease = calls.lease
        watching.setattr(calls, "lease", lambda *given: polls.append(1) or lease(*given))
        Producer().enqueue("acme", "f", id="1")
        asyncio.run(run_an_application())
        assert ran == []
        queue.drain(executor)
    assert ran == ["1"]
    assert_untouched(site)


def test_every_public_class_is_covered_here():
    public = [getattr(fairlane, name) for name in fairlane.__all__]
    configured = {
        each
        for each in public
        if inspect.isclass(each) and "config" in inspect.signature(each.__init__).parameters
    }
    assert configured == {Producer, AsyncProducer, Admin, LeaseClient, Executor}


def test_an_admins_calls_on_servers_open_nothing(fairlane_capture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Admin() as admin:
        admin.init()
        Producer().enqueue("acme", "f", id="1")
        admin.move("acme", "pro", wait=True, timeout=20)
        assert admin.account("acme").shard.startswith("pro")
        admin.erase("acme", wait=True, timeout=20)
        assert admin.items("acme").items == []
        assert admin.check().problems == []
        for call in (admin.snapshot, admin.retire, lambda: admin.replay("main")):
            with pytest.raises(Refused, match="MemoryQueue"):
                call()
    assert list(tmp_path.iterdir()) == []


def test_the_outbox_publishes_to_the_capture_and_sends_no_statement():
    outbox, connection, async_connection = Outbox(), Mock(), AsyncMock()

    async def enqueue():
        return await outbox.enqueue(async_connection, "acme", "f", 2)

    with MemoryQueue().capturing() as queue:
        Admin().configure("acme", max_queued=1)
        ids = [outbox.enqueue(connection, "acme", "f", 1), asyncio.run(enqueue())]
        with pytest.raises(QueueFull):  # which never refuses the outbox
            Producer().enqueue("acme", "f")
    assert [(item.id, item.data) for item in queue.enqueued()] == [(ids[0], 1), (ids[1], 2)]
    assert connection.mock_calls == async_connection.mock_calls == []
    with pytest.raises(InvalidInput, match="of type Mock"):
        outbox.enqueue(connection, "acme", "f")
