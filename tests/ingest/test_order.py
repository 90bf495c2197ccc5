"""What a caller sends after a large call comes after it, by whichever way the call was made."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from fairlane import AsyncProducer, Producer
from fairlane._services import ROLES, running
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.outbox_relay import OutboxRelay
from fairlane.ingest.outbox_table import OutboxTable
from fairlane.outbox import Outbox
from fairlane.processors.apply import Processor
from fairlane.processors.backend import open_backend
from fairlane.runtime.config import load_config
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig
from tests.support.running_service import Site

COUNT = 1_500
EVENTS = Topic("free", "events")
NOISY = partition_of("noisy", 2)


def items(account, count=COUNT, **fields):
    event = {"account": account, "function": "f"}
    return [event | {"id": str(n), "data": n} | fields for n in range(count)]


def apply(backend, topic):
    """Nothing makes a processor read one lane before another."""
    processor = Processor(backend, "free")
    for partition, (_, end) in enumerate(backend.log.bounds(topic)):
        offset = processor.position(topic, partition)
        while offset < end:
            offset = processor.apply(topic, partition, backend.log.read(topic, partition, offset))


def send_async(site, events):
    async def send():
        async with AsyncProducer(site.config) as producer:
            await producer.enqueue_many(events)

    asyncio.run(send())


@pytest.mark.parametrize("log", ["embedded", "kafka"])
def test_an_item_does_not_overtake_a_large_call_of_its_key(log, request, tmp_path, namespace):
    kafka = request.getfixturevalue("kafka") if log == "kafka" else None
    site = Site(tmp_path, namespace=namespace, kafka=kafka)
    config = load_config(site.config)
    with (
        running(config, roles=ROLES, init=True),
        Producer(config) as producer,
        open_backend(config) as backend,
    ):
        ways = {
            "many": producer.enqueue_many,
            "async": lambda events: send_async(site, events),
            "group": lambda events: producer.enqueue_group("group", events, id="g"),
            "http": lambda events: site.post("/v1/events", {"events": events}),
            "file": lambda events: site.run("publish", "-", input=json.dumps(events)),
        }
        for way, send in ways.items():
            ordered = {"type": "configure", "account": way, "function": "f", "ordered": True}
            producer.enqueue_many([ordered])
            send(items(way, 1_001, key="k"))
            producer.enqueue(way, "f", id="last", key="k")
        apply(backend, EVENTS)
        started = {way: [] for way in ways}
        while min(map(len, started.values())) < 3:
            leases = site.lease("f", max=10)
            assert leases, started
            for lease in leases:
                started[lease["account"]].append(lease["id"])
            results = [{"token": lease["token"], "outcome": "complete"} for lease in leases]
            assert site.post("/v1/results", {"results": results}).status == 200
    assert {way: ids[:3] for way, ids in started.items()} == {way: list("012") for way in ways}


def test_an_outbox_row_does_not_overtake_a_large_call_of_its_key(postgres, namespace):
    rig = Rig()
    rig.command("configure", "acme", function="f", ordered=True)
    with (
        closing(OutboxRelay(postgres.url, OutboxTable(namespace), rig.publisher)) as relay,
        psycopg.connect(postgres.url, autocommit=True) as connection,
    ):
        relay.step(wait=0)
        rig.publish(*items("acme", key="k"))
        Outbox(namespace).enqueue(connection, "acme", "f", id="last", key="k")
        assert relay.step(wait=0) == 1
    apply(rig.backend, EVENTS)
    assert [each.id for each in rig.lease(10)] == ["0"]


@pytest.mark.parametrize("counts", [(1_001, 1), (1, 1_001)])
def test_debounce_keeps_the_data_of_the_later_call_in_one_millisecond(counts):
    rig = Rig()
    for count, data in zip(counts, ("earlier", "later"), strict=True):
        rig.publish(*items("acme", count, key="k", debounce=5, id=None, data=data))
    rig.pump()
    rig.advance(5)
    assert [bytes(each.data) for each in rig.drain()] == [b'"later"']


@pytest.mark.parametrize("fields", [{}, {"data": "x" * 500_000}], ids=["many", "heavy"])
def test_a_large_call_does_not_overtake_a_pause(fields):
    rig = Rig()
    rig.publish({"type": "configure", "account": "acme", "paused": True})
    rig.publish(*items("acme", 9 if fields else COUNT, **fields))
    for lane in ("bulk", "events"):
        apply(rig.backend, Topic("free", lane))
        assert rig.lease() == []


def test_a_resume_and_a_cancel_follow_a_large_call():
    rig = Rig()
    rig.command("configure", "acme", paused=True, concurrency=2)
    rig.publish(*items("acme"), *items("acme", 2, priority=5, id=None, data="urgent"))
    rig.publish({"type": "cancel", "account": "acme", "function": "f", "id": "0"})
    rig.publish(*items("acme", 1, id="last"))
    rig.publish({"type": "configure", "account": "acme", "paused": False})
    apply(rig.backend, EVENTS)
    urgent = rig.lease(10)
    assert [bytes(each.data) for each in urgent] == [b'"urgent"'] * 2
    rig.settle(urgent)
    assert {each.id for each in rig.lease(10)} == {"1", "2"}


@pytest.mark.parametrize(("each", "fields"), [(16, {}), (1, {"data": "x" * 70_000})])
def test_a_large_call_for_many_accounts_stays_on_the_events_lane(each, fields):
    rig = Rig()
    rig.publish(*(event for n in range(65) for event in items(f"a{n}", each, **fields)))
    assert not any(end for _, end in rig.log.bounds(Topic("free", "bulk")))


def test_a_cancel_and_a_pause_hold_for_a_bulk_call_that_they_overtake():
    rig = Rig()
    rig.publish(*items("acme", 2), *items("paused", 1), bulk=True)
    rig.publish({"type": "cancel", "account": "acme", "function": "f", "id": "0"})
    rig.publish({"type": "configure", "account": "paused", "paused": True})
    apply(rig.backend, EVENTS)
    assert [(each.account, each.id) for each in rig.drain()] == [("acme", "1")]


def test_a_large_call_holds_up_no_other_account_in_the_log():
    rig = Rig()
    rig.publish(*items("noisy", 5_000))
    rig.send("free", items("quiet", 1), key="noisy")  # so that they share a partition
    rig.processors["free"].apply_many(EVENTS, {NOISY: rig.log.read(EVENTS, NOISY, 0)})
    assert [each.account for each in rig.lease(10)] == ["quiet"]


@pytest.mark.parametrize("fields", [{}, {"data": "x" * 500_000}], ids=["many", "heavy"])
def test_a_large_call_holds_up_no_other_thread_of_its_producer(fields, monkeypatch):
    rig, writing, done = Rig(), threading.Event(), threading.Event()
    append = rig.log.append

    def slowly(entries):
        if entries[0].key == "noisy":
            writing.set()
            assert done.wait(10)
        append(entries)

    monkeypatch.setattr(rig.log, "append", slowly)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(rig.publish, *items("noisy", 9 if fields else COUNT, key="k", **fields))
        assert writing.wait(30)
        rig.publish(*items("quiet", 1))
        done.set()
        large.result()


@pytest.mark.parametrize(("silent_seconds", "most"), [(0, 100), (3, 1_000)])
def test_a_flood_takes_long_turns_only_while_nothing_else_arrives(silent_seconds, most):
    rig = Rig()
    rig.publish(*items("noisy", 2_000))
    processor = rig.processors["free"]
    processor.apply_many(EVENTS, {NOISY: rig.log.read(EVENTS, NOISY, 0)})
    rig.advance(silent_seconds)
    processor.catch_up(EVENTS, NOISY)
    assert most - 10 < processor.counts["applied"] <= most
