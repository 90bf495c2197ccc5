"""The direct runner's member of a Kafka consumer group."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from fairlane.ingest.log.kafka import connect, to_record
from fairlane.ingest.log.seam import LogRecord, filler
from fairlane.processors.runners.feeds import Feed
from fairlane.processors.runners.workers import (
    COMMIT_SECONDS,
    HEARTBEAT_MS,
    SESSION_MS,
    Workers,
    group_name,
)
from fairlane.runtime.retries import RetryPacer
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 20.0
_CLOSE_SECONDS = 8.0  # by then its session has run out anyway
_IDLE_SECONDS = 0.25
_PAUSED_SECONDS = 0.02  # how soon a feed that wants records is noticed
_SETTINGS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "partition.assignment.strategy": "roundrobin",  # faust's too, so the runners can share a group
    "session.timeout.ms": SESSION_MS,
    "heartbeat.interval.ms": HEARTBEAT_MS,
    "fetch.wait.max.ms": 400,  # a resumed feed waits this long; an arriving record does not
    "fetch.queue.backoff.ms": 5,
    "fetch.max.bytes": 8 << 20,
    "queued.max.messages.kbytes": 8 << 10,
}


def stay_in_group(config: Config, workers: Workers, halted: threading.Event) -> None:
    """Run a member until `halted`. After a broker's outage, a call to its client may never return.

    So its thread can be left behind. Time is counted in waits, which a frozen process skips.
    """
    while not halted.is_set():
        member = GroupMember(config, workers)
        threading.Thread(target=member.run, args=[halted], name="member", daemon=True).start()
        while not wait([member.ended], _IDLE_SECONDS).done:
            member.silent_seconds += _IDLE_SECONDS
            if member.silent_seconds >= (_CLOSE_SECONDS if halted.is_set() else _STUCK_SECONDS):
                logger.warning("leaving a Kafka client of `%s` that is stuck", workers.database)
                member.abandon()
                break
        else:
            member.ended.result()


class GroupMember:
    """Fetches one database's topics for its workers."""

    def __init__(self, config: Config, workers: Workers) -> None:
        self.ended: Future[None] = Future()
        self.silent_seconds = 0.0
        self._abandoned = False
        self._workers = workers
        self._namespace = config.namespace
        self._topics = {topic.name(config.namespace): topic for topic in workers.topics}
        self._pacer = RetryPacer(f"fetching for {workers.database}")
        self._flowing: dict[Feed, bool] = {}  # the feeds that have been started
        self._committed: dict[Feed, int] = {}
        own = {"group.id": group_name(config, workers.database), "error_cb": self._report}
        self._consumer = connect(Consumer, config, _SETTINGS | own)

    def run(self, halted: threading.Event) -> None:
        try:
            self._run(halted)
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    def abandon(self) -> None:
        """If its call does return, it leaves the group, and the workers to its successor."""
        self._hold([])
        self._abandoned = True

    def _hold(self, partitions: Iterable[tuple[Topic, int]]) -> None:
        if not self._abandoned:
            self._workers.hold(partitions)

    def _run(self, halted: threading.Event) -> None:
        try:
            self._consumer.subscribe(
                list(self._topics),
                on_assign=self._on_assign,
                on_revoke=self._on_revoke,
                on_lost=self._forget,
            )
            next_commit = 0.0
            while not (halted.is_set() or self._abandoned):
                self.silent_seconds = 0.0
                self._fetch(_IDLE_SECONDS if self._steer() else _PAUSED_SECONDS)
                if time.monotonic() >= next_commit:
                    self._commit()
                    next_commit = time.monotonic() + COMMIT_SECONDS
        finally:
            self._consumer.close()

    def _fetch(self, timeout: float) -> None:
        # consume() alone would wait out its timeout for a full batch.
        first = self._consumer.poll(timeout)
        if first is None:
            return
        feeds = self._flowing
        messages: list[Any] = [first, *self._consumer.consume(999, 0)]
        if feeds is not self._flowing or self._abandoned:  # a rebalance may run inside consume()
            return
        fetched: dict[tuple[str, int], list[LogRecord]] = defaultdict(list)
        for message in messages:
            error = message.error()
            if error is None:
                fetched[message.topic(), message.partition()].append(to_record(message))
            elif error.code() == KafkaError._PARTITION_EOF:
                # The workers ignore it unless it lies beyond the last record.
                fetched[message.topic(), message.partition()] += filler(
                    self._topics[message.topic()], 0, message.offset()
                )
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                self._workers.outside_log(self._topics[message.topic()], message.partition())
            else:
                self._report(error)
        for feed in self._workers.feeds():
            records = fetched.get((feed.topic.name(self._namespace), feed.partition))
            if records and feed in self._flowing:  # if not, they were fetched for an earlier feed
                self._workers.offer(feed.topic, feed.partition, records)
        time.sleep(self._workers.pause_after(fetched.values()))

    def _steer(self) -> bool:
        """Start, pause and resume partitions. Say whether all are flowing."""
        feeds = self._workers.feeds()
        if any(feed.wants_records and feed not in self._flowing for feed in feeds):
            known = [feed for feed in feeds if feed.position is not None]
            self._consumer.assign([self._place(feed, feed.fetched) for feed in known])
            self._consumer.resume([self._place(feed, 0) for feed in known])
            self._flowing = dict.fromkeys(known, True)
        for feed, flowing in self._flowing.items():
            if feed.wants_records != flowing:
                (self._consumer.pause if flowing else self._consumer.resume)([self._place(feed, 0)])
                self._flowing[feed] = not flowing
        return all(self._flowing.get(feed) for feed in feeds)

    def _commit(self) -> None:
        """Only for tools that show lag: the database's offset is the one that counts."""
        moved = {
            feed: feed.stored
            for feed in self._flowing
            if feed.stored is not None and feed.stored != self._committed.get(feed)
        }
        if moved:
            with suppress(KafkaException):
                self._consumer.commit(offsets=[self._place(*item) for item in moved.items()])
                self._committed |= moved

    def _on_assign(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        consumer.assign([])  # each is added once its stored offset is known
        self._hold((self._topics[place.topic], place.partition) for place in places)

    def _on_revoke(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._commit()
        self._forget(consumer, places)

    def _forget(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        self._hold([])
        self._flowing, self._committed = {}, {}

    def _place(self, feed: Feed, offset: int) -> TopicPartition:
        return TopicPartition(feed.topic.name(self._namespace), feed.partition, offset)

    def _report(self, error: KafkaError) -> None:
        if error.fatal():
            raise Refused(f"Kafka: {error.str()}")
        self._pacer.failed(Unavailable(error.str()))
