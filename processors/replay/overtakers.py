"""Finds the events that overtook an erase, and that a snapshot has only as the erased account's."""

from collections.abc import Iterator

from fairlane.ingest.log.seam import first_since, pages
from fairlane.processors.backend import Backend
from fairlane.processors.reading import CLOCK_JUMP_MS, Reader
from fairlane.processors.replay.survey import Survey
from fairlane.schemas.stamps import Cursor, Stamped, stamp_ms


def overtakers(backend: Backend, source: str, found: Survey) -> Iterator[list[Stamped]]:
    """Of accounts whose erase the snapshot had not finished, and that have had no home since."""
    began_ms = found.snapshot.started_ms if found.snapshot else 0
    erased = {
        account: stamp
        for account, time_ms in found.lived_ms.items()
        if began_ms and time_ms >= began_ms - CLOCK_JUMP_MS
        if account not in found.homes and (stamp := found.erased(account))
    }
    if not erased:
        return
    log, since_ms = backend.log, stamp_ms(min(erased.values()))
    for place, (topic, number, first, _) in backend.partitions(source, ("events", "bulk")).items():
        end = found.start(place).reached
        cursor = Cursor(first_since(log, topic, number, range(first, end), since_ms))
        for records in pages(log, topic, number, cursor.offset, end):
            for chunk in Reader(topic, number, place).chunks(records, cursor):
                cursor = chunk.end
                yield [x for x in chunk.events if x.stamp > erased.get(x.event.account, x.stamp)]
