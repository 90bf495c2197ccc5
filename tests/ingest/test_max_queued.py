"""`max_queued`: which accounts count as full, and how producers come to know it."""

import asyncio
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fairlane import Admin, AsyncProducer, Producer, QueueFull, Refused, Unavailable
from fairlane.dequeue.scheduler import max_queued
from fairlane.fdb_layer import layout
from fairlane.ingest.full_accounts import ProducersFullAccounts, producer_sources
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.runtime.clock import SystemClock
from fairlane.runtime.config import load_config
from fairlane.runtime.service_client import ServiceClient
from tests.support.defaults import set_defaults
from tests.support.evicting import evict
from tests.support.moving import HOUR, MovingRig, rig_on
from tests.support.running_service import serving, until


@pytest.fixture
def rig(engine):
    return MovingRig({"free": engine})


def full(rig):
    rig.wait(0.5)
    return dict(rig.backend.full.limits())


def send(rig, account, count, **fields):
    """As a plain Kafka client, which is never refused."""
    rig.send("free", [{"account": account, "function": "f", **fields}] * count)
    rig.pump()


@pytest.mark.parametrize("own", [False, True], ids=["default", "own"])
@pytest.mark.parametrize("limit", [1, 5, 31, 40])
def test_an_account_is_full_at_its_limit_wherever_its_items_wait(own, limit):
    for queued in sorted({0, 1, limit // 2, max(0, limit - 16), max(0, limit - 15), limit - 1}):
        rig = MovingRig()
        if own:
            rig.command("configure", "a", max_queued=limit)
        else:
            set_defaults(rig, tier="free", max_queued=limit)
        queued = min(queued, limit - 1)
        for count, fields in ((queued, {"delay": HOUR}), (limit - 1 - queued, {})):
            if count:
                rig.enqueue("a", count=count, **fields)
        assert full(rig) == {}
        rig.enqueue("a")
        assert full(rig) == {"a": limit}


def test_a_full_account_is_refused_until_its_items_start_and_loses_none(rig):
    set_defaults(rig, tier="free", max_queued=50)
    ids = rig.enqueue("a", count=70)
    rig.wait(0.5)
    with pytest.raises(QueueFull, match="`a` has reached its `max_queued` of 50") as raised:
        rig.publish({"account": "b", "function": "f"}, {"account": "a", "function": "f"})
    assert isinstance(raised.value, Refused)
    rig.command("cancel", "a", function="f", id=ids.pop())
    ids += rig.enqueue("b") + rig.enqueue("paying", count=60, tier="pro")
    assert full(rig) == {"a": 50}
    assert sorted(rig.run_all()) == sorted(ids)
    assert full(rig) == {}
    assert not [key for key in rig.rows("free") if key.startswith(layout.FULL)]


@pytest.mark.parametrize("evicted", [False, True])
def test_a_change_of_the_limit_reaches_backlogs_that_nothing_touches(rig, evicted, monkeypatch):
    monkeypatch.setattr(max_queued, "_PAGE_ROWS", 7)
    for account in "abcde":
        rig.enqueue(account, count=70)
    rig.enqueue("small", count=39, delay=HOUR)
    if evicted:
        evict(rig)
    set_defaults(rig, tier="free", max_queued=40)
    assert full(rig) == dict.fromkeys("abcde", 40)
    rig.command("configure", "a", max_queued="none")
    rig.command("configure", "b", max_queued=71)
    rig.command("configure", "small", max_queued=39)
    assert full(rig) == dict.fromkeys("cde", 40) | {"small": 39}
    if evicted:
        evict(rig)
    set_defaults(rig, tier="free", max_queued=None)
    assert full(rig) == {"small": 39}


def test_a_change_of_the_limit_loads_no_account_that_is_below_it():
    rig = MovingRig()
    rig.enqueue("large", count=5, delay=HOUR)
    rig.publish(*({"account": f"a{n}", "function": "f", "delay": HOUR} for n in range(20)))
    rig.pump()
    rig.restart()
    set_defaults(rig, tier="free", max_queued=5)
    assert full(rig) == {"large": 5}
    assert list(rig.service.owners["free"].state.accounts) == [layout.account_id("large")]


@pytest.mark.parametrize("kind", ["simulated", "lmdb", "fdb"])
def test_the_limit_follows_the_tier_through_a_move_and_a_replay(kind, request):
    with rig_on(kind, request, real_log=kind != "simulated") as rig:
        set_defaults(rig, tier="free", max_queued=40)
        set_defaults(rig, tier="pro", max_queued=60)
        send(rig, "acme", 50)
        assert full(rig) == {"acme": 40}
        rig.move("pro")
        rig.finish()
        assert full(rig) == {}
        send(rig, "acme", 10)
        take_snapshot(rig.backend, "pro")
        rig.lose("pro")
        rig.replay("pro")
        assert full(rig) == {"acme": 60}


def test_a_database_that_is_down_refuses_nothing_and_hides_no_other():
    rig = MovingRig()
    for tier in ("free", "pro"):
        set_defaults(rig, tier=tier, max_queued=1)
        rig.enqueue(tier, tier=tier)
    rig.engines["free"].down = True
    assert full(rig) == {"pro": 1}
    rig.publish({"account": "free", "function": "f"})
    rig.engines["free"].down = False
    rig.advance(5)
    assert full(rig) == {"free": 1, "pro": 1}


def test_an_old_answer_refuses_nobody_while_another_database_is_down():
    """No caller waits for a new answer then, however long ago the last was asked for."""
    rig = MovingRig()
    set_defaults(rig, tier="pro", max_queued=1)
    rig.enqueue("acme", tier="pro")
    rig.engines["free"].down = True
    assert full(rig) == {"acme": 1}
    assert len(rig.lease()) == 1
    rig.clock.advance(2)
    assert asyncio.run(rig.backend.full.limits_async()) == {}


def test_a_limit_that_is_not_reached_costs_an_item_nothing():
    def cost(limit):
        rig = MovingRig()
        set_defaults(rig, tier="free", max_queued=limit)
        stats = rig.engines["free"].stats
        for _ in range(2):
            before = stats.reads + stats.writes
            rig.publish(*({"account": f"a{n}", "function": "f"} for n in range(100)))
            assert len(rig.drain()) == 100
        return stats.reads + stats.writes - before

    assert cost(1_000) == cost(None)


def test_concurrent_async_calls_keep_their_order_while_the_limits_are_asked_for():
    rig = MovingRig()
    set_defaults(rig, function="f", ordered=True)
    producer = AsyncProducer._on(rig.publisher)

    async def enqueue():
        for first in (0, 20, 40):
            ids = map(str, range(first, first + 20))
            await asyncio.gather(*(producer.enqueue("a", "f", id=id, key="k") for id in ids))
            rig.clock.advance(0.35)  # the answer is now old, but still serves
        await producer.close()

    asyncio.run(enqueue())
    assert [int(lease.id) for lease in rig.drain()] == list(range(60))


def refuses(enqueue):
    try:
        enqueue()
    except QueueFull:
        return True
    return False


def test_producers_and_http_are_refused_by_a_running_service(tmp_path):
    async def enqueue_async(config):
        async with AsyncProducer(config) as producer:
            await producer.enqueue("acme", "f")

    with serving(tmp_path) as site, Admin(site.config) as admin, Producer(site.config) as producer:
        admin.configure("acme", max_queued=3)
        until(lambda: refuses(lambda: producer.enqueue("acme", "f")))
        assert refuses(lambda: asyncio.run(enqueue_async(site.config)))
        producer.enqueue("other", "f")
        until(lambda: site.get("/v1/full").json() == {"accounts": {"acme": 3}})
        reply = site.post("/v1/events", {"events": [{"account": "acme", "function": "f"}]})
        assert (reply.status, reply.json()["error"]["code"]) == (429, "queue_full")
        assert reply.headers["Retry-After"] == "1"
        admin.configure("acme", max_queued=None)
        until(lambda: not refuses(lambda: producer.enqueue("acme", "f")))


def test_a_producer_on_kafka_asks_the_service(tmp_path):
    with serving(tmp_path) as site, Admin(site.config) as admin, ExitStack() as owned:
        config = load_config(site.config)
        config = replace(config, log=replace(config.log, path=None, kafka="unused"))
        client = ServiceClient(config.server)
        owned.callback(client.close)
        (ask,) = producer_sources(config, client, SystemClock(), owned)
        site.enqueue("acme", "f", "1")
        admin.configure("acme", max_queued=1)
        until(lambda: ask() == {"acme": 1})


def test_only_the_first_publish_of_an_outage_waits_for_the_service():
    askers, answers, now = [], [], [10_000]

    def ask():
        askers.append(threading.current_thread())
        if not answers:
            raise Unavailable("no answer")
        return answers[0]

    known = ProducersFullAccounts([ask], SimpleNamespace(now_ms=lambda: now[0]), 800)
    assert known.limits() == {}
    answers.append({"acme": 5})
    now[0] += 5_000
    until(lambda: known.limits() == {"acme": 5})
    assert [each is threading.current_thread() for each in askers] == [True, False]
