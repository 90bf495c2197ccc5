"""Finds the events that were published after an erase, but that its database had already applied.

They came by another lane or route, and belong to the name's next account. An erase removes rows
by range, whatever wrote them, so those events are read from the log again and held.
"""

from bisect import bisect_left
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.meta import read_partitions
from fairlane.fdb_layer.moves.erasures import hold_again
from fairlane.ingest.log.seam import Log, pages
from fairlane.processors.backend import Backend
from fairlane.processors.reading import Reader
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, stamp_ms


def keep_later_events(backend: Backend, database: Database, account: str, erased: bytes) -> None:
    hold = partial(hold_again, node=layout.account_id(account), later_than=erased)
    partitions = backend.partitions(database.name, ("events", "bulk"))
    applied = database.engine.read(partial(read_partitions, partitions=list(partitions)))
    for place, cursors in zip(partitions, applied, strict=True):
        topic, number, first, _ = partitions[place]
        end = cursors.head.offset + bool(cursors.head.index)
        start = _first_since(backend.log, topic, number, range(first, end), stamp_ms(erased))
        reader, cursor = Reader(topic, number, place), Cursor(start)
        for records in pages(backend.log, topic, number, start, end):
            for chunk in reader.chunks(records, cursor):
                cursor = chunk.end
                own = [x for x in chunk.events if x.event.account == account and x.stamp > erased]
                if own:
                    database.change(partial(hold, events=own, last=False))
    database.change(partial(hold, events=[], last=True))


def _first_since(log: Log, topic: Topic, partition: int, offsets: range, time_ms: int) -> int:
    """It is near the end, so the search steps back from there."""

    def is_since(offset: int) -> bool:
        records = log.read(topic, partition, offset, 1)
        return not records or records[0].time_ms >= time_ms

    back = 1
    while back < len(offsets) and is_since(offsets[-back]):
        back *= 4
    tail = offsets[-back:]
    return tail.start + bisect_left(tail, True, key=is_since)
