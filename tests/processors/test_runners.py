"""Each runner on each log that it serves, with an applier that records what it is given."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, nullcontext

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from fairlane.ingest.log import open_log
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry
from fairlane.processors.runners import consumer_group, direct, topics, workers
from fairlane.processors.runners.direct import run_direct
from fairlane.processors.runners.faust_app import run_faust
from fairlane.processors.runners.workers import Workers, group_name
from fairlane.runtime.clock import ManualClock
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.support.runners import Recorder, until

EVENTS, MOVES, BULK = (Topic("free", lane) for lane in INPUT_LANES)
PRO = Topic("pro", "events")
HOME = partition_of("a", 2)
KEYS = {partition_of(key, 2): key for key in "abcdefgh"}
on_kafka = pytest.mark.parametrize("rig", ["direct", "faust"], indirect=True)


class Rig:
    def __init__(self, kind, config, log):
        self.kind, self.config, self.log = kind, config, log
        self.free, self.pro = Recorder("free"), Recorder("pro")
        self.runs = []

    def start(self, *appliers):
        stop, ended = threading.Event(), Future()
        appliers = appliers or [self.free]

        def run():
            try:
                if self.kind == "faust":
                    asyncio.run(run_faust(self.config, appliers, stop))
                else:
                    run_direct(self.config, self.log, appliers, stop)
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self.runs.append((stop, ended))
        return stop, ended

    def send(self, topic, values, key="a"):
        self.log.append([Entry(topic, key, value) for value in values])


@pytest.fixture(params=["embedded", "direct", "faust"])
def rig(request, tmp_path, namespace, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = {"path": "log"}
    if request.param != "embedded":
        place = {"kafka": request.getfixturevalue("kafka").address}
    config = parse_config({"namespace": namespace, "log": place | {"partitions": 2}}, tmp_path)
    with closing(open_log(config)) as log:
        log.create([Topic(name, lane) for name in config.databases for lane in INPUT_LANES])
        rig = Rig(request.param, config, log)
        yield rig
        for stop, ended in rig.runs:
            stop.set()
            ended.exception(30)
    assert {path.name for path in tmp_path.iterdir()} <= {"log"}


def numbers(start, end, width=1):
    return [b"%*d" % (width, n) for n in range(start, end)]


def test_starts_at_the_stored_offset_and_loses_nothing_to_failures(rig):
    calls = []

    def stumble(topic, records):
        calls.append(topic)
        if len(calls) % 4 == 0:
            raise Unavailable("a write failed")
        return records[:17]

    rig.free.before = stumble
    for topic in (EVENTS, MOVES, BULK):
        rig.send(topic, numbers(0, 200))
    rig.free.offsets[EVENTS, HOME] = 150
    stop, ended = rig.start()
    until(lambda: len(rig.free.values[EVENTS]) == 50)
    rig.send(EVENTS, numbers(200, 300))
    expected = {EVENTS: numbers(150, 300), MOVES: numbers(0, 200), BULK: numbers(0, 200)}
    until(lambda: rig.free.values == expected and rig.free.tended >= 100)
    assert rig.free.skipped == []
    stop.set()
    assert ended.result(30) is None


def test_trouble_stays_in_its_database_and_a_flood_in_its_lane(rig, monkeypatch):
    monkeypatch.setattr(workers, "PARTITION_BUFFER_BYTES", 2 << 20)
    held, hold = [], Workers.hold
    monkeypatch.setattr(
        Workers, "hold", lambda self, places: (held.append(self), hold(self, places))
    )
    gate = threading.Event()
    rig.free.before = lambda topic, records: (topic != BULK or gate.wait(30)) and records
    rig.pro.trouble = Unavailable("down")
    flood = numbers(0, 300, width=100_000)
    rig.send(BULK, flood)
    rig.send(PRO, [b"late"])
    rig.start(rig.free, rig.pro)
    try:
        until(lambda: any(f.size and not f.wants_records for w in held for f in w.feeds()))
        rig.send(EVENTS, [b"quick"])
        rig.send(MOVES, [b"move"])
        until(lambda: rig.free.values[EVENTS] and rig.free.values[MOVES])
        assert max(feed.fetched for w in held for feed in w.feeds()) < len(flood)
    finally:
        gate.set()
    rig.pro.trouble = None
    until(lambda: len(rig.free.values[BULK]) == len(flood) and rig.pro.values[PRO])
    assert rig.free.values[BULK] == flood


@pytest.mark.parametrize("rig", ["faust"], indirect=True)
def test_a_quiet_runner_takes_up_a_flood_and_a_second_member(rig, monkeypatch):
    monkeypatch.setattr(workers, "_QUIET_SECONDS", 0.2)
    rig.start()
    rig.send(EVENTS, numbers(0, 1))
    until(lambda: rig.free.values[EVENTS])
    time.sleep(2)
    rig.send(EVENTS, numbers(1, 300, 10_000))
    until(lambda: len(rig.free.values[EVENTS]) == 300)
    time.sleep(2)
    other = Recorder("free")
    rig.start(other)
    until(lambda: other.offsets)
    for key in KEYS.values():
        rig.send(BULK, [key.encode()], key)
    until(lambda: len({*rig.free.values[BULK], *other.values[BULK]}) == 2)


def test_a_refusal_ends_the_run(rig):
    def refuse(topic, records):
        raise Refused("a newer format")

    rig.free.before = refuse
    rig.send(EVENTS, [b"1"])
    with pytest.raises(Refused, match="a newer format"):
        rig.start()[1].result(30)


def test_an_offset_that_retention_has_passed_ends_the_run(rig):
    rig.send(EVENTS, numbers(0, 5))
    rig.log.trim(EVENTS, HOME, 5)
    with pytest.raises(Refused, match="retention"):
        rig.start()[1].result(30)


@on_kafka
def test_a_topic_recreated_under_a_runner_ends_the_run(rig, kafka, monkeypatch):
    """With nothing read from it, no offset is out of range to give it away."""
    looking, describe = threading.Lock(), rig.log.describe.__func__

    def describe_between_changes(log, topic):
        with looking if threading.current_thread().name == "topics" else nullcontext():
            return describe(log, topic)

    monkeypatch.setattr(type(rig.log), "describe", describe_between_changes)
    monkeypatch.setattr(topics, "WATCH_TOPICS_SECONDS", 0.1)
    _, ended = rig.start()
    until(lambda: rig.free.tended)
    admin, name = AdminClient({"bootstrap.servers": kafka.address}), BULK.name(rig.config.namespace)
    with looking:
        admin.delete_topics([name])[name].result()
        until(lambda: name not in admin.list_topics(timeout=5).topics)
        rig.log.create([BULK])
    with pytest.raises(Refused, match="`bulk` topic of database `free` was recreated"):
        ended.result(30)


@on_kafka
def test_a_missing_topic_names_init(rig):
    with pytest.raises(Refused, match="fairlane init"):
        rig.start(Recorder("other"))[1].result(30)


@on_kafka
def test_other_clients_records_arrive_and_the_group_shows_no_lag(rig):
    client = {"bootstrap.servers": rig.config.log.kafka}
    name = EVENTS.name(rig.config.namespace)
    sent = [None]
    for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
        producer = Producer(client | {"compression.type": codec})
        sent.append(codec.encode() * 500)
        for value in sent if codec == "none" else sent[-1:]:
            producer.produce(name, value, partition=1)
        producer.flush(10)
    times = []
    rig.free.before = lambda topic, records: times.extend(r.time_ms for r in records) or records
    rig.start()
    until(lambda: rig.free.values[EVENTS] == sent)
    assert times == [record.time_ms for record in rig.log.read(EVENTS, 1, 0)]
    with closing(Consumer(client | {"group.id": group_name(rig.config, "free")})) as tool:
        until(lambda: tool.committed([TopicPartition(name, 1)], 10)[0].offset == len(sent))


@on_kafka
def test_the_cursor_passes_transaction_markers_and_aborted_records(rig):
    name = EVENTS.name(rig.config.namespace)
    producer = Producer({"bootstrap.servers": rig.config.log.kafka, "transactional.id": name})
    producer.init_transactions(60)
    rig.start()
    for number, (value, end) in enumerate(
        [(b"kept", producer.commit_transaction), (b"aborted", producer.abort_transaction)], 1
    ):
        producer.begin_transaction()
        producer.produce(name, value, partition=1)
        producer.flush(30)
        end(30)
        until(lambda: rig.free.offsets[EVENTS, 1] == 2 * number)  # noqa: B023
    assert set(rig.free.values[EVENTS]) == {b"kept", b"[]"}
    assert [each[::2] for each in rig.log.read(EVENTS, 1, 0)] == [(0, b"kept"), (3, b"[]")]


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
def test_the_embedded_log_expires_behind_the_processor(rig, monkeypatch):
    monkeypatch.setattr(direct, "_EXPIRE_SECONDS", 0.01)
    rig.send(EVENTS, numbers(0, 5))
    monkeypatch.setattr(rig.log, "_clock", ManualClock(1 << 42))
    rig.free.before = lambda topic, records: [each for each in records if each.offset < 3]
    rig.start()
    until(lambda: rig.log.bounds(EVENTS)[HOME] == (3, 5))


@on_kafka
def test_runners_of_both_kinds_come_and_go_in_one_group(rig):
    sent = []

    def send_until(condition):
        def step():
            for key in KEYS.values():
                sent.append(b"%d" % len(sent))
                rig.send(EVENTS, sent[-1:], key)
            return condition()

        until(step)

    other = Recorder("free")
    other.offsets, other.values, other.lock = rig.free.offsets, rig.free.values, rig.free.lock
    shared = threading.Event()
    other.before = lambda topic, records: shared.set() or records
    stop, ended = rig.start()
    send_until(lambda: rig.free.values[EVENTS])
    rig.kind = "direct" if rig.kind == "faust" else "faust"
    rig.start(other)
    send_until(shared.is_set)
    stop.set()
    send_until(ended.done)
    until(lambda: len(rig.free.values[EVENTS]) == len(sent))
    assert sorted(rig.free.values[EVENTS]) == sorted(sent)


@on_kafka
def test_a_replacement_takes_over_after_kill_9(rig, request):
    program = """if True:
        import sys, pathlib
        from tests.processors.test_runners import *
        kind, namespace, address = sys.argv[1:]
        config = parse_config({"namespace": namespace, "log": {"kafka": address}}, pathlib.Path())
        rig = Rig(kind, config, open_log(config))
        rig.free.before = lambda *_: print(flush=True) or time.sleep(60)
        rig.start()[1].result(60)
    """
    rig.send(EVENTS, numbers(0, 10))
    command = [sys.executable, "-c", program, rig.kind, rig.config.namespace, rig.config.log.kafka]
    with subprocess.Popen(command, cwd=request.config.rootpath, stdout=subprocess.PIPE) as victim:
        stalled = victim.stdout.readline()
        victim.kill()
    assert stalled
    rig.start()
    until(lambda: rig.free.values[EVENTS] == numbers(0, 10))


@pytest.mark.parametrize("rig", ["direct"], indirect=True)
def test_a_kafka_client_that_hangs_is_replaced_and_does_not_hold_up_a_stop(rig, monkeypatch):
    released, clients = threading.Event(), []

    class Hanging(Consumer):
        def subscribe(self, *given, **options):
            clients.append(self)
            if len(clients) == 1:
                released.wait()
            super().subscribe(*given, **options)

        def close(self):
            released.wait()
            super().close()

    monkeypatch.setattr(consumer_group, "Consumer", Hanging)
    monkeypatch.setattr(consumer_group, "_STUCK_SECONDS", 2)
    monkeypatch.setattr(consumer_group, "_CLOSE_SECONDS", 0.5)
    try:
        stop, ended = rig.start()
        rig.send(EVENTS, [b"1"])
        until(lambda: rig.free.values[EVENTS] == [b"1"])
        stop.set()
        assert ended.result(30) is None
    finally:
        released.set()
