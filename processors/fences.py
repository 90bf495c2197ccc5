"""Finds fences in the log: messages that say a replay has taken accounts from this database."""

from collections.abc import Mapping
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
from fairlane.schemas.stamps import Cursor, Cursors

_TIMEOUT_SECONDS = 3.0

# A processor stores no event unless it has looked for fences within this time. So a replay that
# waits longer after its fence finds in the log every event that the source can still have stored.
_FRESH_MS = 1_000
FENCE_WAIT_SECONDS = 1.2


class FenceWatch:
    """Keeps a processor from storing events for an account that a replay has taken away.

    They would be removed with the rest of the account's rows.
    """

    def __init__(self, backend: Backend, database: Database) -> None:
        self._backend = backend
        self._database = database
        self._read: tuple[int, dict[bytes, int]] | None = None  # when, and up to which offsets

    def interrupted(self) -> None:
        self._read = None

    def after_outage(self) -> None:
        if self._read is None:
            self.before_storing()

    def before_storing(self) -> None:
        """Call it when the events have already been fetched."""
        now_ms, read = self._backend.clock.now_ms(), self._read
        if read is None or not 0 <= now_ms - read[0] < _FRESH_MS:
            self._read = now_ms, obey_fences(self._backend, self._database, read[1] if read else {})


def obey_fences(
    backend: Backend, database: Database, seen: Mapping[bytes, int] | None = None
) -> dict[bytes, int]:
    """Apply the fences that no processor has reached yet, and return the offsets read up to."""

    def read(tx: Transaction) -> Cursors:
        require_ready(tx, database.name)
        return read_cursors(tx)

    cursors = database.engine.read(read, timeout=_TIMEOUT_SECONDS)
    partitions = backend.partitions(database.name, ["moves"])
    for place, (topic, number, first, end) in partitions.items():
        offset = max(first, cursors.get(place, Cursor()).offset, (seen or {}).get(place, 0))
        for records in pages(backend.log, topic, number, offset, end):
            for record in records:
                try:
                    message = read_move_message(backend.config, database.name, record.value)
                except InvalidInput:
                    continue  # a processor will report it
                if isinstance(message, Fence):
                    database.change(partial(_take, message), _TIMEOUT_SECONDS)
    return {place: end for place, (*_, end) in partitions.items()}


def _take(fence: Fence, unit: UnitOfWork) -> None:
    require_ready(unit.tx, unit.database.name)
    take_fence(unit, fence)
