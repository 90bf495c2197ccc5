"""Three brokers with SASL over TLS: the least ACLs, a lost broker, and added partitions."""

import os
import time
from contextlib import ExitStack, closing

import pytest
from confluent_kafka.admin import ConfigResource, NewPartitions, NewTopic

from fairlane import Admin, Producer
from fairlane._doctor import examine
from fairlane._services import running
from fairlane.fdb_layer.meta import read_cursors
from fairlane.ingest.log import open_log
from fairlane.processors.backend import open_backend
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import Topic
from tests.servers import KafkaCluster, write_config

pytestmark = pytest.mark.skipif(not os.environ.get("FAIRLANE_FULL"), reason="takes minutes")

EVENTS = [{"account": f"a{n}", "function": "f"} for n in range(40)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    users = ["producer", "processor", "service"]
    with KafkaCluster(tmp_path_factory.mktemp("brokers"), users=users) as cluster:
        yield cluster


@pytest.fixture
def configure(cluster, tmp_path, namespace):
    def configure(user="admin", **log):
        path = tmp_path / f"{user}.toml"
        log = cluster.security(user) | {"partitions": 3} | log
        return load_config(write_config(path, kafka=cluster, namespace=namespace, log=log))

    yield configure
    cluster.start()


def await_applied(config, supervisor, seconds=90):
    deadline = time.monotonic() + seconds
    with open_backend(config) as backend:
        while not supervisor.halted.wait(0.5):
            assert time.monotonic() < deadline, "the events were not applied"
            cursors = backend.databases["free"].engine.read(read_cursors)
            try:
                ends = backend.partitions("free", ["events"])
            except Unavailable:
                continue
            if all(
                (cursors[place].offset if place in cursors else 0) == end
                for place, (*_, end) in ends.items()
            ):
                return


def test_each_role_works_with_its_documented_acls(cluster, configure, namespace):
    with Admin(configure()) as admin:  # someone else creates the topics
        admin.init()
    for topic in (Topic(name, lane) for name in ("free", "pro") for lane in ("events", "bulk")):
        cluster.allow("producer", "topic", topic.name(namespace), ["write"])
    for user in ("processor", "service"):
        cluster.allow(user, "topic", f"{namespace}.", ["read", "write"], prefixed=True)
    cluster.allow("processor", "group", f"{namespace}.", ["read"], prefixed=True)
    for runner in ("faust", "direct"):
        with Producer(configure("producer")) as producer:
            producer.enqueue_many(EVENTS)
        with running(configure("processor"), databases=["free"], runner=runner) as supervisor:
            await_applied(configure(), supervisor)
    with Admin(configure("service")) as admin:
        admin.init()
        admin.snapshot()
        assert admin.replay("pro", source="free", accounts=["a1"]).accounts == 1
    assert [each for each in examine(configure("service")) if each.status == "fail"] == []


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_lost_broker_fails_no_publish_and_stops_no_processor(cluster, configure, fault):
    config = configure()
    with ExitStack() as stack:
        stack.enter_context(Admin(config)).init()
        producer, log = stack.enter_context(Producer(config)), open_log(config)
        stack.enter_context(closing(log))
        runs = [
            stack.enter_context(running(config, databases=["free"], runner=runner))
            for runner in (["faust"] if fault == "kill" else ["faust", "direct"])
        ]
        producer.enqueue_many(EVENTS)
        await_applied(config, runs[0])
        controller = log._admin().list_topics(timeout=30).controller_id
        getattr(cluster.members[controller], fault)()
        began = time.monotonic()
        producer.enqueue_many(EVENTS)
        published = time.monotonic()
        with Producer(config) as newcomer:
            newcomer.enqueue_many(EVENTS)
        await_applied(config, runs[0])
        print(f"published in {published - began:.0f} s, applied in {time.monotonic() - began:.0f}")
        assert all(end for _, end in log.bounds(Topic("free", "events")))


def test_topics_made_while_a_broker_is_down_get_three_replicas(cluster, configure, namespace):
    cluster.members[2].stop()
    config = configure(kafka=cluster.members[0].address)
    with Admin(config) as admin:
        admin.init()
    client, name = cluster.admin(), Topic("free", "events").name(namespace)
    partitions = client.list_topics(name, timeout=30).topics[name].partitions.values()
    assert {len(each.replicas) for each in partitions} == {3}
    [settings] = client.describe_configs([ConfigResource("topic", name)]).values()
    assert settings.result()["min.insync.replicas"].value == "2"
    assert any("brokers [2] are down" in each.message for each in examine(config))


def test_doctor_finds_too_few_replicas_and_confirmations(cluster, configure, namespace):
    bulk = Topic("free", "bulk").name(namespace)
    client = cluster.admin()
    client.create_topics([NewTopic(bulk, 1, 3, config={"min.insync.replicas": "1"})])[bulk].result()
    with Admin(configure(replication=2)) as admin:
        admin.init()
    failures = " ".join(each.message for each in examine(configure()) if each.status == "fail")
    assert "3 replicas" in failures
    assert f"min.insync.replicas=2 on {bulk}" in failures


@pytest.mark.parametrize("runner", ["faust", "direct"])
def test_added_partitions_are_read(cluster, configure, namespace, runner):
    config, name = configure(), Topic("free", "events").name(namespace)
    with Admin(config) as admin:
        admin.init()
    with running(config, databases=["free"], runner=runner) as supervisor:
        with Producer(config) as producer:
            producer.enqueue_many(EVENTS)
        await_applied(config, supervisor)
        client = cluster.admin()
        client.create_partitions([NewPartitions(name, 5)])[name].result()
        time.sleep(2)
        with Producer(config) as producer, closing(open_log(config)) as log:
            producer.enqueue_many(EVENTS)
            assert log.bounds(Topic("free", "events"))[4][1]
        await_applied(config, supervisor, 45)
