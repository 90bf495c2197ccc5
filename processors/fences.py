"""Finds fences in the log: messages that say a replay has taken accounts from this database."""

from functools import partial

from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursors, require_ready
from fairlane.fdb_layer.moves.destination import take_fence
from fairlane.ingest.log.seam import pages
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.messages import Fence
from fairlane.schemas.placement import read_move_message
from fairlane.schemas.stamps import Cursors

_TIMEOUT_SECONDS = 3.0


def obey_fences(backend: Backend, database: Database) -> None:
    """Apply the fences that no processor has reached yet."""

    def read(tx: Transaction) -> Cursors:
        require_ready(tx, database.name)
        return read_cursors(tx)

    cursors = database.engine.read(read, timeout=_TIMEOUT_SECONDS)
    for place, (topic, number, first, end) in backend.partitions(database.name, ["moves"]).items():
        offset = max(first, cursors[place].offset if place in cursors else 0)
        for records in pages(backend.log, topic, number, offset, end):
            for record in records:
                try:
                    message = read_move_message(backend.config, database.name, record.value)
                except InvalidInput:
                    continue  # a processor will report it
                if isinstance(message, Fence):
                    database.change(partial(_take, message), _TIMEOUT_SECONDS)


def _take(fence: Fence, unit: UnitOfWork) -> None:
    require_ready(unit.tx, unit.database.name)
    take_fence(unit, fence)
