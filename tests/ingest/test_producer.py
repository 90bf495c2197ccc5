"""What producers accept, and how it lands in the log."""

import asyncio
import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairlane.ingest.cache import LocalCache
from fairlane.ingest.encoding import to_event
from fairlane.ingest.log.memory import MemoryLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.producer import AsyncProducer, Producer
from fairlane.ingest.publisher import RECORD_EVENTS, Publisher
from fairlane.ingest.routing import Router
from fairlane.runtime.clock import ManualClock
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import FairlaneError, InvalidInput, PublishError, Unavailable
from fairlane.schemas.limits import MAX_DATA_BYTES, MAX_RECORD_BYTES
from fairlane.schemas.routes import LANES, Assignment, Topic

EVENTS, BULK, PRO = Topic("free", "events"), Topic("free", "bulk"), Topic("pro", "events")
GOOD = {"account": "a", "function": "f"}


class GatedLog(MemoryLog):
    def __init__(self):
        super().__init__(ManualClock())
        self.create([Topic(database, lane) for database in ("free", "pro") for lane in LANES])
        self.before = lambda topic: None

    def append(self, entries):
        self.before(entries[0].topic)
        super().append(entries)

    def records(self, topic=EVENTS):
        return [(n, record.value) for n in range(2) for record in self.read(topic, n, 0, 1 << 30)]

    def events(self, topic=EVENTS):
        return [event for _, value in self.records(topic) for event in json.loads(value)]


@pytest.fixture
def log():
    return GatedLog()


@pytest.fixture
def publisher(log, tmp_path):
    def lookup(accounts):
        return [Assignment("shard", query.tier or "free", 1) for query in accounts]

    config, clock = parse_config({}, tmp_path), ManualClock()
    return Publisher(config, log, Router(config, LocalCache(clock), lookup, clock))


@pytest.fixture
def producer(publisher):
    with Producer._on(publisher) as producer:
        yield producer


@pytest.mark.parametrize("kind", [Producer, AsyncProducer])
def test_each_call_publishes_its_event(kind, publisher, log):
    producer = kind._on(publisher)
    wait = asyncio.run if kind is AsyncProducer else lambda result: result
    at = datetime(2030, 1, 2, tzinfo=UTC)
    made = wait(producer.enqueue("a", "f", (1,), key="k", delay=timedelta(minutes=1)))
    assert wait(producer.enqueue("a", "f", id="x", env="e", at=at, max_attempts=2)) == "x"
    wait(producer.reschedule("a", "f", "x", delay=5))
    wait(producer.cancel("a", "f", "x", env="e"))
    assert wait(producer.enqueue_many([])) == []
    assert wait(producer.enqueue_many([{"type": "move", "account": "a", "to": "pro"}])) == [None]
    wait(producer.close())
    with pytest.raises(FairlaneError, match="close"):
        wait(producer.cancel("a", "f", "x"))
    sent = [
        {k: v for k, v in event.items() if v not in (None, "default")} for event in log.events()
    ]
    when = "2030-01-02T00:00:00Z"
    assert sent == [
        GOOD | {"type": "enqueue", "id": made, "data": [1], "key": "k", "delay": 60},
        GOOD | {"type": "enqueue", "id": "x", "env": "e", "at": when, "max_attempts": 2},
        GOOD | {"type": "reschedule", "id": "x", "delay": 5},
        GOOD | {"type": "cancel", "id": "x", "env": "e"},
        {"type": "move", "account": "a", "to": "pro"},
    ]


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**80), 2**80)
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=10,
    )
)
def test_data_is_kept_as_sent(data):
    assert repr(json.loads(bytes(to_event(GOOD | {"data": data}).data))) == repr(data)


def test_typed_data_is_written_as_json():
    data = {"id": uuid.UUID(int=1), "at": datetime(2030, 1, 2, tzinfo=UTC)}
    written = json.loads(bytes(to_event(GOOD | {"data": data}).data))
    assert written == {"id": str(data["id"]), "at": "2030-01-02T00:00:00Z"}


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"data": {"x": [float("nan")]}}, "`data.x[0]` is nan"),
        ({"data": float("inf")}, "`data` is inf"),
        ({"data": object()}, "`data` is of type object"),
        ({"data": {"at": b"x"}}, "`data.at` is of type bytes"),
        ({"data": b"bytes"}, "`data` is of type bytes"),
        ({"data": {1: 2}}, "`data` has a key that is not text"),
        ({"data": "\ud800"}, "`data` holds a lone surrogate"),
        ({"data": 10**5000}, "`data` has more digits"),
        ({"data": LOOP}, "nested more than 64 deep"),
        ({"data": "x" * MAX_DATA_BYTES}, "`data` is 524290 bytes"),
        ({"delay": float("nan")}, "`delay` is nan"),
        ({"delay": timedelta(seconds=-1)}, "`delay`"),
        ({"at": datetime(2030, 1, 1)}, "`at` has no time zone"),
        ({"account": 7}, "`account`"),
        ({"dalay": 1}, "`delay`"),
        ({"tier": "por"}, "`tier`: unknown tier `por`"),
    ],
)
def test_one_invalid_event_is_named_and_stops_them_all(producer, log, fields, complaint):
    with pytest.raises(InvalidInput, match=r"events\[1\]: .*" + re.escape(complaint)):
        producer.enqueue_many([GOOD, GOOD | fields])
    assert log.events() == []


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        (GOOD, "must be a list"),
        ([None], "object"),
        ([{"type": "move", "account": "a", "to": "pro-2"}], "unknown shard or tier"),
    ],
)
def test_other_mistakes(producer, events, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        producer.enqueue_many(events)


def test_records_are_cut_and_keep_each_accounts_order_and_partition(producer, log):
    events = [
        {"account": f"a{n % 7}", "function": "f", "data": [n, "x" * (400_000 if n < 20 else 0)]}
        for n in range(6000)
    ]
    ids = producer.enqueue_many(iter(events))
    assert len(set(ids)) == len(events)
    assert log.records(BULK) == []
    assert len(log.records()) < 25
    for partition, value in log.records():
        assert len(value) <= MAX_RECORD_BYTES
        assert len(json.loads(value)) <= RECORD_EVENTS
        assert {partition_of(event["account"], 2) for event in json.loads(value)} == {partition}
    landed = log.events()
    for n in range(7):
        assert [event["id"] for event in landed if event["account"] == f"a{n}"] == ids[n::7]


@pytest.mark.parametrize(
    ("count", "bulk", "topic"),
    [(1_001, None, EVENTS), (1_001, False, EVENTS), (1, True, BULK)],
)
def test_the_lane(producer, log, count, bulk, topic):
    producer.enqueue_many([GOOD] * count, bulk=bulk)
    assert len(log.events(topic)) == count


def test_an_accounts_first_tier_places_it(producer, log):
    producer.enqueue_many([GOOD, GOOD | {"tier": "pro"}, GOOD | {"tier": "free"}])
    assert len(log.events(PRO)) == 3


def test_a_failed_publish_carries_its_ids(producer, log):
    log.down = True
    with pytest.raises(PublishError) as raised:
        producer.enqueue_many([GOOD, GOOD | {"account": "b", "id": "x"}])
    assert len(raised.value.ids[0]) == 32
    assert raised.value.ids[1] == "x"


def test_threads_share_records_and_do_not_wait_for_bulk(producer, publisher, log):
    def hold(topic):
        waiting = publisher._batchers["events", "small"]._waiting
        while topic == EVENTS and not log.records() and len(waiting) < 20:
            entered.set()
            done.wait(0.01)
        if topic == BULK:
            assert done.wait(30)

    entered, done, log.before = threading.Event(), threading.Event(), hold
    with ThreadPoolExecutor(22) as pool:
        flood = pool.submit(producer.enqueue_many, [GOOD], bulk=True)
        pool.submit(producer.enqueue, "a", "f")
        assert entered.wait(30)
        ids = list(pool.map(lambda _: producer.enqueue("a", "f"), range(20)))
        done.set()
    assert len(log.records()) == 2
    assert {event["id"] for event in log.events()[1:]} == set(ids)
    assert flood.result() == [log.events(BULK)[0]["id"]]


def test_tasks_share_records_in_order_and_fail_apart(publisher, log):
    gate = threading.Event()

    def hold(topic):
        assert gate.wait(30)
        if topic == PRO:
            raise Unavailable("no leader")

    async def main():
        async with AsyncProducer._on(publisher) as producer:
            calls = [asyncio.create_task(producer.enqueue("a", "f", n)) for n in range(200)]
            doomed = asyncio.create_task(producer.enqueue("b", "f", tier="pro"))
            await asyncio.sleep(0)
            calls.pop(0).cancel()
            gate.set()
            await asyncio.gather(*calls)
            with pytest.raises(PublishError, match="no leader"):
                await doomed

    log.before = hold
    asyncio.run(main())
    assert len(log.records()) <= 2
    assert [event["data"] for event in log.events()] == list(range(200))
