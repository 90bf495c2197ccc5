"""The sweeper, which removes markers that no event still to come can need."""

from contextlib import suppress
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import read_cursors, require_ready
from fairlane.fdb_layer.queue import held
from fairlane.fdb_layer.queue.items import decode_record
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import publish_outbox
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import INPUT_LANES
from fairlane.schemas.stamps import Cursor, Cursors, stamp_ms

_PAGE_ROWS = 1_000
_HELD_ROWS = 1_000

# A pass reads every record, so there are only a few in each dedupe window.
_PASSES_PER_WINDOW = 10
_LEAST_REST_MS = 10_000

# A processor that was frozen may forward an event again after another has passed its offset.
_STRAGGLER_MS = 60_000


class Sweeper:
    """Before a pass it finds a horizon: a time before which every event has been applied.

    It notes the log's time and the ends of all topics, and waits for every database to pass them.
    That may have produced forwards, so it does so again, once for each hop that an event can make.
    """

    def __init__(self, backend: Backend, database: Database) -> None:
        self._backend = backend
        self._database = database
        self._rest_ms = max(_LEAST_REST_MS, backend.config.dedupe_window.ms // _PASSES_PER_WINDOW)
        self._start_ms = backend.clock.now_ms() + _LEAST_REST_MS
        self._horizon_ms = 0
        self._rounds_left = 0
        self._ends: dict[str, dict[bytes, int]] = {}
        self._cursor: bytes | None = None  # of the pass under way

    def step(self) -> bool:
        """Say whether another step would do more right now."""
        if self._cursor is not None:
            work = partial(_sweep, begin=self._cursor, horizon_ms=self._horizon_ms - _STRAGGLER_MS)
            self._cursor = self._database.change(work)
            return self._cursor is not None
        if self._rounds_left or self._backend.clock.now_ms() >= self._start_ms:
            with suppress(Unavailable):  # another database's trouble only puts the pass off
                return self._approach_horizon()
        return False

    def _approach_horizon(self) -> bool:
        backend = self._backend
        progress = {
            name: database.engine.read(partial(_progress, database=name))
            for name, database in backend.databases.items()
        }
        if not self._rounds_left:
            times = (
                cursor.time_ms for cursors, _ in progress.values() for cursor in cursors.values()
            )
            self._horizon_ms = min(backend.clock.now_ms(), max(times, default=0))
            self._rounds_left = len(backend.databases) + 2
        elif any(
            progress[name][0].get(partition, Cursor()).offset < end
            for name, ends in self._ends.items()
            for partition, end in ends.items()
        ):
            return False
        held_ms = [oldest for _, oldest in progress.values() if oldest is not None]
        self._horizon_ms = min([self._horizon_ms, *held_ms])
        self._ends = {
            name: {
                partition: end
                for partition, (_, _, _, end) in backend.partitions(name, INPUT_LANES).items()
            }
            for name in backend.databases
        }
        if self._rounds_left == 1:
            # A replay goes over every event that the log does not show to have been applied.
            for database in backend.databases.values():
                publish_outbox(backend.log, database)
            self._cursor, self._start_ms = b"", backend.clock.now_ms() + self._rest_ms
        self._rounds_left -= 1
        return True


def _progress(tx: Transaction, database: str) -> tuple[Cursors, int | None]:
    """How far a database has applied its topics, and the time of its oldest held event."""
    status = require_ready(tx, database)
    rows = tx.scan(layout.under(layout.HELD, _HELD_ROWS), snapshot=True)
    times = [stamp_ms(held.stamp_of(key)) for key, _ in rows]
    if status.snapshot_held_ms is not None:  # a replay would hold it again
        times.append(status.snapshot_held_ms)
    return read_cursors(tx), 0 if len(rows) == _HELD_ROWS else min(times, default=None)


def _sweep(unit: UnitOfWork, begin: bytes, horizon_ms: int) -> bytes | None:
    tx = unit.tx
    status = require_ready(tx, unit.database.name)
    if status.snapshot_started_ms > status.snapshot_done_ms:
        return None  # it would miss a marker that events after its start still need
    tx.conflict(layout.STATUS)
    rows = tx.scan(layout.under(layout.RECORDS, _PAGE_ROWS, begin), snapshot=True)
    spent = [
        (key[len(layout.RECORDS) :][: layout.ACCOUNT_BYTES], key)
        for key, value in rows
        if ((record := decode_record(value)).item is None or record.hollow)
        and record.needed_until_ms < horizon_ms
    ]
    unit.load_accounts(account for account, _ in spent)
    for account, key in spent:
        if not unit.accounts[account].known_home.unsettled:
            tx.conflict(key)
            tx.clear(key)
    return layout.after(rows[-1][0]) if len(rows) == _PAGE_ROWS else None
