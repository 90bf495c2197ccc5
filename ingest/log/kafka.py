"""The log on Kafka, through confluent-kafka."""

import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from fairlane.ingest.log.kafka_delivery import Delivery
from fairlane.ingest.log.kafka_topics import create_topics, safeguard
from fairlane.ingest.log.seam import (
    Entry,
    LogRecord,
    TopicInfo,
    await_sent,
    filler,
    missing_topic,
    passed_by_retention,
)
from fairlane.schemas.config import Config
from fairlane.schemas.errors import ConfigError, Refused, Unavailable
from fairlane.schemas.routes import Topic

T = TypeVar("T")

# With Kafka's defaults, a crashed broker's partitions have new leaders after 10 to 14 s.
SEND_SECONDS = 25
REQUEST_SECONDS = 5
METADATA_MS = 10_000  # how soon added partitions are noticed
_ATTEMPT_SECONDS = 1.5  # for a question that another broker could answer

_NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
_NOT_ALLOWED = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
_PRODUCER = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",
    "linger.ms": 0,  # publishers do their own batching
    "message.timeout.ms": SEND_SECONDS * 1000,
    "queue.buffering.max.kbytes": 64 * 1024,
    "request.timeout.ms": 5_000,
    "topic.metadata.propagation.max.ms": 2_000,  # how soon a missing topic is reported
}
_READER = {
    "group.id": "fairlane-reader",  # required, but never joined
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "isolation.level": "read_committed",
    "auto.offset.reset": "error",
    "fetch.wait.max.ms": 5,  # the next read waits behind the last one's final fetch
    "queued.max.messages.kbytes": 2048,
    "fetch.queue.backoff.ms": 5,
}


def connect(kind: Callable[[dict[str, Any]], T], config: Config, settings: dict[str, Any]) -> T:
    """Make a client of the configured cluster."""
    common = {
        "bootstrap.servers": config.log.kafka,
        "client.id": "fairlane",
        "socket.nagle.disable": True,
        "socket.keepalive.enable": True,
        "reconnect.backoff.max.ms": 1_000,
        # A frozen or cut-off broker closes no connection. Give it up in time to ask another.
        "socket.timeout.ms": 6_000,
        "socket.connection.setup.timeout.ms": 5_000,
        "topic.metadata.refresh.interval.ms": METADATA_MS,
        "metadata.max.age.ms": 900_000,
        "allow.auto.create.topics": False,  # such a topic would lack LogAppendTime
        "log_level": 2,  # librdkafka would write each failed connection to standard error
    }
    security = {name: value.reveal() for name, value in config.log.client.items()}
    try:
        return kind(common | settings | security)
    except KafkaException as error:
        raise ConfigError(f"`log`: {error.args[0].str()}") from None


def to_record(message: Any) -> LogRecord:
    return LogRecord(message.offset(), message.timestamp()[1], message.value())


def _result(asked: Future[T], seconds: float) -> T:
    """A client that is stuck does not even keep to its own timeout."""
    try:
        return asked.result(seconds + 1)
    except TimeoutError:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT)) from None


def _let_go(clients: list[Any], seconds: float) -> None:
    """Closing or freeing a client waits for its threads, perhaps for ever. Empties the list."""
    if sys.is_finalizing():  # no thread can start, and `start` would wait for it for ever
        return

    def close() -> None:
        while clients:
            if isinstance(clients[-1], Consumer):
                clients[-1].close()
            clients.pop()

    closing = threading.Thread(target=close, name="fairlane-closing", daemon=True)
    closing.start()
    closing.join(seconds)


class _NoTopicIds(Refused):
    """Cursors are stored by topic id, so without ids all topics would share them."""


class KafkaLog:
    """Connects on first use."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._lock = threading.Lock()
        self._admin_client: AdminClient | None = None
        self._producer: Producer | None = None
        self._readers: list[Consumer] = []  # idle ones
        self._bounds: dict[Topic, list[tuple[int, int]]] = {}  # as last seen
        self._lacked_topic = False
        self._trouble = ("", 0.0)  # the last connection error, and when

    def create(self, topics: Sequence[Topic]) -> None:
        def look(admin: AdminClient, seconds: float) -> Any:
            return admin.list_topics(timeout=seconds)

        try:
            cluster = self._persist(look)
            if missing := {topic for topic in topics if self._name(topic) not in cluster.topics}:
                self._persist(self._reach_controller)
                names = [self._name(topic) for topic in missing]
                create_topics(self._admin(), self._config.log, cluster, names)
                deadline = time.monotonic() + SEND_SECONDS
                for topic in missing:
                    self._await_leaders(topic, deadline)
                cluster = self._persist(look)
            safeguard(self._admin(), cluster, [self._name(topic) for topic in topics])
        except KafkaException as error:
            raise self._explain(error.args[0]) from None

    def describe(self, topic: Topic) -> TopicInfo:
        name = self._name(topic)

        def ask(admin: AdminClient, seconds: float) -> Any:
            asked = admin.describe_topics(TopicCollection([name]), request_timeout=seconds)
            return _result(asked[name], seconds)

        found = self._answer(topic, ask)
        halves = (
            found.topic_id.get_most_significant_bits(),
            found.topic_id.get_least_significant_bits(),
        )
        if not any(halves):
            raise _NoTopicIds(
                f"Kafka at {self._config.log.kafka} gives its topics no ids; Fairlane needs "
                "Kafka 2.8 or later, with `inter.broker.protocol.version` at least 2.8 if it is set"
            )
        return TopicInfo(struct.pack(">qq", *halves), len(found.partitions))

    def bounds(self, topic: Topic) -> list[tuple[int, int]]:
        count = self.describe(topic).partitions
        places = [TopicPartition(self._name(topic), number) for number in range(count)]
        specs = (OffsetSpec.earliest(), OffsetSpec.latest())  # type: ignore[no-untyped-call]

        def ask(admin: AdminClient, seconds: float) -> list[tuple[int, int]]:
            firsts, ends = (
                admin.list_offsets(dict.fromkeys(places, spec), request_timeout=seconds)
                for spec in specs
            )
            found = [
                (_result(firsts[place], seconds).offset, _result(ends[place], seconds).offset)
                for place in places
            ]
            if min(map(min, found)) < 0:  # the client's only sign that a broker did not answer
                raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
            return [(min(first, end), end) for first, end in found]

        self._bounds[topic] = bounds = self._answer(topic, ask)
        return bounds

    def send(self, entries: Sequence[Entry]) -> Future[None]:
        delivery = Delivery(len(entries), self._explain)
        producer = self._sender()
        if self._lacked_topic:  # the client would remember that for minutes after `init`
            self._lacked_topic = False
            with suppress(KafkaException):
                producer.list_topics(timeout=REQUEST_SECONDS)
        for topic, key, value in entries:
            deadline = time.monotonic() + SEND_SECONDS
            while not delivery.future.done():
                try:
                    producer.produce(self._name(topic), value, key, on_delivery=delivery.report)
                    break
                except BufferError:
                    if time.monotonic() > deadline:
                        delivery.report(KafkaError(KafkaError._QUEUE_FULL))
                    time.sleep(0.005)
                except KafkaException as error:
                    delivery.report(error.args[0])
        return delivery.future

    def append(self, entries: Sequence[Entry]) -> None:
        await_sent(self.send(entries))

    def read(
        self, topic: Topic, partition: int, offset: int, max_bytes: int = 1 << 20
    ) -> list[LogRecord]:
        # Asking for the bounds costs more than the read, and most callers have just done so.
        for first, end in self._bounds.get(topic, [])[partition : partition + 1]:
            if first <= offset < end:
                with suppress(Unavailable):  # the bounds of now will say why
                    return self._fetch(topic, partition, offset, end, max_bytes, _ATTEMPT_SECONDS)
        first, end = self.bounds(topic)[partition]
        if offset < first:
            raise passed_by_retention(topic, partition, offset, first)
        if offset >= end:
            return []
        return self._fetch(topic, partition, offset, end, max_bytes, REQUEST_SECONDS)

    def _fetch(
        self, topic: Topic, partition: int, offset: int, end: int, max_bytes: int, seconds: float
    ) -> list[LogRecord]:
        with self._lock:
            reader = self._readers.pop() if self._readers else self._connect(Consumer, _READER)
        records: list[LogRecord] = []
        try:
            reader.assign([TopicPartition(self._name(topic), partition, offset)])
            deadline = time.monotonic() + seconds
            while offset < end and (max_bytes > 0 or not records):
                message = reader.poll(max(0, deadline - time.monotonic()))
                if message is None:
                    raise self._explain(KafkaError(KafkaError._TIMED_OUT))
                if (error := message.error()) is not None:
                    if error.code() == KafkaError._PARTITION_EOF:
                        records += filler(topic, offset, message.offset() or 0)
                        break
                    if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                        continue  # the client looks up its group, but reads without it
                    raise self._explain(error)
                deadline = time.monotonic() + REQUEST_SECONDS
                records.append(to_record(message))
                offset = records[-1].offset + 1
                max_bytes -= len(records[-1].value or b" ")
        except BaseException:
            # After an outage, a client may find no leader for many seconds where a new one does.
            with self._lock:
                stale, self._readers = [reader, *self._readers], []
            _let_go(stale, 0)
            raise
        reader.unassign()
        self._readers.append(reader)
        return records

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        place = TopicPartition(self._name(topic), partition, offset)

        def ask(admin: AdminClient, seconds: float) -> object:
            asked = admin.delete_records([place], request_timeout=30)
            return [_result(future, 30) for future in asked.values()]

        self._answer(topic, ask)

    def close(self) -> None:
        with self._lock:
            clients: list[Any] = [self._admin_client, *self._readers, self._producer]
            self._producer, self._admin_client, self._readers = None, None, []
        if clients[-1] is not None:
            with suppress(KafkaException):  # each delivery has its own report
                clients[-1].flush(SEND_SECONDS + 2)
        _let_go(clients, REQUEST_SECONDS)

    def _name(self, topic: Topic) -> str:
        return topic.name(self._config.namespace)

    def _connect(self, kind: Callable[[dict[str, Any]], T], settings: dict[str, Any]) -> T:
        return connect(kind, self._config, settings | {"error_cb": self._note_trouble})

    def _admin(self) -> AdminClient:
        with self._lock:
            if self._admin_client is None:
                self._admin_client = self._connect(AdminClient, {})
            return self._admin_client

    def _sender(self) -> Producer:
        with self._lock:
            if self._producer is None:
                self._producer = self._connect(Producer, _PRODUCER)
                threading.Thread(
                    target=self._serve_reports,
                    args=[self._producer],
                    name="fairlane-deliveries",
                    daemon=True,
                ).start()
            return self._producer

    def _serve_reports(self, producer: Producer) -> None:
        while self._producer is producer or len(producer):
            try:
                producer.poll(0.5)
            except KafkaException:  # fatal: this producer fails what it holds, and is replaced
                with self._lock:
                    if self._producer is producer:
                        self._producer = None

    def _await_leaders(self, topic: Topic, deadline: float) -> None:
        """Brokers learn of a topic a moment after the controller has made it."""
        while True:
            try:
                self.bounds(topic)
                return
            except _NoTopicIds:
                raise
            except (Refused, Unavailable):
                if time.monotonic() > deadline:
                    raise Unavailable(f"topic {self._name(topic)} has no leader yet") from None
                time.sleep(0.05)

    def _reach_controller(self, admin: AdminClient, seconds: float) -> None:
        _result(admin.describe_cluster(request_timeout=seconds), seconds)

    def _persist(self, ask: Callable[[AdminClient, float], T]) -> T:
        """Ask again, of the brokers that lead now. The client would wait minutes for a lost one."""
        deadline = time.monotonic() + REQUEST_SECONDS
        seconds = min(_ATTEMPT_SECONDS, REQUEST_SECONDS)
        admin = self._admin()  # held, since a client that is dropped answers nothing more
        while True:
            try:
                return ask(admin, seconds)
            except KafkaException as error:
                if error.args[0].code() in _NO_TOPIC + _NOT_ALLOWED:
                    raise
                with suppress(KafkaException):
                    admin.list_topics(timeout=min(1, seconds))
                seconds = min(2 * seconds, deadline - time.monotonic())
                if seconds < 0.2:
                    self._discard(admin)
                    raise
                time.sleep(0.1)

    def _discard(self, admin: AdminClient) -> None:
        """After an outage, a client may never find the controller again where a new one does."""
        admin.poll(0)  # delivers its connection errors, which `_explain` gives as the cause
        with self._lock:
            if self._admin_client is admin:
                self._admin_client = None

    def _answer(self, topic: Topic, ask: Callable[[AdminClient, float], T]) -> T:
        try:
            return self._persist(ask)
        except KafkaException as error:
            if error.args[0].code() in _NO_TOPIC:
                raise missing_topic(topic) from None
            raise self._explain(error.args[0]) from None

    def _note_trouble(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = (error.str(), time.monotonic())

    def _explain(self, error: KafkaError) -> Unavailable:
        place = f"Kafka at {self._config.log.kafka}"
        if error.code() in _NO_TOPIC:
            self._lacked_topic = True
            return Unavailable(f"{place} lacks a topic; run `fairlane init`")
        if error.code() in _NOT_ALLOWED:
            return Unavailable(f"{place}: {error.str()}; grant the ACLs of docs/deployment.md")
        trouble, when = self._trouble
        cause = f" ({trouble})" if trouble and time.monotonic() - when < 60 else ""
        return Unavailable(f"{place}: {error.str()}{cause}")
