"""Rebuilding usage from `outcomes`: the snapshot's cells, and the rounds that those lack."""

from collections.abc import Iterator
from itertools import chain

import msgspec
from msgspec import Struct

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.usage.reading import all_cells, latest, store_copies
from fairlane.ingest.log.seam import Log, pages
from fairlane.processors.outcomes import main_partition
from fairlane.processors.replay.survey import Survey
from fairlane.schemas.routes import Topic
from fairlane.schemas.usage import HOUR_MS, Cell, Cells, Counts, Used, add_cells, cells_in

_SKEW_HOURS = 2


class _Message(Struct):
    """As much of any outcome as concerns usage."""

    type: str
    snapshot: bytes = b""
    usage: list[tuple[Cell, Counts]] = []
    book: bytes = b""
    number: int = 0
    hour: int = 0
    subjects: list[bytes] = []
    runs: list[int] = []


_decode = msgspec.msgpack.Decoder(list[_Message]).decode


def restore_usage(log: Log, source: str, into: Database, found: Survey) -> None:
    """Of all the source's accounts. It writes copies, which count once however many there are."""
    snapshot = found.snapshot
    # Earlier hours were over when the snapshot began, so only later ones need be in memory.
    first_hour = snapshot.started_ms // HOUR_MS - _SKEW_HOURS if snapshot else 0
    stored: Cells = {}
    for each in _messages(log, source, found) if snapshot and snapshot.snapshot else ():
        if snapshot and each.snapshot == snapshot.snapshot:
            store_copies(into, (x for x in each.usage if x[0].hour < first_hour))
            stored |= {cell: counts for cell, counts in each.usage if cell.hour >= first_hour}
    # A database that is an older copy stands for a snapshot.
    cells = latest([stored, dict(all_cells(into, first_hour))])
    known = {cell: counts.last for cell, counts in cells.items()}
    seen = set()
    for each in _messages(log, source, found):
        if each.runs and each.hour >= first_hour and (each.book, each.number) not in seen:
            seen.add((each.book, each.number))
            runs = cells_in(Used(each.book, each.number, each.hour, each.subjects, each.runs))
            add_cells(cells, (run for run in runs if known.get(run[0], 0) < each.number))
    changed = (each for each in cells.items() if each[1].last > known.get(each[0], 0))
    store_copies(into, chain(stored.items(), changed))


def _messages(log: Log, source: str, found: Survey) -> Iterator[_Message]:
    topic = Topic(source, "outcomes")
    bounds = log.bounds(topic)
    main = main_partition(source, len(bounds))
    for records in pages(log, topic, main, found.outcomes_start(main), bounds[main][1]):
        for record in records:
            yield from _decode(record.value or b"")
