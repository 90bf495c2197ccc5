"""The settings that keep a Kafka topic from losing what it has confirmed."""

from concurrent.futures import Future
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
from confluent_kafka import OFFSET_INVALID, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from fairlane import Admin
from fairlane._doctor import examine
from fairlane.ingest.log import open_log
from fairlane.ingest.log.seam import Entry
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import Refused
from fairlane.schemas.routes import LANES, Topic
from tests.servers import write_config
from tests.support.runners import until

EVENTS = Topic("free", "events")
UNCLEAN, FLUSH = "unclean.leader.election.enable", "flush.messages"


@pytest.fixture
def config(kafka, tmp_path, namespace):
    path = tmp_path / "fairlane.toml"
    return load_config(write_config(path, kafka=kafka, namespace=namespace, log={"partitions": 1}))


@pytest.fixture
def client(kafka):
    return AdminClient({"bootstrap.servers": kafka.address})


def own_settings(client, config):
    [asked] = client.describe_configs(
        [ConfigResource("topic", EVENTS.name(config.namespace))]
    ).values()
    return {name: each.value for name, each in asked.result().items() if not each.is_default}


def test_a_new_topic_on_one_broker_syncs_and_has_no_unclean_elections(config, client):
    with closing(open_log(config)) as log:
        log.create([EVENTS])
    assert own_settings(client, config).items() >= {(UNCLEAN, "false"), (FLUSH, "1")}


def test_doctor_finds_an_unsafe_topic_and_init_mends_it(config, client):
    def failures():
        return " ".join(each.message for each in examine(config) if each.status == "fail")

    name = EVENTS.name(config.namespace)
    options = {"message.timestamp.type": "LogAppendTime", UNCLEAN: "true"}
    client.create_topics([NewTopic(name, 1, 1, config=options)])[name].result()
    until(lambda: name in client.list_topics(timeout=10).topics)
    with closing(open_log(config)) as log:
        log.create(list({Topic(x, lane) for x in config.databases for lane in LANES} - {EVENTS}))
    found = failures()
    assert f"{FLUSH}=1 on {name}" in found
    assert f"{UNCLEAN}=false on {name}" in found
    with Admin(config) as admin:
        admin.init()
    until(lambda: not failures())


def test_a_cluster_that_refuses_a_setting_still_gets_its_topics(
    config, client, monkeypatch, caplog
):
    def refused(keys):
        future = Future()
        future.set_exception(KafkaException(KafkaError(KafkaError.POLICY_VIOLATION, "not here")))
        return dict.fromkeys(keys, future)

    class Managed(AdminClient):
        def create_topics(self, topics, **options):
            if FLUSH in topics[0].config:
                return refused(each.topic for each in topics)
            return super().create_topics(topics, **options)

        def incremental_alter_configs(self, resources, **options):
            if resources[0].incremental_configs[0].name == FLUSH:
                return refused(resources)
            return super().incremental_alter_configs(resources, **options)

    monkeypatch.setattr("fairlane.ingest.log.kafka.AdminClient", Managed)
    with closing(open_log(config)) as log:
        log.create([EVENTS])
    assert own_settings(client, config)["message.timestamp.type"] == "LogAppendTime"
    assert f"{FLUSH}=1: not here" in caplog.text


def test_a_partition_with_no_answer_is_not_taken_for_an_empty_one(config, monkeypatch):
    """While a broker is frozen, the client gives its partitions this offset and no error."""
    unanswered = Future()
    unanswered.set_result(SimpleNamespace(offset=OFFSET_INVALID))
    calls = count()

    class FailingOver(AdminClient):
        def list_offsets(self, places, **options):
            if next(calls) in (1, 2):  # the ends of one try, and the firsts of the next
                return dict.fromkeys(places, unanswered)
            return super().list_offsets(places, **options)

    with closing(open_log(config)) as log:
        log.create([EVENTS])
        log.append([Entry(EVENTS, "a", b"1")])
    monkeypatch.setattr("fairlane.ingest.log.kafka.AdminClient", FailingOver)
    with closing(open_log(config)) as log:
        assert log.bounds(EVENTS) == [(0, 1)]


@pytest.mark.slow
def test_a_read_is_not_misled_by_the_bounds_that_were_last_seen(config, client):
    def fill(log, values):
        log.create([EVENTS])
        log.append([Entry(EVENTS, "a", value) for value in values])

    def read(offset):
        log._bounds[EVENTS] = [(0, 9)]
        return [record.value for record in log.read(EVENTS, 0, offset)]

    with closing(open_log(config)) as log:
        fill(log, [b"0", b"1", b"2"])  # as after a lost tail, or in a new topic of the same name
        assert [read(offset) for offset in (1, 3, 5, 2)] == [[b"1", b"2"], [], [], [b"2"]]
        log.trim(EVENTS, 0, 2)
        with pytest.raises(Refused, match="retention"):
            read(1)
        [deleted] = client.delete_topics([EVENTS.name(config.namespace)]).values()
        deleted.result()
        until(lambda: EVENTS.name(config.namespace) not in client.list_topics(timeout=5).topics)
        with pytest.raises(Refused, match="fairlane init"):
            read(2)
        with closing(open_log(config)) as other:
            fill(other, [b"a", b"b"])
        assert (read(0), read(4)) == ([b"a", b"b"], [])
