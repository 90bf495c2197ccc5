"""A partition that was added after an erase has no copy of it, so its events could overtake it.

The topic's first partition has one. Its erases are applied before another's first event is.
"""

from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.meta import read_cursor, require_ready
from fairlane.fdb_layer.moves.erasures import note_erasure
from fairlane.ingest.erases import ERASE_MARK
from fairlane.ingest.log.seam import Log, pages
from fairlane.processors.reading import Reader
from fairlane.schemas.events import Erase
from fairlane.schemas.messages import FORWARD_PREFIX
from fairlane.schemas.stamps import Cursor, Stamped, partition_id


class AddedPartitions:
    def __init__(self, log: Log, database: Database) -> None:
        self._log = log
        self._database = database
        self._begun: set[bytes] = set()
        self._searched: dict[bytes, int] = {}  # up to which offset, by first partition

    def begin(self, reader: Reader) -> None:
        """For a partition that has events, and no cursor yet."""
        if not reader.partition or reader.id in self._begun:
            return
        log, topic = self._log, reader.topic
        first = Reader(topic, 0, partition_id(log.describe(topic).id, 0))
        applied = self._database.engine.read(partial(read_cursor, partition=first.id))
        retained, end = log.bounds(topic)[0]
        start = max(retained, applied.offset, self._searched.get(first.id, 0))
        for records in pages(log, topic, 0, start, end):
            copies = [
                each
                for each in records
                if each.value and each.value.startswith(FORWARD_PREFIX) and ERASE_MARK in each.value
            ]
            for chunk in first.chunks(copies, Cursor()):
                self._database.change(partial(_note, chunk.events))
        self._searched[first.id] = end
        self._begun.add(reader.id)


def _note(events: list[Stamped], unit: UnitOfWork) -> None:
    require_ready(unit.tx, unit.database.name)
    erases = [(layout.account_id(x.event.account), x) for x in events if isinstance(x.event, Erase)]
    unit.load_accounts(node for node, _ in erases)
    for node, each in erases:
        note_erasure(unit, node, each.stamp)
