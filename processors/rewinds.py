"""Finds where a partition has lost records that were applied, and sets its cursor back.

A log that loses its tail uses the same offsets again, so an offset alone names no record. But what
is written after the loss is later than what was lost, and that tells the two apart.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise

from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.meta import read_partitions, write_partition
from fairlane.fdb_layer.setbacks import note_setback
from fairlane.ingest.log.seam import Log, LogRecord, first_since, pages
from fairlane.processors.backend import Backend
from fairlane.processors.reading import CLOCK_JUMP_MS, Reader
from fairlane.schemas.errors import Refused
from fairlane.schemas.routes import Lane, Topic
from fairlane.schemas.stamps import Cursor, Cursors, Fingerprint, PartitionCursors
from fairlane.schemas.times import utc_text

logger = logging.getLogger(__name__)

# A loss takes a restart or an election, so no two records on either side of one are closer.
PAUSE_MS = 1_000

# A rewind goes this much further back, in case the log's clock was not the same after the loss.
_MARGIN_MS = 60_000


def is_intact(log: Log, topic: Topic, partition: int, cursors: PartitionCursors) -> bool:
    """Whether the log still has what was read up to the head. What has expired counts as there."""
    head, last = cursors.head, cursors.last
    offset = head.reached - 1
    try:
        if last and _fingerprints(log.read(topic, partition, last.offset, 1))[:1] != [last]:
            return False
        if offset < 0 or (last and last.offset == offset):
            return True
        found = log.read(topic, partition, offset, 1)
    except Refused:
        return True
    return bool(found) and (found[0].offset > offset or found[0].time_ms <= head.time_ms)


def follows_on(log: Log, reader: Reader, cursors: PartitionCursors, new: list[LogRecord]) -> bool:
    """Whether the log lost nothing between these records, nor just before them.

    It reads only the records before a pause again, so a steady stream costs nothing.
    """
    topic, partition = reader.topic, reader.partition
    real = [record for record in new if record.time_ms > 0]
    last_ms = cursors.last.time_ms if cursors.last else cursors.head.time_ms
    paused = real and _is_pause(last_ms, real[0].time_ms)
    if paused and not is_intact(log, topic, partition, cursors):
        return False
    doubted = {x.offset: x for x, after in pairwise(real) if _is_pause(x.time_ms, after.time_ms)}
    start, end = min(doubted, default=0), max(doubted, default=-1) + 1
    try:
        for record in chain.from_iterable(pages(log, topic, partition, start, end)):
            if Fingerprint.of(*doubted.pop(record.offset, record)) != Fingerprint.of(*record):
                return False
    except Refused:
        return True
    return not doubted


def last_read(cursors: PartitionCursors, new: list[LogRecord], end: Cursor) -> Fingerprint | None:
    """Of the last record before `end`, once `new` has been read on from `cursors`."""
    for record in reversed(new):
        if record.offset < end.reached and record.time_ms > 0:
            return Fingerprint.of(*record)
    return cursors.last


def rewound(
    backend: Backend, topic: Topic, partition: int, cursors: PartitionCursors
) -> PartitionCursors:
    """The same cursors if the log is intact. If not, ones that lie before all that is new in it."""
    log, head, last = backend.log, cursors.head, cursors.last
    if is_intact(log, topic, partition, cursors):
        return cursors
    first, end = log.bounds(topic)[partition]
    offsets = range(first, min(end, head.reached))
    last_ms = last.time_ms if last else head.time_ms
    tail_ms = _time_of_last(log, topic, partition, offsets) or last_ms
    # An event is safe to apply again only while its marker is sure to be there.
    safe_ms = backend.clock.now_ms() - backend.config.dedupe_window.ms
    since_ms = min(last_ms + 1, max(safe_ms, min(last_ms, tail_ms) - _MARGIN_MS))
    offset = first_since(log, topic, partition, offsets, since_ms)
    # Old records must get the stamps that they had, since those are the ids of some items.
    jumped = head.time_ms > last_ms + CLOCK_JUMP_MS
    time_ms = head.time_ms if jumped else _time_of_last(log, topic, partition, range(first, offset))
    start = Cursor(offset, 0, time_ms)
    return PartitionCursors(start, {x: at for x, at in cursors.behind.items() if at < start})


def rewound_cursor(backend: Backend, topic: Topic, partition: int, cursor: Cursor) -> Cursor:
    return rewound(backend, topic, partition, PartitionCursors(cursor)).head


def rewound_cursors(
    backend: Backend, database: str, lanes: Sequence[Lane], cursors: Cursors
) -> Cursors:
    """For cursors that were copied from a database earlier."""
    return cursors | {
        place: rewound_cursor(backend, topic, number, cursors[place])
        for place, (topic, number, _, _) in backend.partitions(database, lanes).items()
        if place in cursors
    }


def rewind(
    backend: Backend, database: Database, reader: Reader, stored: PartitionCursors
) -> PartitionCursors:
    """Set the stored cursors back if the log has gone back. Return those that then hold."""

    def store(start: PartitionCursors, text: str, unit: UnitOfWork) -> PartitionCursors:
        (found,) = read_partitions(unit.tx, [reader.id])
        if found != stored:
            return found
        write_partition(unit.tx, reader.id, start)
        note_setback(unit, text)
        return start

    while (start := rewound(backend, reader.topic, reader.partition, stored)) != stored:
        text = (
            f"{describe_loss(reader, stored)}. The database has kept them, and reads on from "
            f"offset {start.head.offset}; publish again any event of that time that it lacks"
        )
        stored = database.change(partial(store, start, text))
        logger.warning("%s", text)
    return stored


def stored_cursors(
    backend: Backend, database: Database, lanes: Sequence[Lane]
) -> Iterator[tuple[Reader, PartitionCursors]]:
    partitions = backend.partitions(database.name, lanes)
    rows = database.engine.read(partial(read_partitions, partitions=list(partitions)))
    for (place, (topic, number, _, _)), row in zip(partitions.items(), rows, strict=True):
        yield Reader(topic, number, place), row


def describe_loss(reader: Reader, cursors: PartitionCursors) -> str:
    topic, head = reader.topic, cursors.head
    time_ms = (cursors.last or head).time_ms
    return (
        f"partition {reader.partition} of `{topic.database}.{topic.lane}` has lost records that "
        f"had been applied, up to offset {head.reached - 1} of {utc_text(time_ms)}"
    )


def _is_pause(before_ms: int, after_ms: int) -> bool:
    return not 0 <= after_ms - before_ms < PAUSE_MS


def _fingerprints(records: list[LogRecord]) -> list[Fingerprint]:
    return [Fingerprint.of(*record) for record in records]


def _time_of_last(log: Log, topic: Topic, partition: int, offsets: range) -> int:
    records = log.read(topic, partition, offsets[-1], 1) if offsets else []
    return records[0].time_ms if records and records[0].offset in offsets else 0
