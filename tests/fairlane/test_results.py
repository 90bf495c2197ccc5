"""History, results and progress, as a user reaches them."""

import asyncio
import os
import pickle
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from fairlane import Admin, AsyncProducer, Executor, InvalidInput, ItemFailed, LeaseClient, Producer
from fairlane._http import waiters
from fairlane.testing import MemoryQueue, make_item
from tests.support.running_service import error_of, serving, until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("results")) as site:
        yield site


def test_support_finds_an_items_runs_by_account_and_id(site):
    site.enqueue("support", "export", "e-7")
    site.enqueue("support", "other", "e-8")
    with LeaseClient(site.config) as client:
        client.fail(*client.lease("one", functions=["export"], wait=10), "\x1b[2Jfull", delay=0)
        client.complete(*client.lease("two", functions=["export"], wait=10))
    (item,) = site.get("/v1/account/items", account="support", id="e-7").json()["items"]
    assert (item["function"], item["state"], item["attempts"]) == ("export", "completed", 1)
    assert [run["executor"] for run in item["history"]] == ["one", "two"]
    assert site.item("support", "export", "e-7")["history"] == item["history"]
    for line in (["items", "support", "--id", "e-7"], ["explain", "support", "export", "e-7"]):
        shown = site.run(*line).stdout
        assert "two" in shown and "full" in shown and "\x1b" not in shown
    first = site.report("items", "support", "--limit", 1)
    with Admin(site.config) as admin:
        second = admin.items("support", after=first["next"])
    assert (first["items"][0]["id"], [each.id for each in second.items]) == ("e-8", ["e-7"])
    assert error_of(site.get("/v1/account/items", account="support", state="done"))[0] == 400
    assert error_of(site.get("/v1/account/items", account="nobody"))[0] == 404


def test_the_kit_lists_items_with_their_runs():
    queue, executor = MemoryQueue(), Executor()
    executor.function("f")(lambda item: 1 / (item.attempt - 1))
    queue.producer().enqueue("acme", "f", id="a")
    queue.drain(executor, within=60)
    (item,) = queue.items("acme", state="completed")
    assert [run.outcome for run in item.history] == ["fail", "complete"]
    assert item.error == "ZeroDivisionError: division by zero"


@dataclass
class Export:
    url: str
    rows: int


def misbehave(item):
    return {"large": "x" * 70_000, "nan": float("nan"), "set": {1}, "object": object()}[item.id]


async def echo(item):
    return item.data


def test_the_kit_gives_results_and_the_reasons_for_none():
    queue, executor = MemoryQueue(), Executor()
    executor.function("export", keep_result=True)(lambda item: Export("u", 3))
    executor.function("echo", keep_result=True)(echo)
    executor.function("forgets")(echo)
    executor.function("bad", keep_result=True)(misbehave)
    producer = queue.producer()
    for function in ("export", "echo", "forgets"):
        producer.enqueue("acme", function, [1], id="a")
    reasons = {"large": "the limit is 65536", "nan": "is nan", "set": "set", "object": "object"}
    for id in (*reasons, "raises"):
        producer.enqueue("acme", "bad", id=id, max_attempts=1)
    producer.cancel("acme", "echo", "cancelled")
    for id in ("a", "unknown"):
        with pytest.raises(TimeoutError):
            producer.result("acme", "export", id, wait=30)
    assert len(queue.drain(executor, within=3_600)) == 8
    assert producer.result("acme", "export", "a") == {"url": "u", "rows": 3}
    assert asyncio.run(queue.async_producer().result("acme", "echo", "a")) == [1]
    with queue.capturing():
        assert Producer().result("acme", "forgets", "a") is None
    ends = [("bad", id, "completed", reason) for id, reason in reasons.items()]
    ends += [("bad", "raises", "dead", "KeyError"), ("echo", "cancelled", "cancelled", "cancelled")]
    for function, id, state, reason in ends:
        with pytest.raises(ItemFailed, match=reason) as raised:
            producer.result("acme", function, id)
        assert raised.value.state == state


def test_a_killed_handler_resumes_from_what_it_saved_last():
    queue, executor = MemoryQueue(), Executor()

    @executor.function("export", isolate=True, keep_result=True)
    def export(item):
        pages = range(item.progress or 0, 4)
        for page in pages:
            item.save_progress(page + 1)
            if page == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return list(pages)

    queue.producer().enqueue("acme", "export", id="a")
    queue.drain(executor, within=60)
    assert queue.producer().result("acme", "export", "a") == [2, 3]
    assert queue.explain("acme", "export", "a").progress == 4


def test_progress_that_cannot_be_kept_is_refused_and_an_item_stays_plain_data():
    item = make_item(progress=1)
    for value, reason in (("x" * 5_000, "the limit is 4096"), ({1}, "`progress` is of type set")):
        with pytest.raises(InvalidInput, match=reason):
            item.save_progress(value)
    assert item.progress == 1
    item.save_progress(2)
    assert pickle.loads(pickle.dumps(item)).progress == 2


def test_a_request_sees_progress_and_then_waits_for_the_value(site):
    executor = Executor(site.config, ttl=600)
    go_on = threading.Event()

    @executor.function("report", keep_result=True)
    def report(item):
        for row in range(4_001):
            item.save_progress({"row": row})
        go_on.wait(30)
        return "\x1b[2Jdone"

    working = threading.Thread(target=executor.run)
    working.start()
    try:
        with Producer(site.config) as producer, ThreadPoolExecutor() as pool:
            waiting = pool.submit(producer.result, "web", "report", "a", wait=60)
            producer.enqueue("web", "report", id="a")
            until(lambda: site.item("web", "report", "a").get("progress") == {"row": 4_000})
            with pytest.raises(TimeoutError, match="still running"):
                producer.result("web", "report", "a", wait=0.05)
            go_on.set()
            assert waiting.result(10) == "\x1b[2Jdone"
    finally:
        go_on.set()
        executor.stop()
        working.join()
    shown = site.run("explain", "web", "report", "a").stdout
    assert "done" in shown and '{"row":4000}' in shown and "\x1b" not in shown


def test_many_waiters_hold_no_thread_and_read_nothing_while_they_wait(site, monkeypatch):
    ids, looks = [f"w{n}" for n in range(150)], []
    watch_item = waiters.watch_item
    monkeypatch.setattr(waiters, "_LOOK_AGAIN_SECONDS", 600)
    monkeypatch.setattr(
        waiters, "watch_item", lambda *args: (watch_item(*args), looks.append(args[2]))[0]
    )

    def work():
        until(lambda: len(looks) >= len(ids), 60)
        assert threading.active_count() < threads + 30
        with LeaseClient(site.config) as client:
            items = []
            while len(items) < len(ids):
                items += client.lease("e", max=500, functions=["crowd"], wait=10)
            client.report({"token": x.token, "outcome": "complete", "result": x.id} for x in items)

    async def main():
        async with AsyncProducer(site.config) as producer:
            await producer.enqueue_many(
                {"account": "web", "function": "crowd", "id": x} for x in ids
            )
            await asyncio.to_thread(until, lambda: site.item("web", "crowd", ids[-1]).get("state"))
            results = (producer.result("web", "crowd", id, wait=60) for id in ids)
            return await asyncio.gather(*results, asyncio.to_thread(work))

    threads = threading.active_count()
    assert asyncio.run(main())[:-1] == ids
    assert Counter(looks) == dict.fromkeys(ids, 2)


def test_values_over_http(site):
    site.enqueue("curl", "values", "a")
    (lease,) = site.lease("values")

    def report(outcome, **fields):
        return site.post(
            "/v1/results", {"results": [{"token": lease["token"], "outcome": outcome, **fields}]}
        )

    assert "the limit is 4096" in error_of(report("extend", progress="x" * 5_000))[2]
    assert "only a `complete`" in error_of(report("fail", result=1))[2]
    assert report("release", progress=[1]).status == 200
    (lease,) = site.lease("values")
    assert lease["progress"] == [1]
    assert report("complete", result={"url": "u"}).status == 200
    name = {"account": "curl", "function": "values", "id": "a"}
    assert site.get("/v1/items", **name, wait=60).json()["result"] == {"url": "u"}
    assert error_of(site.get("/v1/items", **name, wait=61))[0] == 400
    assert error_of(site.get("/v1/items", **name | {"id": "b"}, wait=0.05))[0] == 404
