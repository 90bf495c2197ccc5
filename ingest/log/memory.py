"""A log in memory, for tests: deterministic, and with no thread of its own."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, LogRecord, TopicInfo, missing_topic, passed_by_retention
from fairlane.runtime.clock import Clock
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import Topic


@dataclass
class _Partition:
    first: int = 0
    records: list[LogRecord] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.records)


class MemoryLog:
    """Creates a topic on its first write. While `down`, every call fails."""

    def __init__(self, clock: Clock, partitions: int = 2) -> None:
        self.down = False
        self._clock = clock
        self._partitions = partitions
        self._topics: dict[Topic, list[_Partition]] = {}
        self._lock = threading.Condition()
        self._writes = 0

    def create(self, topics: Sequence[Topic]) -> None:
        self._check_up()
        with self._lock:
            for topic in topics:
                if topic not in self._topics:
                    self._topics[topic] = [_Partition() for _ in range(self._partitions)]

    def describe(self, topic: Topic) -> TopicInfo:
        topic_id = hashlib.blake2b(topic.name("").encode(), digest_size=16).digest()
        return TopicInfo(topic_id, len(self._find(topic)))

    def bounds(self, topic: Topic) -> list[tuple[int, int]]:
        with self._lock:
            return [(stored.first, stored.end) for stored in self._find(topic)]

    def send(self, entries: Sequence[Entry]) -> Future[None]:
        future: Future[None] = Future()
        try:
            self.append(entries)
        except Unavailable as error:
            future.set_exception(error)
        else:
            future.set_result(None)
        return future

    def append(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            self.create([entry.topic for entry in entries])
            for topic, key, value in entries:
                stored = self._topics[topic][partition_of(key, self._partitions)]
                stored.records.append(LogRecord(stored.end, self._clock.now_ms(), value))
            self._writes += 1
            self._lock.notify_all()

    def await_write(self, seen: bytes | None, timeout: float) -> bytes | None:
        with self._lock:
            self._lock.wait_for(lambda: b"%d" % self._writes != seen, timeout)
            return b"%d" % self._writes

    def read(
        self, topic: Topic, partition: int, offset: int, max_bytes: int = 1 << 20
    ) -> list[LogRecord]:
        with self._lock:
            stored = self._find(topic)[partition]
            if offset < stored.first:
                raise passed_by_retention(topic, partition, offset, stored.first)
            found = []
            for place in range(offset - stored.first, len(stored.records)):
                found.append(stored.records[place])
                max_bytes -= len(found[-1].value or b"")
                if max_bytes <= 0:
                    break
            return found

    def expire(self, applied: Mapping[tuple[Topic, int], int]) -> bool:
        """It has no retention."""
        return False

    def read_many(
        self, offsets: Mapping[tuple[Topic, int], int]
    ) -> dict[tuple[Topic, int], list[LogRecord]]:
        found = {place: self.read(*place, offset) for place, offset in offsets.items()}
        return {place: records for place, records in found.items() if records}

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        with self._lock:
            stored = self._find(topic)[partition]
            first = max(stored.first, min(offset, stored.end))
            del stored.records[: first - stored.first]
            stored.first = first

    def close(self) -> None:
        """Nothing is held open, and the records stay readable."""

    def _find(self, topic: Topic) -> list[_Partition]:
        self._check_up()
        if topic not in self._topics:
            raise missing_topic(topic)
        return self._topics[topic]

    def _check_up(self) -> None:
        if self.down:
            raise Unavailable("the log is down")
