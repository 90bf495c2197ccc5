"""The faust processor on real Kafka: other clients' records, a stalled write, and no Redis."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from confluent_kafka import Producer as PlainProducer

from fairlane import Producer
from fairlane.processors.backend import open_backend
from fairlane.processors.runners.workers import COMMIT_SECONDS
from fairlane.schemas.routes import Topic
from tests.support.deployment import Deployment
from tests.support.java_producer import send_with_java

EVENTS = Topic("free", "events")


@pytest.fixture(scope="module")
def site(tmp_path_factory, kafka, redis_server):
    """Every process starts while Redis is down."""
    folder = tmp_path_factory.mktemp("kafka-path")
    with Deployment(folder, kafka=kafka, redis=redis_server, namespace="kafka-path") as site:
        redis_server.kill()
        try:
            site.init()
            for start in (site.process, site.serve, site.work):
                start(wait=False)
            site.wait_until_ready()
            yield site
        finally:
            redis_server.start()


@pytest.fixture(scope="module")
def backend(site):
    with open_backend(site.config) as backend:
        yield backend


def event(account, id, **fields):
    return {"account": account, "function": "f", "id": id, **fields}


def send_plainly(site, key, values):
    producer = PlainProducer({"bootstrap.servers": site.config.log.kafka})
    for value in values:
        text = json.dumps(value) if isinstance(value, dict) else value
        producer.produce(EVENTS.name(site.config.namespace), text, key, partition=0)
    assert producer.flush(30) == 0


def ids_run(site, account):
    site.drain()
    return sorted(run.id for run in site.runs("start") if run.account == account)


@contextmanager
def writes_stalled(engine):
    """An embedded database has one writer at a time."""
    held, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.transact, lambda _: (held.set(), done.wait()))
        try:
            assert held.wait(30)
            yield
        finally:
            done.set()


def test_every_service_serves_with_redis_down(site):
    site.publish([event("uncached", "file", tier="pro")])
    with Producer(site.config) as producer:
        producer.enqueue("uncached", "f", id="library")
    assert ids_run(site, "uncached") == ["file", "library"]
    assert site.admin.account("uncached").database == "pro"
    assert all(service.running() for service in site.services)


def test_javas_producer_picks_our_partition_and_its_events_run(site, kafka, backend):
    accounts = [*(f"java-{n}" for n in range(10)), "Zoë", "顧客"]
    topic = EVENTS.name(site.config.namespace)
    theirs = send_with_java(kafka, topic, [event(account, "java") for account in accounts])
    with Producer(site.config) as producer:
        producer.enqueue_many(event(account, "ours") for account in accounts)
    ours = {}
    for partition, (_, end) in enumerate(backend.log.bounds(EVENTS)):
        for record in backend.log.read(EVENTS, partition, 0) if end else ():
            if b'"ours"' in record.value:
                ours |= {each["account"]: partition for each in json.loads(record.value)}
    assert ours == dict(zip(accounts, theirs, strict=True))
    assert len(set(theirs)) > 1
    site.drain()
    ran = [(run.account, run.id) for run in site.runs("start") if run.account in accounts]
    assert sorted(ran) == sorted((each, id) for each in accounts for id in ("java", "ours"))


def test_bad_records_are_rejected_and_their_neighbours_run(site):
    bad = [event("mixed", "x", delay="soon"), b"not JSON", None]
    send_plainly(site, "mixed", [event("mixed", "first"), *bad, event("mixed", "last")])
    assert ids_run(site, "mixed") == ["first", "last"]
    rejected = sorted(site.admin.rejected().rejected, key=lambda each: each.offset)
    for each, words in zip(rejected, ["`delay`", "not JSON", "no value"], strict=True):
        assert words in each.reason
    assert site.admin.status().databases[0].lag == {"events": 0, "moves": 0, "bulk": 0}


def test_records_behind_a_stalled_write_survive_the_processors_death(site, backend):
    processor, ids = site.services[0], [str(n) for n in range(10)]
    site.drain()
    with writes_stalled(backend.databases["free"].engine):
        send_plainly(site, "stalled", [event("stalled", id) for id in ids])
        time.sleep(2.5 * COMMIT_SECONDS)
        processor.kill()
        assert site.admin.status().databases[0].lag["events"] == 10
    processor.start(wait=False)
    assert ids_run(site, "stalled") == ids
    site.check()
