"""Batches, limits on single functions, and items that have to run alone."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from fairlane import Executor, Fatal, Item, Snooze
from fairlane.executor import suspects
from tests.executor.support import executor_of, running
from tests.support.scripted_service import eventually


def test_a_function_keeps_to_its_limit_under_all_its_names_and_holds_up_no_other(service):
    go, started = threading.Event(), []
    executor = Executor(service.config, concurrency=50)

    @executor.function("new", "old", concurrency=2)
    def limited(item):
        started.append(item.id)
        go.wait(20)

    executor.function("other")(lambda item: None)
    for number in range(10):
        service.offer(f"limited{number}", function=["new", "old"][number % 2])
    service.offer(*map(str, range(100)), function="other")
    with running(executor):
        eventually(lambda: len(service.ends()) == 100)
        assert (len(started), len(service.offers)) == (2, 8)
        go.set()
        eventually(lambda: len(service.ends()) == 110)
    assert set(service.outcomes().values()) == {"complete"}


def test_an_idle_limited_function_does_not_shrink_the_requests_of_others(service):
    executor = executor_of(service, lambda item: None, concurrency=100)
    executor.function("rare", concurrency=1)(print)
    service.offer(*map(str, range(99)))
    with running(executor):
        eventually(lambda: len(service.ends()) == 99)
    assert [each.get("max", 1) >= 99 for each in service.requests[:2]] == [False, True]


def test_batches_hold_one_account_environment_function_and_key(service):
    batches = []
    executor = Executor(service.config, concurrency=1)
    executor.batch("f", "g", size=3, wait=600)(lambda items: batches.append([i.id for i in items]))
    groups = [{}, {"account": "b"}, {"env": "b"}, {"function": "g"}, {"key": "b"}]
    for number in range(3):
        for place, fields in enumerate(groups):
            service.offer(f"{place}{number}", **fields)
    service.offer("unfilled")
    with running(executor):
        eventually(lambda: len(service.ends()) == 15 and not service.offers)
    assert sorted(batches) == [[f"{place}{number}" for number in range(3)] for place in range(5)]
    assert service.outcomes()["unfilled"] == "release"


def test_a_batch_takes_one_slot_and_is_charged_for_one(service):
    go, sizes = threading.Event(), []
    executor = Executor(service.config, concurrency=2, ttl=0.6)

    @executor.batch("f", size=100, wait=600)
    def handler(items):
        sizes.append(len(items))
        go.wait(20)

    service.offer(*map(str, range(300)))
    with running(executor):
        eventually(lambda: service.renewals("199") >= 2)
        assert (sizes, len(service.offers) > 90) == ([100, 100], True)
        go.set()
        eventually(lambda: len(service.ends()) == 300)
    assert len({service.ends()[str(number)]["held"] for number in range(100)}) == 1
    assert service.ends()["0"]["held"] < 20 / 100
    assert len([each for each in service.requests if not each.get("wait")]) < 30


def test_many_lone_items_do_not_each_wait_for_a_batch(service):
    executor = Executor(service.config, concurrency=2)
    executor.batch("f", wait=600)(lambda items: None)
    for number in range(100):
        service.offer(str(number), account=str(number))
    with running(executor):
        eventually(lambda: len(service.ends()) == 100 - 32)


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (lambda: None, ["complete", "complete"]),
        (lambda: 1 / 0, ["ZeroDivisionError", "ZeroDivisionError"]),
        (lambda: {"a": Fatal("no")}, ["Fatal", "complete"]),
        (lambda: {"a": KeyError(), "b": Snooze(1)}, ["KeyError", "snooze"]),
        (lambda: {"misspelt": KeyError()}, ["TypeError", "TypeError"]),
        (lambda: {"a": "no"}, ["TypeError", "TypeError"]),
    ],
)
def test_each_item_of_a_batch_has_its_own_end(service, isolate, end, expected):
    executor = Executor(service.config)

    @executor.batch("f", wait=0.05, isolate=isolate)
    async def handler(items: list[Item[int]]):
        assert [item.data for item in items] == [1, 1]
        return end()

    service.offer("misfit", data='"one"')
    service.offer("a", "b", data="1")
    with running(executor):
        eventually(lambda: len(service.ends()) == 3)
    ends = [service.ends()[id] for id in ("misfit", "a", "b")]
    assert [each.get("error", each["outcome"]).split(":")[0] for each in ends] == [
        "Fatal",
        *expected,
    ]


def test_a_timeout_fails_a_whole_batch(service):
    executor = Executor(service.config, timeout=0.05)

    @executor.batch("f", size=2)
    async def handler(items):
        await asyncio.sleep(600)

    service.offer("a", "b")
    with running(executor):
        eventually(lambda: len(service.ends()) == 2)
    assert all(each["error"].startswith("Timeout") for each in service.ends().values())


@pytest.mark.parametrize("is_async", [False, True])
def test_no_item_sees_a_context_variable_of_another(service, is_async):
    tenant, seen = ContextVar("tenant", default=None), []

    def plain(items):
        seen.append(tenant.get())
        tenant.set(items[0].account)

    async def coroutine(items):
        plain(items)

    executor = Executor(service.config, concurrency=1)
    executor.batch("f", wait=0.3)(coroutine if is_async else plain)
    for account in "abc":
        service.offer(account, account=account)
    with running(executor):
        eventually(lambda: len(service.ends()) == 3)
    assert seen == [None] * 3


def told(service):
    return [(each["token"], each["alone"]) for each in service.results if "alone" in each]


@pytest.mark.parametrize("options", [{}, {"concurrency": 3}])
def test_suspects_run_alone_once_the_service_knows(service, options):
    steps = []

    async def handler(item):
        steps.append((item.id, told(service)[-1:]))
        await asyncio.sleep(0.05)
        steps.append(item.id)

    service.offer("twice", expiries=2, alone=True)
    service.offer("other")
    service.offer("thrice", expiries=3, alone=True)
    with running(executor_of(service, handler, options, concurrency=3)):
        eventually(lambda: len(service.ends()) == 3)
    assert service.requests[0]["runs_alone"]
    assert steps == [
        *[("other", []), "other"],
        *[("thrice", [("thrice", True)]), "thrice"],
        *[("twice", [("twice", True)]), "twice"],
    ]


@pytest.mark.parametrize("long", ["other", "suspect"])
def test_a_long_job_and_a_suspect_do_not_stop_the_executor(service, monkeypatch, long):
    monkeypatch.setattr(suspects, "_PATIENCE_SECONDS", 1)
    go, said = threading.Event(), []

    def handler(item):
        if item.id == "later":
            said.extend(told(service))
        assert item.id != long or go.wait(20)

    service.offer("other")
    service.offer("suspect", expiries=2, alone=True)
    with running(executor_of(service, handler)):
        eventually(lambda: not service.offers)
        service.offer("later")
        eventually(lambda: len(service.ends()) == 2)
        go.set()
    assert set(service.outcomes().values()) == {"complete"}
    assert said in ([], [("suspect", True), ("suspect", False)] * (long == "suspect"))
