"""How a run ends, as the testing kit shows it: a batch's returned errors, and the timeout."""

import asyncio
import math
import threading
from datetime import timedelta

import pytest

from fairlane import Executor, Fatal, InvalidInput
from fairlane.testing import MemoryQueue


def errors_after(executor, ids="ab"):
    queue = MemoryQueue()
    with queue.producer() as producer:
        for id in ids:
            producer.enqueue("acme", "f", id=id)
    queue.drain(executor)
    found = [queue.explain("acme", "f", id) for id in ids]
    return [each.error.split(":")[0] if each.error else each.state for each in found]


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_batch_may_return_what_gather_does(isolate, reverse):
    executor = Executor()

    async def send(item):
        if item.id == "b":
            raise ValueError("cut \ud83d")

    @executor.batch("f", isolate=isolate)
    async def handler(items):
        items.sort(key=lambda item: item.id, reverse=reverse)
        return await asyncio.gather(*map(send, items), return_exceptions=True)

    assert errors_after(executor) == ["completed", "ValueError"]


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        (lambda items: tuple(Fatal() if x.id == "a" else 1 for x in items), ["Fatal", "completed"]),
        (lambda items: (Fatal() if x.id == "a" else 1 for x in items), ["Fatal", "completed"]),
        (lambda items: [asyncio.CancelledError()] * 2, ["CancelledError"] * 2),
        (lambda items: KeyError(), ["KeyError"] * 2),
        (lambda items: [KeyError()], ["TypeError"] * 2),
        (lambda items: {None, KeyError()}, ["TypeError"] * 2),
        (lambda items: [(item, KeyError()) for item in items], ["TypeError"] * 2),
        (lambda items: items.clear() or [None, KeyError()], ["TypeError"] * 2),
        (lambda items: ["any", "other", ["list"]], ["completed"] * 2),
        (lambda items: "ok", ["completed"] * 2),
    ],
)
def test_no_exception_that_a_batch_returns_is_lost(handler, expected):
    executor = Executor()
    executor.batch("f")(handler)
    assert errors_after(executor) == expected


@pytest.mark.parametrize(
    ("executors", "functions", "expected"),
    [
        ({}, {}, 86_400),
        ({}, {"timeout": None}, 86_400),
        ({}, {"timeout": timedelta(days=3)}, 3 * 86_400),
        ({}, {"timeout": math.inf}, None),
        ({"timeout": 5}, {"timeout": math.inf}, None),
        ({"timeout": math.inf}, {}, None),
        ({"timeout": math.inf}, {"timeout": 5}, 5),
        ({"timeout": None}, {}, None),
    ],
)
def test_a_run_has_a_day_unless_told_otherwise(executors, functions, expected):
    executor = Executor(**executors)
    executor.function("f", **functions)(print)
    executor.batch("g", **functions)(print)
    assert [each.timeout for each in executor._handlers_for_a_run().values()] == [expected] * 2


@pytest.mark.parametrize("timeout", [0, -math.inf, math.nan])
def test_a_timeout_that_no_run_could_meet_is_refused(timeout):
    with pytest.raises(InvalidInput, match="timeout"):
        Executor(timeout=timeout)


def test_the_default_timeout_leaves_a_handler_on_the_tests_thread():
    executor, threads = Executor(), []
    executor.function("f")(lambda item: threads.append(threading.current_thread()))
    assert errors_after(executor, "a") == ["completed"]
    assert threads == [threading.current_thread()]
