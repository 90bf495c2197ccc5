"""Publishing erases, so that no later event can overtake one.

An erase is read back for its stamp, and copied with that to every partition that a producer may
write to. So whatever is sent after its publish has returned lies behind a copy, on any lane and
by any route, and no database or replay can take it for the erased account's.
`processors/added_partitions.py` sees to the partitions that come later.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from itertools import count

import msgspec
from msgspec import Raw

from fairlane.ingest.log.embedded import EmbeddedLog
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log, LogRecord, pages
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.event_json import parse_event, split_record
from fairlane.schemas.events import Erase
from fairlane.schemas.messages import Forward, Forwarded
from fairlane.schemas.routes import EVENT_LANES, Topic, address_of
from fairlane.schemas.stamps import partition_id, record_stamp

ERASE_MARK = b'"type":"erase"'  # in each erase that Fairlane has encoded

# Kafka's client picks partitions by a count that may be some seconds old.
_ASTRAY = "an erase has missed its partition, as when some have just been added; send it again"


def send_erases(log: Log, databases: Collection[str], entries: Sequence[Entry]) -> Future[None]:
    """As `Log.send`, for records of which some have erases."""
    sent: Future[None] = Future()
    try:
        if erases := list(filter(None, _append(log, entries))):
            _copy(log, [Topic(name, lane) for name in databases for lane in EVENT_LANES], erases)
    except Unavailable as error:
        sent.set_exception(error)
    else:
        sent.set_result(None)
    return sent


def _append(log: Log, entries: Sequence[Entry]) -> Iterator[list[Forwarded]]:
    """Yields each record's erases, with their stamps."""
    marked = [each for each in entries if ERASE_MARK in each.value]
    starts = {topic: _ends(log, topic) for topic in {each.topic: None for each in marked}}
    log.append(entries)
    topics = {topic: log.describe(topic) for topic in starts}
    ends = {topic: _ends(log, topic) for topic in starts}
    values = defaultdict(set)
    for topic, key, value in marked:
        values[topic, partition_of(key, topics[topic].partitions)].add(value)
    for (topic, number), own in values.items():
        offsets = range(starts[topic].get(number, 0), ends[topic].get(number, 0))
        for record in _read_back(log, topic, number, offsets, own):
            place = partition_id(topics[topic].id, number)
            prefix = record_stamp(record.time_ms, place, record.offset)
            yield [
                Forwarded(prefix + index.to_bytes(3), Raw(bytes(text)))
                for index, text in enumerate(split_record(record.value))
                if isinstance(parse_event(text), Erase)
            ]


def _copy(log: Log, topics: list[Topic], erases: list[list[Forwarded]]) -> None:
    if isinstance(log, EmbeddedLog):  # a later write would create a topic that has no copy
        log.create(topics)
    starts = {topic: ends for topic in topics if (ends := _ends(log, topic))}
    values = {
        topic: [msgspec.json.encode(Forward(address_of(topic.database), x)) for x in erases]
        for topic in starts
    }
    # The last partition first. If that gets its copies, the client knows of all.
    log.append(
        [
            Entry(topic, key, value)
            for topic, ends in starts.items()
            for key in reversed(_keys(len(ends)))
            for value in values[topic]
        ]
    )
    for topic, ends in starts.items():
        last, now = len(ends) - 1, _ends(log, topic)
        if len(now) != len(ends):
            raise Unavailable(_ASTRAY)
        _read_back(log, topic, last, range(ends[last], now[last]), set(values[topic]))


def _read_back(
    log: Log, topic: Topic, number: int, offsets: range, values: set[bytes]
) -> list[LogRecord]:
    since = pages(log, topic, number, offsets.start, offsets.stop)
    found = [record for records in since for record in records if record.value in values]
    if {record.value for record in found} != values:
        raise Unavailable(_ASTRAY)
    return found


def _ends(log: Log, topic: Topic) -> dict[int, int]:
    try:
        return {number: end for number, (_, end) in enumerate(log.bounds(topic))}
    except Refused:  # a write will create the topic, or say that it is missing
        return {}


def _keys(partitions: int) -> list[str]:
    """One for each partition, in their order."""
    keys: dict[int, str] = {}
    candidates = map(str, count())
    while len(keys) < partitions:
        key = next(candidates)
        keys.setdefault(partition_of(key, partitions), key)
    return [keys[number] for number in range(partitions)]
