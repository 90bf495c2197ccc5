"""Snapshots: a database's live state on its `outcomes` topic, so that older records can go."""

from collections.abc import Callable, Iterator
from itertools import chain

from msgspec import Raw

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import require_readable
from fairlane.fdb_layer.assignments import decode_assignment
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.export import export
from fairlane.fdb_layer.horizons import Horizon, write_snapshot_horizon
from fairlane.fdb_layer.meta import Status, read_cursors, require_ready, update_status
from fairlane.fdb_layer.moves.homes import left_out
from fairlane.fdb_layer.unreadable import decoding
from fairlane.processors.backend import Backend
from fairlane.processors.default_copies import defaults_of
from fairlane.processors.outcomes import outcome_entry, publish_outbox
from fairlane.processors.reconcile import reconcile
from fairlane.schemas.errors import Refused
from fairlane.schemas.messages import (
    PART_BYTES,
    Assigned,
    Defaulted,
    OutcomeMessage,
    SnapshotEnd,
    SnapshotPart,
    pack,
)
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursors

_ASSIGNMENT_ROWS = 1_000


@decoding("a row that the snapshot needs")
def take_snapshot(
    backend: Backend, name: str, progress: Callable[[int], object] = lambda _: None
) -> int:
    """Return how many items and markers it holds."""
    backend.config.check_database(name)
    database, log = backend.databases[name], backend.log
    # First, since a database that is empty now may have been restored in part when it is read.
    rebuilt_ms = database.view(lambda unit: require_ready(unit.tx, name)).rebuilt_ms
    if accounts := left_out(database):
        raise Refused(
            f"account `{accounts[0]}` has not been restored yet, and a snapshot would lose it; "
            f"run `fairlane replay --into {name}`"
        )

    def begin(unit: UnitOfWork) -> tuple[int, Cursors, Status]:
        status = require_ready(unit.tx, name)
        require_readable(unit.tx)  # before it begins, since sweeping waits for it from then on
        started_ms = max(unit.now_ms, status.snapshot_started_ms + 1, status.setback_ms + 1)
        update_status(unit.tx, name, snapshot_started_ms=started_ms)
        return started_ms, read_cursors(unit.tx), status

    def end(unit: UnitOfWork) -> None:
        done_ms = max(started_ms, require_ready(unit.tx, name).snapshot_done_ms)
        update_status(unit.tx, name, snapshot_done_ms=done_ms)
        write_snapshot_horizon(unit.tx, horizon)

    reconcile(backend, database)  # an older copy's snapshot would undo what has happened since
    outcomes = [last for _, last in log.bounds(Topic(name, "outcomes"))]
    started_ms, cursors, status = database.change(begin)
    snapshot = backend.rng.randbytes(8)
    records, parts, size = 0, 0, 0
    horizon = Horizon()
    gathered: list[Raw] = []
    for message in chain(
        map(Defaulted, defaults_of(database)),
        export(database, snapshot, backend.apply_arrivals),
        _assignments(database) if status.directory else (),
    ):
        packed = pack(message)
        if gathered and size + len(packed) > PART_BYTES:
            log.append([outcome_entry(name, pack(gathered))])
            progress(records)
            gathered, size = [], 0
        gathered.append(Raw(packed))
        size += len(packed)
        if isinstance(message, SnapshotPart):
            parts += 1
            records += sum(len(part.copies) for part in message.parts)
            for event in message.held:
                horizon.wait_for_held(event)
    log.append([outcome_entry(name, pack(gathered))])
    # The pages were read at different times, so one may have only a part of what a round wrote.
    publish_outbox(log, database)
    # A database that was emptied meanwhile would have seemed merely small.
    if database.view(lambda unit: require_ready(unit.tx, name)).rebuilt_ms != rebuilt_ms:
        raise Refused(f"database `{name}` was rebuilt during the snapshot; take it again")
    log.append([outcome_entry(name, [SnapshotEnd(snapshot, started_ms, cursors, outcomes, parts)])])
    database.change(end)
    publish_outbox(log, database)  # if the log loses the snapshot, it loses this checkpoint too
    progress(records)
    return records


def _assignments(database: Database) -> Iterator[OutcomeMessage]:
    for rows in all_rows(database, layout.ASSIGNMENTS, _ASSIGNMENT_ROWS):
        yield Assigned(dict(decode_assignment(value) for _, value in rows))
