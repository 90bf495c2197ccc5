"""One account's bad items cost other accounts nothing, with every part in a process of its own."""

from collections import Counter
from contextlib import suppress

import pytest

from fairlane import Executor, Fatal
from tests.executor.support import running
from tests.support.deployment import RECORDING, Deployment

BAD_HANDLERS = RECORDING.with_name("bad_handlers.py")

# What each kind of bad item does, and how its error starts.
BAD = {
    "hanging": (["hangs"], "Timeout"),
    "crashing": (["crashes"], "Crash"),
    "hungry": (["eats memory"], "MemoryError"),
    "holding": (["holds the GIL", 600], "Timeout"),
}


@pytest.fixture
def site(request, tmp_path, namespace):
    """Without FoundationDB, `servers` is Kafka and Redis on embedded databases."""
    servers = {}
    if getattr(request, "param", None) == "servers":
        servers["kafka"] = request.getfixturevalue("kafka")
        servers["redis"] = request.getfixturevalue("redis_server")
        with suppress(pytest.skip.Exception):
            servers["clusters"] = request.getfixturevalue("fdb_clusters")
    with Deployment(tmp_path, namespace=namespace, **servers) as site:
        site.init()
        site.process(wait=False)
        site.serve()
        yield site


def item(account, id, *data, **fields):
    return {"account": account, "function": "f", "id": id, "data": data} | fields


def explained(site, events):
    return [site.admin.explain(each["account"], each["function"], each["id"]) for each in events]


@pytest.mark.parametrize("site", ["embedded", "servers"], indirect=True)
def test_healthy_items_complete_beside_hanging_crashing_hungry_and_gil_holding_ones(site):
    # The timeout is longer than the lease, so the GIL is held past `ttl`.
    executor = site.work(module=BAD_HANDLERS, ttl=4, handler={"isolate": True, "timeout": 5})
    functions = ["f", "f", "on-a-thread", "on-the-loop"]
    healthy = [
        item(f"account-{n % 10}", str(n), *[["sleeps", 0.2], ["needs memory"]][n // 40 % 2])
        | {"function": functions[n // 10 % 4]}
        for n in range(200)
    ]
    # Each account has bad items too, spread among the healthy ones.
    bad = [
        item(f"account-{(2 * n + place) % 10}", f"{kind}-{n}", *data, max_attempts=2)
        for n in range(5)
        for place, (kind, (data, _)) in enumerate(BAD.items())
    ]
    site.publish(each for n in range(20) for each in [bad[n], *healthy[10 * n : 10 * n + 10]])
    site.drain(timeout=200)

    once = Counter((each["id"], 1) for each in healthy)
    twice = Counter((each["id"], attempt) for each in bad for attempt in (1, 2))
    assert Counter((run.id, run.attempt) for run in site.runs("start")) == once + twice
    assert Counter((run.id, run.attempt) for run in site.runs("end")) == once
    assert {each.state for each in explained(site, healthy)} == {"completed"}
    for letter in explained(site, bad):
        assert (letter.state, letter.attempts, letter.expiries) == ("dead", 2, 0)
        assert letter.error.startswith(BAD[letter.id.partition("-")[0]][1])
    assert executor.running()
    assert executor.output().count("is a dead letter") == len(bad)
    site.check()


@pytest.mark.parametrize("data", [["crashes"], ["holds the GIL", 5]], ids=lambda data: data[0])
def test_without_isolation_only_the_item_that_stops_the_executor_dies(site, data):
    executor = site.work(module=BAD_HANDLERS, ttl=2, concurrency=30)
    healthy = [item("b", str(n), "sleeps", 1) for n in range(20)]
    site.publish([*healthy[:10], item("a", "bad", *data), *healthy[10:]])

    def restarted_until_drained():
        executor.start(wait=False)
        return site.admin.dead().dead and site.drained()

    site.until(restarted_until_drained, "the queue to drain", timeout=200)
    (letter,) = site.admin.dead().dead
    assert (letter.id, letter.attempts) == ("bad", 0)
    assert {each.state for each in explained(site, healthy)} == {"completed"}
    starts = site.runs("start")
    assert {run.attempt for run in starts} == {1}
    assert sum(run.account == "b" for run in starts) > len(healthy), "none was beside it"


@pytest.mark.parametrize(
    "handler", [{"timeout": 2}, {"isolate": True, "interruptible": True}], ids=str
)
def test_a_hung_item_gives_up_its_key(site, handler):
    site.work(module=BAD_HANDLERS, handler=handler, ttl=3600)
    limit = {"type": "configure", "account": "a", "function": "f", "key_concurrency": 1}
    site.publish([limit, item("a", "first", "hangs", key="k", max_attempts=1)])
    site.until(lambda: site.runs("start"), "the first item to start")
    site.publish([item("a", "second", "sleeps", 0, key="k")])
    if "interruptible" in handler:
        site.until(lambda: site.admin.account("a").queued, "the second item to be stored")
        assert site.admin.explain("a", "f", "second").reason == "concurrency"
        site.publish([{"type": "cancel", "account": "a", "function": "f", "id": "first"}])
    site.drain()
    states = [site.admin.explain("a", "f", id).state for id in ("first", "second")]
    assert states == ["dead" if "timeout" in handler else "cancelled", "completed"]


def test_a_batch_handler_gets_each_accounts_items_together(site):
    limit = {"type": "configure", "account": "limited", "concurrency": 4}
    accounts = ["a", "b", "limited"]
    site.publish([limit, *(item(account, str(n)) for n in range(20) for account in accounts)])
    site.until(lambda: sum(each.queued for each in site.admin.status().databases) == 60)
    executor, batches = Executor(site.config, concurrency=2), []

    @executor.batch("f", size=10, wait=0.5)
    def handler(items):
        batches.append(items)
        return {each.id: Fatal("no") for each in items if each.id == "7"}

    with running(executor):
        site.drain()
    assert all(len({each.account for each in batch}) == 1 for batch in batches)
    sizes = {name: [len(each) for each in batches if each[0].account == name] for name in accounts}
    assert [sum(each) for each in sizes.values()] == [20] * 3
    assert max(sizes["limited"]) <= 4 < max(sizes["a"]) <= 10
    assert sorted((each.account, each.id) for each in site.admin.dead().dead) == [
        (account, "7") for account in accounts
    ]
