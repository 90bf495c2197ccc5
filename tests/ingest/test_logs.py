"""One conformance suite for the three logs, then what is particular to each."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka import KafkaError, KafkaException, Uuid
from confluent_kafka.admin import AdminClient, ConfigResource

from fairlane.ingest.log import kafka as kafka_module
from fairlane.ingest.log import open_log
from fairlane.ingest.log.embedded import EmbeddedLog
from fairlane.ingest.log.memory import MemoryLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry
from fairlane.runtime.clock import ManualClock, SystemClock
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import ConfigError, Refused, Unavailable
from fairlane.schemas.limits import MAX_RECORD_BYTES
from fairlane.schemas.routes import Topic
from tests.servers import Kafka, free_port
from tests.support.java_producer import send_with_java

EVENTS = Topic("free", "events")
PARTITIONS = 3
HOME = partition_of("a", PARTITIONS)


def configure(folder, namespace="test", **log):
    return parse_config({"namespace": namespace, "log": {"partitions": PARTITIONS} | log}, folder)


@pytest.fixture(params=["memory", "embedded", "kafka"])
def log(request, tmp_path, namespace):
    if request.param == "memory":
        opened = MemoryLog(SystemClock(), PARTITIONS)
    elif request.param == "embedded":
        opened = open_log(configure(tmp_path, path="log"))
    else:
        address = request.getfixturevalue("kafka").address
        opened = open_log(configure(tmp_path, namespace, kafka=address))
    with closing(opened):
        opened.create([EVENTS])
        yield opened


def values(log, partition=HOME, offset=0):
    found = []
    while records := log.read(EVENTS, partition, offset):
        found += [record.value for record in records]
        offset = records[-1].offset + 1
    return found


def test_creating_again_changes_nothing(log):
    before = log.describe(EVENTS)
    log.append([Entry(EVENTS, "a", b"1")])
    log.create([EVENTS, Topic("pro", "events")])
    assert log.describe(EVENTS) == before
    assert (len(before.id), before.partitions) == (16, PARTITIONS)
    assert log.describe(Topic("pro", "events")).id != before.id
    assert values(log) == [b"1"]


def test_a_missing_topic_names_init(log):
    missing = Topic("free", "moves")
    for call in (log.describe, log.bounds, lambda topic: log.read(topic, 0, 0)):
        with pytest.raises(Refused, match="fairlane init"):
            call(missing)


def test_records_keep_their_order_in_their_keys_partition(log):
    keys = [f"é{'x' * (n % 9)}{n % 20}" for n in range(200)]
    before_ms = SystemClock().now_ms()
    log.send([]).result()
    log.send([Entry(EVENTS, key, b"%d" % n) for n, key in enumerate(keys)]).result()
    for partition, bounds in enumerate(log.bounds(EVENTS)):
        sent = [b"%d" % n for n, key in enumerate(keys) if partition_of(key, 3) == partition]
        records = log.read(EVENTS, partition, 0)
        assert [(r.offset, r.value) for r in records] == list(enumerate(sent))
        assert bounds == (0, len(sent))
        assert before_ms <= records[0].time_ms <= SystemClock().now_ms()
        assert log.read(EVENTS, partition, len(sent)) == []
        assert log.read(EVENTS, partition, len(sent) + 5) == []


def test_large_records_come_back_whole_and_reads_are_bounded(log):
    sent = [bytes([n]) * MAX_RECORD_BYTES for n in range(13)] + [b""]
    log.append([Entry(EVENTS, "a", value) for value in sent])
    assert [record.offset for record in log.read(EVENTS, HOME, 2, max_bytes=1)] == [2]
    assert len(log.read(EVENTS, HOME, 0)) == 2
    assert values(log) == sent


def test_reading_a_trimmed_offset_is_refused(log):
    log.append([Entry(EVENTS, "a", b"%d" % n) for n in range(5)])
    log.trim(EVENTS, HOME, 3)
    assert log.bounds(EVENTS)[HOME] == (3, 5)
    assert values(log, offset=3) == [b"3", b"4"]
    log.trim(EVENTS, HOME, 5)
    assert values(log, offset=5) == []
    with pytest.raises(Refused, match="retention"):
        log.read(EVENTS, HOME, 4)


def test_threads_share_a_log(log):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: log.append([Entry(EVENTS, "a", b"%d" % n)]), range(100)))
    assert sorted(map(int, values(log))) == list(range(100))


def test_a_memory_log_that_is_down_takes_nothing():
    log = MemoryLog(ManualClock())
    log.create([EVENTS])
    log.down = True
    assert isinstance(log.send([Entry(EVENTS, "a", b"1")]).exception(), Unavailable)
    with pytest.raises(Unavailable):
        log.bounds(EVENTS)
    log.down = False
    assert log.bounds(EVENTS) == [(0, 0), (0, 0)]


def test_the_embedded_log_drops_only_what_is_old_and_applied(tmp_path):
    clock, outcomes = ManualClock(), Topic("free", "outcomes")
    with closing(EmbeddedLog(configure(tmp_path, path="log", retention="1h"), clock)) as log:
        log.append([Entry(EVENTS, "a", b"old")] * 700 + [Entry(outcomes, "a", b"old")])
        clock.advance(3601)
        log.append([Entry(EVENTS, "a", b"kept")])
        assert log.bounds(EVENTS)[HOME] == (0, 701)
        for applied, first, more in [
            (0, 0, False),
            (3, 3, False),
            (701, 503, True),
            (701, 700, False),
        ]:
            assert log.expire({(EVENTS, HOME): applied}) == more
            assert log.bounds(EVENTS)[HOME] == (first, 701)
        assert values(log, offset=700) == [b"kept"]
        assert log.bounds(outcomes)[HOME] == (1, 1)


def test_a_broker_with_no_topic_ids_is_refused(kafka, tmp_path, namespace, monkeypatch):
    describe = AdminClient.describe_topics

    def without_ids(*arguments, **options):
        asked = describe(*arguments, **options)
        for future in asked.values():
            future.result().topic_id = Uuid(0, 0)
        return asked

    monkeypatch.setattr(AdminClient, "describe_topics", without_ids)
    with closing(open_log(configure(tmp_path, namespace, kafka=kafka.address))) as log:
        for call in (lambda topic: log.create([topic]), log.describe, log.bounds):
            with pytest.raises(Refused, match=r"2\.8 or later"):
                call(EVENTS)


def test_no_topic_is_made_with_fewer_replicas_than_brokers_are_named(kafka, tmp_path, namespace):
    addresses = f"{kafka.address},127.0.0.1:{free_port()}"
    config = configure(tmp_path, namespace, kafka=addresses)
    with closing(open_log(config)) as log, pytest.raises(Refused, match="need 2 replicas"):
        log.create([EVENTS])


def test_processes_share_the_embedded_log_and_need_neither_fdb_nor_faust(tmp_path):
    (tmp_path / "fairlane.toml").write_text('[log]\npath = "log"\npartitions = 3\n')
    program = """if True:
        import os, sys
        from fairlane.ingest import publisher
        from fairlane.ingest.producer import Producer
        from fairlane.schemas.routes import Assignment
        publisher.service_lookup = lambda _: lambda accounts: [Assignment("free-0", "free", 1)]
        producer = Producer("fairlane.toml")
        for n in range(20):
            producer.enqueue("a", "f")
        os._exit("fdb" in sys.modules or "faust" in sys.modules)
    """
    writers = [subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) for _ in range(3)]
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    with closing(open_log(configure(tmp_path, "fairlane", path="log"))) as log:
        assert len(set(values(log))) == 60


def test_kafka_topics_get_their_settings(kafka, tmp_path, namespace):
    config = configure(tmp_path, namespace, kafka=kafka.address, retention="2h")
    with closing(open_log(config)) as log:
        with pytest.raises(Unavailable, match="fairlane init"):
            log.append([Entry(EVENTS, "a", b"1")])
        log.create([EVENTS])
        log.append([Entry(EVENTS, "a", b"2")])
        assert values(log) == [b"2"]
    admin = AdminClient({"bootstrap.servers": kafka.address})
    [asked] = admin.describe_configs([ConfigResource("topic", EVENTS.name(namespace))]).values()
    assert asked.result()["message.timestamp.type"].value == "LogAppendTime"
    assert asked.result()["retention.ms"].value == "7200000"


def test_a_frozen_broker_is_an_error_and_then_recovers(
    own_server, tmp_path, namespace, monkeypatch
):
    kafka = own_server(Kafka)

    def append(value):
        """A busy machine may need more than the short timeout."""
        assert any(log.send([Entry(EVENTS, "a", value)]).exception() is None for _ in range(10))

    monkeypatch.setitem(kafka_module._PRODUCER, "message.timeout.ms", 1000)
    with closing(open_log(configure(tmp_path, namespace, kafka=kafka.address))) as log:
        log.create([EVENTS])
        append(b"1")
        monkeypatch.setattr(kafka_module, "REQUEST_SECONDS", 0.5)
        kafka.pause()
        try:
            with pytest.raises(Unavailable, match=kafka.address):
                log.append([Entry(EVENTS, "a", b"2")])
            with pytest.raises(Unavailable):
                log.read(EVENTS, HOME, 0)
        finally:
            kafka.resume()
        monkeypatch.undo()
        append(b"3")
        assert values(log)[-1] == b"3"


def test_a_client_that_stays_lost_is_replaced(kafka, tmp_path, namespace, monkeypatch):
    describe, clients = AdminClient.describe_topics, []

    def lost_if_first(admin, *arguments, **options):
        clients.append(admin)
        if admin is clients[0]:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        return describe(admin, *arguments, **options)

    with closing(open_log(configure(tmp_path, namespace, kafka=kafka.address))) as log:
        log.create([EVENTS])
        monkeypatch.setattr(AdminClient, "describe_topics", lost_if_first)
        with pytest.raises(Unavailable):
            log.describe(EVENTS)
        assert log.describe(EVENTS).partitions == 3


def test_an_unknown_client_setting_is_named(kafka, tmp_path):
    config = configure(tmp_path, kafka=kafka.address, **{"sasl.pasword": "hunter2"})
    with pytest.raises(ConfigError, match=r"sasl\.pasword") as raised:
        open_log(config).describe(EVENTS)
    assert "hunter2" not in str(raised.value)


def test_javas_producer_picks_our_partition(kafka, tmp_path, namespace):
    accounts = [f"{'ü日x'[n % 3] * (n % 7)}{n}" for n in range(60)]
    with closing(open_log(configure(tmp_path, namespace, kafka=kafka.address))) as log:
        log.create([EVENTS])
        events = [{"account": account, "function": "f"} for account in accounts]
        chosen = send_with_java(kafka, EVENTS.name(namespace), events)
        assert chosen == [partition_of(account, PARTITIONS) for account in accounts]
        log.append([Entry(EVENTS, account, b"{}") for account in accounts])
        assert log.bounds(EVENTS) == [(0, 2 * chosen.count(n)) for n in range(PARTITIONS)]
