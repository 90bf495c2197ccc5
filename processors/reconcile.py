"""Brings a database and its log back in step, after either has been put back to an older state.

A database that is an older copy catches up by a replay in which the copy stands for the snapshot.
So work that has finished since the copy was made stays finished.
"""

import logging
import threading
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.intake import owning_state
from fairlane.fdb_layer.meta import read_cursor, read_cursors, write_cursor
from fairlane.fdb_layer.moves.erasures import accepts_epoch, store_erasures
from fairlane.fdb_layer.moves.history import set_home_and_index
from fairlane.fdb_layer.moves.homes import all_homes, in_pages
from fairlane.fdb_layer.setbacks import note_setback, read_serials, write_serials
from fairlane.ingest.log.seam import first_since
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import compare_serials, main_partition
from fairlane.processors.replay.restore import Restorer
from fairlane.processors.replay.survey import Survey, read_outcomes
from fairlane.processors.rewinds import rewind, rewound_cursors, stored_cursors
from fairlane.schemas.erasures import base_of, counted_epoch
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import SnapshotEnd
from fairlane.schemas.routes import INPUT_LANES, Lane, Topic
from fairlane.schemas.stamps import Cursor, Stamped
from fairlane.schemas.times import utc_text

logger = logging.getLogger(__name__)

_SKEW_MS = 5_000  # between a service's time and the log's for the same moment
_STAYING = ("owner", "preparing", "rehoming", "catching_up")

# Catching up is safe to do twice at once. This only saves each thread of a process doing it.
_catching_up = threading.Lock()


def reconcile(backend: Backend, database: Database, lanes: Sequence[Lane] = INPUT_LANES) -> None:
    """Raises Unavailable while the database is an older copy that has not caught up."""
    copied_ms = compare_serials(backend.log, database)
    for reader, row in stored_cursors(
        backend, database, lanes if copied_ms is None else INPUT_LANES
    ):
        rewind(backend, database, reader, row)
    if copied_ms is not None:
        if not _catching_up.acquire(blocking=False):
            raise Unavailable(f"{describe_copy(database.name, copied_ms)}, and is catching up")
        try:
            _catch_up(backend, database, copied_ms)
        finally:
            _catching_up.release()


def describe_copy(name: str, copied_ms: int) -> str:
    age = f" of about {utc_text(copied_ms)}" if copied_ms else ""
    return f"database `{name}` has been put back to an older copy{age}"


def changes_since(backend: Backend, database: Database, copied_ms: int) -> Survey:
    """What the log has that the copy lacks. Raises Unavailable if only a full replay will do."""
    name, log, topic = database.name, backend.log, Topic(database.name, "outcomes")

    def refusal(cause: str) -> Unavailable:
        return Unavailable(
            f"{describe_copy(name, copied_ms)}, and {cause}; stop the services, empty the "
            f"database, and run `fairlane replay --into {name}`"
        )

    bounds, cursors = log.bounds(topic), database.engine.read(read_cursors)
    starts = [
        first_since(log, topic, number, range(*each), copied_ms - _SKEW_MS)
        for number, each in enumerate(bounds)
    ]
    main = main_partition(name, len(bounds))
    if starts[main] == bounds[main][0] > 0 or any(
        cursors.get(place, Cursor()).offset < first
        for place, (_, _, first, _) in backend.partitions(name, INPUT_LANES).items()
    ):
        raise refusal("retention has removed some of what has happened since")
    found = read_outcomes(backend, name, starts=starts)
    # After a loss in the log, a snapshot is all that it has of some items and results.
    later = found.snapshot.snapshot if found.snapshot and found.setback_ms >= copied_ms else b""
    found.snapshot = SnapshotEnd(later, copied_ms, cursors, starts)
    found.progress = rewound_cursors(backend, name, INPUT_LANES, found.progress)
    own = {home.account: home for home in all_homes(database)}
    found.homes = own | {x: home for x, home in found.homes.items() if _is_newer(home, own.get(x))}
    for account, home in found.homes.items():
        if account in own and base_of(home.at.epoch) > base_of(own[account].at.epoch):
            raise refusal(f"account `{account}` has been erased and used again since")
        if _has_travelled(own.get(account), home):
            raise refusal(f"account `{account}` has moved between databases since")
    return found


def _is_newer(home: Home, own: Home | None) -> bool:
    return own is None or (home.at.epoch, home.version) > (own.at.epoch, own.version)


def _has_travelled(own: Home | None, home: Home) -> bool:
    if home == own:
        return home.state in ("leaving", "incoming")  # more batches may have gone meanwhile
    if home.state == "gone" and not home.since:  # it never lived here
        return False
    if own is None:
        return home.state not in _STAYING or counted_epoch(home.since) > 1
    return home.state not in _STAYING or own.state not in _STAYING or home.since != own.since


def _catch_up(backend: Backend, database: Database, copied_ms: int) -> None:
    name, found = database.name, changes_since(backend, database, copied_ms)
    text = f"{describe_copy(name, copied_ms)}. It has caught up from the log"

    def adopt(homes: Sequence[Home], unit: UnitOfWork) -> None:
        unit.load_accounts(layout.account_id(home.account) for home in homes)
        for home in homes:
            _adopt(unit, home)

    def hold(events: Sequence[Stamped], unit: UnitOfWork) -> None:
        for each in events:
            held.hold(unit.tx, each)

    def hold_unrouted(events: list[Stamped]) -> list[Stamped]:
        database.change(partial(hold, events))
        return []

    def finish(unit: UnitOfWork) -> None:
        serials = read_serials(unit.tx)
        if serials.copied_ms is not None:
            write_serials(unit.tx, replace(serials, copied_ms=None))
            note_setback(unit, text)
            for place, cursor in found.progress.items():
                if cursor > read_cursor(unit.tx, place):
                    write_cursor(unit.tx, place, cursor)

    store_erasures(database, found.erasures)
    if name == backend.config.metadata_database:
        backend.directory.announce(found.assignments, rebuilding=True)
    for page in in_pages(list(found.homes.values())):
        database.change(partial(adopt, page))
    homes = {account: home for account, home in found.homes.items() if home.state in _STAYING}
    Restorer(backend, name, database, found, homes, hold_unrouted, lambda *_: None).run()
    database.change(finish)
    logger.warning("%s", text)


def _adopt(unit: UnitOfWork, home: Home) -> None:
    account = unit.account(layout.account_id(home.account))
    own = account.home
    if not _is_newer(home, own) or not accepts_epoch(unit, account.id, home.at.epoch):
        return
    if own:
        account.home = replace(own, version=home.version)  # later versions must pass the log's
    if home.state == "owner":
        home = replace(home, state=owning_state(unit, home.account))
    set_home_and_index(unit, home)
