"""`fairlane doctor`: what is wrong with an installation, and the remedy."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from importlib.metadata import version
from random import Random
from typing import Literal

import msgspec
from msgspec import Struct

from fairlane.dequeue.views.groups import incomplete_groups
from fairlane.fdb_layer.aside import read_faults
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.guard import closed_shards, compare, read_stored
from fairlane.fdb_layer.meta import read_status, require_ready
from fairlane.fdb_layer.owners import serving_owner
from fairlane.ingest.cache import BAD_REDIS_URL, connect_redis, redis_trouble
from fairlane.ingest.log import open_log
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log
from fairlane.processors.backend import open_backend
from fairlane.processors.gaps import log_warnings, read_places
from fairlane.processors.health import require_writable_database, require_writable_log
from fairlane.runtime.addresses import Address
from fairlane.runtime.clock import SystemClock
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Denied, FairlaneError, InvalidInput, NotFound, Unavailable
from fairlane.schemas.limits import MAX_RECORD_BYTES
from fairlane.schemas.routes import LANES, Topic

Diagnosis = tuple[Literal["ok", "warn", "fail"], str]

_TIMEOUT_SECONDS = 3
_SKEW_SECONDS = 1


class Check(Struct):
    name: str
    status: str
    message: str


class _Health(Struct):
    version: str
    time: datetime


class _Readiness(Struct):
    warnings: list[str] = []


def examine(source: ConfigSource) -> list[Check]:
    try:
        config = load_config(source)
    except InvalidInput as error:
        return [Check("configuration", "fail", str(error))]
    subjects: dict[str, Callable[[Config], Iterator[Diagnosis]]] = {
        "configuration": _configuration,
        "log": _log,
        "cache": _cache,
        **{f"database {name}": partial(_database, name) for name in config.databases},
        "backlog": _backlog,
        "service": _service,
    }

    def run(name: str) -> list[Check]:
        checks = []
        try:
            for verdict in subjects[name](config):
                checks.append(Check(name, *verdict))
        except FairlaneError as error:
            checks.append(Check(name, "fail", str(error)))
        return checks

    with ThreadPoolExecutor(len(subjects)) as pool:
        return [check for checks in pool.map(run, subjects) for check in checks]


def _configuration(config: Config) -> Iterator[Diagnosis]:
    yield "ok", f"namespace {config.namespace}, with tiers {', '.join(config.tiers)}"
    if config.log.retention < 2 * config.snapshot_interval:
        yield (
            "warn",
            "a replay may find no snapshot: raise `log.retention` to twice `snapshot_interval`",
        )
    server = config.server
    if server.url.startswith("http:") and not Address.of_url(server.url).loopback:
        yield "warn", "tokens and payloads travel unencrypted: use an https `server.url`"


def _log(config: Config) -> Iterator[Diagnosis]:
    if config.log.kafka is None:
        with closing(open_log(config)) as log:
            require_writable_log(log, config)
            yield "ok", f"embedded, in {config.log.path}"
        return
    topics = [Topic(name, lane) for name in config.databases for lane in LANES]
    with closing(open_log(config)) as log:
        try:
            for topic in topics:
                log.describe(topic)
        except Unavailable as error:
            raise Unavailable(f"{error}; start it, or correct `log.kafka`") from None
        yield "ok", f"Kafka at {config.log.kafka} has all {len(topics)} topics"
        wrong = [*_topic_settings(config, topics), *_replicas(config, topics)]
        yield from wrong or [("ok", "the topics' settings are right")]
        yield _broker_clock(log, Topic(config.default_database, "events"))


def _topic_settings(config: Config, topics: list[Topic]) -> Iterator[Diagnosis]:
    from confluent_kafka import KafkaException
    from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

    from fairlane.ingest.log.kafka import connect

    admin = connect(AdminClient, config, {})
    resources = [ConfigResource("topic", topic.name(config.namespace)) for topic in topics]
    try:
        asked = admin.describe_configs(resources, request_timeout=_TIMEOUT_SECONDS)
        found = {resource.name: future.result() for resource, future in asked.items()}
    except KafkaException as error:
        yield "warn", f"cannot read topic settings ({error.args[0].str()}); allow DescribeConfigs"
        return
    retention_ms = config.log.retention.ms
    for setting, wanted, enough, harm in (
        ("message.timestamp.type", "LogAppendTime", 0, "producers' clocks shift delays"),
        ("cleanup.policy", "delete", 0, "compaction drops events"),
        ("retention.ms", retention_ms, retention_ms, "events go sooner than `log.retention`"),
        ("retention.bytes", -1, 0, "a burst can push out events that replay needs"),
        ("max.message.bytes", 1 << 20, MAX_RECORD_BYTES, "large records are refused"),
        ("unclean.leader.election.enable", "false", 0, "a failover can lose events"),
    ):
        values = {name: each[setting].value for name, each in found.items() if setting in each}
        names = [
            name
            for name, value in values.items()
            if value not in (str(wanted), "-1") and not (enough and int(value) >= enough)
        ]
        if names:
            yield "fail", f"{harm}: set {setting}={wanted} on {', '.join(names)}"


def _replicas(config: Config, topics: list[Topic]) -> Iterator[Diagnosis]:
    from confluent_kafka import KafkaException
    from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

    from fairlane.ingest.log.kafka import connect
    from fairlane.ingest.log.kafka_topics import least_replicas

    admin = connect(AdminClient, config, {})
    try:
        cluster = admin.list_topics(timeout=_TIMEOUT_SECONDS)
    except KafkaException as error:
        yield "warn", f"cannot read the topics' replicas ({error.args[0].str()})"
        return
    wanted, ours = least_replicas(config.log, cluster), {t.name(config.namespace) for t in topics}
    partitions = [
        (name, partition)
        for name in ours & cluster.topics.keys()
        for partition in cluster.topics[name].partitions.values()
    ]
    if few := {name for name, each in partitions if len(each.replicas) < wanted}:
        yield (
            "fail",
            (
                f"a broker's loss can lose events: give {', '.join(sorted(few))} {wanted} replicas "
                "with kafka-reassign-partitions, or set `log.replication` to what you intend"
            ),
        )
    if behind := {broker for _, each in partitions for broker in {*each.replicas} - {*each.isrs}}:
        yield "warn", f"brokers {sorted(behind)} are down or behind; one more may stop publishes"
    replicas = {name: len(each.replicas) for name, each in partitions}
    resources = [ConfigResource("topic", name) for name in sorted(replicas)]
    with suppress(KafkaException):  # the check of the other settings reports it
        asked = admin.describe_configs(resources, request_timeout=_TIMEOUT_SECONDS)
        found = {each.name: asked[each].result() for each in asked}

        def at_one(setting: str) -> set[str]:
            return {x for x, own in found.items() if setting in own and own[setting].value == "1"}

        alone = at_one("min.insync.replicas")
        if weak := ", ".join(x for x in found if x in alone and replicas[x] > 2):
            yield "fail", f"one broker may confirm alone: set min.insync.replicas=2 on {weak}"
        alone -= at_one("flush.messages")
        if unsynced := ", ".join(x for x in found if x in alone and replicas[x] <= 2):
            remedy = f"run `fairlane init`, or set flush.messages=1 on {unsynced}"
            yield "fail", f"a power cut can lose events: {remedy}"


def _broker_clock(log: Log, topic: Topic) -> Diagnosis:
    """The broker stamps events, and tells its time no other way. An empty array is no event."""
    ends = log.bounds(topic)
    partition = partition_of("doctor", len(ends))
    before = time.time()
    log.append([Entry(topic, "doctor", b"[]")])
    after = time.time()
    # Whatever came next was stamped at about the same time.
    stamped = log.read(topic, partition, ends[partition][1], max_bytes=1)[0].time_ms
    return judge_clock("the broker's", stamped / 1000, before, after)


def judge_clock(whose: str, reading: float, before: float, after: float) -> Diagnosis:
    """`reading` was taken at some time from `before` to `after` on this machine's clock."""
    skew = reading - min(max(reading, before), after)
    if abs(skew) < _SKEW_SECONDS:
        return "ok", f"{whose} clock is within {_SKEW_SECONDS} s of this machine's"
    return "fail", (
        f"{whose} clock is {abs(skew):.1f} s {'ahead of' if skew > 0 else 'behind'} this "
        "machine's, which shifts due times and leases; run NTP on every machine"
    )


def _cache(config: Config) -> Iterator[Diagnosis]:
    if config.cache.redis is None:
        yield "ok", "in each process; Redis is optional"
        return
    import redis

    try:
        with connect_redis(config.cache.redis, _TIMEOUT_SECONDS) as client:
            client.mget(["doctor-a", "doctor-b"])  # two slots, which a cluster refuses
        yield "ok", "Redis answers"
    except ValueError:
        yield "fail", BAD_REDIS_URL
    except (redis.RedisError, OSError) as error:
        cause = redis_trouble(error)
        yield "warn", f"lookups are slower without Redis ({cause}); check it and `cache.redis`"


def _database(name: str, config: Config) -> Iterator[Diagnosis]:
    place = config.databases[name]
    with closing(open_engine(place, config.namespace)) as engine:
        if place.cluster_file:
            yield "ok", "the FoundationDB client library is installed"
        try:
            status = engine.read(partial(read_status, database=name), timeout=_TIMEOUT_SECONDS)
        except Unavailable as error:
            remedy = "; start it, or ask `fdbcli --exec status` why" if place.cluster_file else ""
            raise Unavailable(f"{error}{remedy}") from None
        if status is None and config.log.path is not None:
            yield "warn", "empty; `fairlane dev` or `fairlane init` prepares it"
            return
        database = Database(name, engine, config, SystemClock(), Random())
        found = read_stored(database, _TIMEOUT_SECONDS)
        compare(database, found)
        if warning := closed_shards(found.topology, database):
            yield "warn", warning
        engine.read(partial(require_ready, database=name), timeout=_TIMEOUT_SECONDS)
        require_writable_database(engine, place, _TIMEOUT_SECONDS)
        yield "ok", f"ready, at {place.cluster_file or place.path}"
        owner = partial(serving_owner, now_ms=database.clock.now_ms())
        if holder := engine.read(owner, timeout=_TIMEOUT_SECONDS):
            yield "ok", f"owned by the service at {holder.address}"
        else:
            remedy = "run `fairlane dev`, or a `fairlane serve` that may own its shards"
            yield "warn", f"no service owns it, so nothing in it starts; {remedy}"
        yield from (("warn", each) for each in database.view(incomplete_groups))
        for fault in engine.read(read_faults, timeout=_TIMEOUT_SECONDS).values():
            yield "fail", fault.text
    if place.cluster_file and not os.access(place.cluster_file, os.W_OK):
        yield "warn", f"make {place.cluster_file} writable, so that it can follow new coordinators"


def _backlog(config: Config) -> Iterator[Diagnosis]:
    # What cannot be reached has a check of its own.
    with suppress(FairlaneError), open_backend(config) as backend:

        def judge(name: str) -> list[Diagnosis]:
            with suppress(FairlaneError):
                places = read_places(backend, name)
                found: list[Diagnosis] = [*log_warnings(backend, name, *places, thorough=True)]
                fine = f"no event of `{name}` is near the retention, and it agrees with its log"
                return found or [("ok", fine)]
            return []

        with ThreadPoolExecutor() as pool:
            yield from (each for found in pool.map(judge, config.databases) for each in found)


def _service(config: Config) -> Iterator[Diagnosis]:
    url = config.server.url
    with closing(ServiceClient(config.server)) as client:
        before = time.time()
        try:
            reply = client.call("GET", "/healthz", timeout=_TIMEOUT_SECONDS)
            after = time.time()
            health = msgspec.json.decode(reply, type=_Health)
        except Unavailable as error:  # as it is before the first start
            yield "warn", str(error)
            return
        except msgspec.MsgspecError:
            raise FairlaneError(f"{url} is not a Fairlane service; correct `server.url`") from None
        yield "ok", f"version {health.version} answers at {url}"
        if health.version != version("fairlane"):
            yield "warn", f"this is version {version('fairlane')}; upgrade whichever is older"
        yield judge_clock("its", health.time.timestamp(), before, after)
        with suppress(Unavailable):  # the checks of the log and the databases say why
            reply = client.call("GET", "/readyz", timeout=_TIMEOUT_SECONDS)
            yield from (("warn", x) for x in msgspec.json.decode(reply, type=_Readiness).warnings)
        try:
            client.call("GET", "/v1/activity", timeout=_TIMEOUT_SECONDS)
        except (Denied, NotFound) as error:
            yield "warn", f"the operator's commands will not work: {error}"
