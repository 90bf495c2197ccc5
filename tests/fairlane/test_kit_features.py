"""The testing kit runs an executor's options as production does, and shows what was published."""

import asyncio
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import pytest

from fairlane import AsyncProducer, Executor, FairlaneError, Fatal, Item, Producer
from fairlane.testing import MemoryQueue, make_item
from tests.servers import write_config


@dataclass
class Page:
    number: int


@pytest.fixture
def end():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(params=["drain", "drain_async"])
def drain(request, fairlane_queue):
    if request.param == "drain":
        return fairlane_queue.drain
    return lambda *given, **options: asyncio.run(fairlane_queue.drain_async(*given, **options))


async def sleep_for_ever(item):
    await asyncio.sleep(600)


@pytest.mark.parametrize("kind", ["thread", "task", "child"])
def test_a_timeout_passes_on_the_real_clock(fairlane_queue, drain, end, kind):
    executor, began = Executor(timeout=0.1), fairlane_queue.now()
    handler = sleep_for_ever if kind == "task" else lambda item: end.wait(600)
    executor.function("f", isolate=kind == "child")(handler)
    fairlane_queue.producer().enqueue("a", "f", id="1")
    assert len(drain(executor)) == 1
    told = fairlane_queue.explain("a", "f", "1")
    assert (told.attempts, told.error) == (1, "Timeout: it ran for more than 0.1 s")
    assert fairlane_queue.now() == began


def test_too_many_abandoned_threads_fail_the_drain(fairlane_queue, end):
    executor = Executor(timeout=0.01)
    executor.function("f")(lambda item: end.wait(600))
    fairlane_queue.producer().enqueue_many([{"account": "a", "function": "f"}] * 20)
    with pytest.raises(FairlaneError, match="isolate=True"):
        fairlane_queue.drain(executor)


def test_a_child_can_crash_and_what_it_published_is_kept(fairlane_capture, drain):
    executor = Executor()

    @executor.function("crashes", isolate=True)
    def crashes(item: Item[Page]):
        Producer().enqueue("a", "publishes", item.data)
        os._exit(3)

    @executor.function("publishes", isolate=True)
    async def publishes(item: Item[Page]):
        async with AsyncProducer() as producer:
            await asyncio.gather(*(producer.enqueue("a", "last") for _ in range(2)))

    executor.function("last")(lambda item: None)
    Producer().enqueue("a", "crashes", Page(1), max_attempts=1)
    ran = [(item.function, item.data) for item in drain(executor)]
    assert ran == [("crashes", Page(1)), ("publishes", Page(1)), ("last", None), ("last", None)]
    assert [item.function for item in fairlane_capture.enqueued()] == [name for name, _ in ran]
    assert [each.error for each in fairlane_capture.dead()] == [
        "Crash: its process exited with status 3"
    ]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_cancel_interrupts_a_running_handler(fairlane_queue, tmp_path, isolate):
    executor, producer = Executor(timeout=20), fairlane_queue.producer()

    @executor.function("f", interruptible=True, isolate=isolate)
    async def handler(item):
        (tmp_path / "started").touch()
        await asyncio.sleep(600)

    async def check():
        draining = asyncio.create_task(fairlane_queue.drain_async(executor))
        while not (tmp_path / "started").exists():
            await asyncio.sleep(0.01)
        producer.cancel("a", "f", "1")
        return await draining

    producer.enqueue("a", "f", id="1")
    assert [item.cancelled for item in asyncio.run(check())] == [True]
    assert fairlane_queue.explain("a", "f", "1").state == "cancelled"


def test_the_lifespan_is_around_a_drain_and_aliases_share_a_handler(fairlane_queue, drain):
    steps = []

    @contextmanager
    def lifespan():
        steps.append("in")
        yield "pool"
        steps.append("out")

    executor = Executor(lifespan=lifespan)
    executor.function("new", "old")(lambda item: steps.append((item.function, item.context)))
    fairlane_queue.producer().enqueue("a", "old")
    fairlane_queue.producer().enqueue("a", "new", delay=1)
    drain(executor, within=1)
    assert steps == ["in", ("old", "pool"), ("new", "pool"), "out"]


def test_batches_are_as_full_as_the_due_items_allow(fairlane_queue, drain):
    executor, batches = Executor(), []

    @executor.batch("f", size=3, wait=600)
    def handler(items):
        batches.append("".join(item.account for item in items))
        return {item.id: Fatal("no") for item in items if item.id == "0"}

    events = [{"account": each, "function": "f", "id": str(n)} for n, each in enumerate("abaaba")]
    fairlane_queue.producer().enqueue_many(events)
    assert len(drain(executor)) == 6
    assert sorted(batches) == ["a", "aaa", "bb"]
    assert [letter.id for letter in fairlane_queue.dead()] == ["0"]


def test_enqueued_lists_what_was_published_whether_or_not_it_ran(fairlane_queue):
    producer, executor = fairlane_queue.producer(), Executor()
    executor.function("f")(lambda item: None)
    assert fairlane_queue.enqueued() == []
    producer.enqueue("a", "f", Page(1), id="1", key="k", env="test")
    producer.enqueue("b", "f", delay=60, tier="pro")
    producer.cancel("a", "g", "2")
    made = producer.enqueue("a", "g")
    fairlane_queue.drain(executor)
    first, second, third = fairlane_queue.enqueued()
    assert (first.env, first.id, first.key, first.data) == ("test", "1", "k", {"number": 1})
    assert second.due_at - fairlane_queue.now() == timedelta(seconds=60)
    assert third.id == made
    assert fairlane_queue.enqueued("f") == [first, second]
    assert fairlane_queue.enqueued(account="a") == [first, third]


def test_capturing_takes_every_producers_events_and_then_lets_go(tmp_path):
    config = write_config(tmp_path / "fairlane.toml")
    other, queue = MemoryQueue(), MemoryQueue()
    earlier = other.producer()

    async def publish():
        async with AsyncProducer() as producer:
            await producer.enqueue("a", "async")

    with queue.capturing():
        earlier.enqueue("a", "earlier")
        with Producer(config) as producer:
            producer.enqueue("a", "configured")
        asyncio.run(publish())
    earlier.enqueue("a", "after")
    assert [item.function for item in queue.enqueued()] == ["earlier", "configured", "async"]
    assert [item.function for item in other.enqueued()] == ["after"]
    assert list(tmp_path.iterdir()) == [config]


def test_a_handler_can_be_called_with_a_made_item():
    @Executor().function("f", timeout=1, isolate=True)
    def handler(item: Item[Page], factor=1):
        return item.account, item.attempt, item.context, item.data.number * factor

    assert handler(make_item(Page(2))) == ("test", 1, None, 2)
    assert handler(make_item(Page(2), account="a", attempt=3, context="db"), 2) == ("a", 3, "db", 4)
    with pytest.raises(TypeError, match="acount"):
        make_item(acount="a")
