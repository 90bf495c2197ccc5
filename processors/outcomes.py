"""Publishing a database's outbox to its `outcomes` topic, from which a replay learns results."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.meta import read_cursors, read_status
from fairlane.fdb_layer.queue.outbox import clear_outbox, read_outbox
from fairlane.ingest.log.seam import Entry, Log
from fairlane.schemas.messages import Checkpoint, OutcomeMessage, pack
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursors

_PAGE_ROWS = 200


def outcome_entry(database: str, value: bytes | Sequence[OutcomeMessage]) -> Entry:
    # One key keeps them in one partition, so that a Checkpoint comes after the outcomes it covers.
    packed = value if isinstance(value, bytes) else pack(value)
    return Entry(Topic(database, "outcomes"), database, packed)


class Published(NamedTuple):
    anything: bool
    checkpoint: Cursors


def publish_outbox(log: Log, database: Database, checkpoint: Cursors | None = None) -> Published:
    """Publish all that was committed before the call, then a checkpoint unless it is the same.

    Safe to run twice at once: whoever reads the topic merges what it finds.
    """

    def read(tx: Transaction) -> tuple[list[Row], Cursors]:
        status = read_status(tx, database.name)
        if status is None or not status.ready:
            return [], {}
        return read_outbox(tx, _PAGE_ROWS), read_cursors(tx)

    anything = False
    while True:
        rows, cursors = database.engine.read(read)
        entries = [outcome_entry(database.name, value) for _, value in rows]
        complete = len(rows) < _PAGE_ROWS
        if complete and cursors and cursors != checkpoint:
            entries.append(outcome_entry(database.name, [Checkpoint(cursors)]))
        if entries:
            anything = True
            log.append(entries)
        if rows:
            database.transact(partial(clear_outbox, rows=rows))
        if complete:
            return Published(anything, cursors)
