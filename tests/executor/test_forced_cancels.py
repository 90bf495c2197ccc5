"""After a forced cancel an executor gives the run up, as at a timeout."""

import asyncio
import math

import pytest

from fairlane import Executor
from fairlane.testing import MemoryQueue
from tests.executor.support import executor_of, running
from tests.executor.test_timeouts import STOPPABLE, end, hanging  # noqa: F401
from tests.support.scripted_service import eventually


@pytest.mark.parametrize("kind", ["plain", *STOPPABLE])
def test_a_handler_that_ignores_the_cancel_loses_its_slot(service, end, kind):  # noqa: F811
    handler, options = hanging(kind, end)
    executor = executor_of(service, handler, options, concurrency=1, ttl=0.3, timeout=math.inf)
    service.offer("hangs")
    service.offer("next")
    forced = {"status": "lost", "cancelled": True}
    service.status = lambda result: forced if result["token"] == "hangs" else {"status": "ok"}
    with running(executor):
        eventually(lambda: service.outcomes().get("next") == "complete")
        end.set()


def test_so_it_does_in_the_testing_kit():
    queue, executor = MemoryQueue(), Executor()
    producer = queue.producer()

    @executor.function("f")
    async def ignore(item):
        if item.id == "hangs":
            await queue.async_producer().cancel("acme", "f", "hangs", force=True)
            await asyncio.sleep(600)

    for id in ("hangs", "next"):
        producer.enqueue("acme", "f", id=id)
    assert [item.id for item in queue.drain(executor)] == ["hangs", "next"]
    assert queue.explain("acme", "f", "hangs").state == "cancelled"
