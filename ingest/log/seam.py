"""The operations that producers, processors and replay need from a log."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, runtime_checkable

from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import Topic

# Longer than any log tries for. A client that is stuck reports nothing at all.
_SENT_SECONDS = 40

_NEAR_RECORDS, _NEAR_BYTES = 16, 64 << 10  # a read of so many costs about what a read of one does


class Entry(NamedTuple):
    """A record to append. Its partition is murmur2 of `key`, an account, as in Java's client."""

    topic: Topic
    key: str
    value: bytes


class LogRecord(NamedTuple):
    offset: int
    time_ms: int  # when the log appended it
    value: bytes | None


class TopicInfo(NamedTuple):
    id: bytes  # 16 bytes; a recreated topic has a new one
    partitions: int


class Log(Protocol):
    """Safe to share between threads. Every call is bounded, and raises Unavailable when it fails.

    Reading or describing a topic that does not exist raises Refused, naming `fairlane init`.
    """

    def create(self, topics: Sequence[Topic]) -> None:
        """Create those that are missing."""

    def describe(self, topic: Topic) -> TopicInfo:
        """Asks the log each time."""

    def bounds(self, topic: Topic) -> list[tuple[int, int]]:
        """For each partition, the first offset still retained and the next to be written."""

    def send(self, entries: Sequence[Entry]) -> Future[None]:
        """Append in order, perhaps after returning. The future ends: durable, or Unavailable."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Send and wait."""

    def read(
        self, topic: Topic, partition: int, offset: int, max_bytes: int = 1 << 20
    ) -> list[LogRecord]:
        """About `max_bytes` of records from `offset` on; none only if there are none.

        Raises Refused if retention has passed `offset`.
        """

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        """Drop the records below `offset`, as retention would."""

    def close(self) -> None: ...


@runtime_checkable
class LocalLog(Log, Protocol):
    """A log with no consumer groups: a reader follows every partition itself."""

    def await_write(self, seen: bytes | None, timeout: float) -> bytes | None:
        """Wait for a write after the mark `seen`, and return the present mark. May end early."""

    def expire(self, applied: Mapping[tuple[Topic, int], int]) -> bool:
        """Drop some of what is older than the retention, and say whether more is left.

        Of the topics that processors read, only what lies below these offsets may go.
        """

    def read_many(
        self, offsets: Mapping[tuple[Topic, int], int]
    ) -> dict[tuple[Topic, int], list[LogRecord]]:
        """`read` for each of these partitions, leaving out those with nothing new."""


def await_sent(sent: Future[None]) -> None:
    try:
        sent.result(_SENT_SECONDS)
    except TimeoutError:
        raise Unavailable(f"the log has not confirmed a write in {_SENT_SECONDS} s") from None


def pages(
    log: Log, topic: Topic, partition: int, start: int, end: int
) -> Iterator[list[LogRecord]]:
    """The records from `start` until `end`. The last page may go past it."""
    while start < end and (records := log.read(topic, partition, start)):
        yield records
        start = records[-1].offset + 1


def first_since(log: Log, topic: Topic, partition: int, offsets: range, time_ms: int) -> int:
    """The offset from which records are no older. It steps back from the end, which is near."""

    times: dict[int, int] = {}

    def is_since(offset: int) -> bool:
        if offset not in times:
            records = log.read(topic, partition, offset, _NEAR_BYTES)
            times.update((each.offset, each.time_ms) for each in records)
            times[offset] = records[0].time_ms if records else 0
        return not 0 < times[offset] < time_ms

    back = _NEAR_RECORDS
    while back < len(offsets) and is_since(offsets[-back]):
        back *= 4
    tail = offsets[-back:]
    return tail.start + bisect_left(tail, True, key=is_since)


def filler(topic: Topic, start: int, end: int) -> list[LogRecord]:
    """A record with no events, to stand for offsets that Kafka's transactions have used up.

    Without it a cursor would stop short of a commit marker, and retention would seem to pass it.
    """
    return (
        [LogRecord(end - 1, 0, b"[]")] if start < end and topic.lane in ("events", "bulk") else []
    )


def missing_topic(topic: Topic) -> Refused:
    return Refused(
        f"the log has no `{topic.lane}` topic for database `{topic.database}`; run `fairlane init`"
    )


def passed_by_retention(topic: Topic, partition: int, offset: int, first: int) -> Refused:
    return Refused(
        f"retention has removed offsets {offset} to {first - 1} of partition {partition} of the "
        f"`{topic.lane}` topic of database `{topic.database}`; if a processor needs them, "
        "run `fairlane accept-gap`"
    )
