"""A lease's `data` is a view of the whole reply that brought it, which must not be kept for it."""

import threading
import tracemalloc

import pytest

from tests.executor.support import executor_of, running
from tests.support.scripted_service import eventually

REPLY_BYTES = 3_000_000


@pytest.mark.parametrize("slow", [True, False], ids=["a long run", "an idle thread"])
def test_a_reply_is_freed_once_its_other_items_have_ended(service, slow):
    over = threading.Event()

    def handler(item):
        if slow and item.id == "small":
            over.wait(60)

    def reply_is_freed():
        return all(each.size < REPLY_BYTES for each in tracemalloc.take_snapshot().traces)

    service.offer("small", progress=1)
    service.offer(*"abcdef", data=f'"{"x" * (REPLY_BYTES // 6)}"')
    tracemalloc.start()
    try:
        with running(executor_of(service, handler, ttl=0.3)):
            try:
                eventually(lambda: len(service.ends()) == 7 - slow)
                eventually(reply_is_freed, 10)
            finally:
                over.set()
    finally:
        tracemalloc.stop()
