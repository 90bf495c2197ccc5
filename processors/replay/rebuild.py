"""Replay: rebuilding a database from its topics, in a replacement or in another database."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.horizons import write_snapshot_horizon
from fairlane.fdb_layer.meta import read_status, require_ready, update_status, write_cursor
from fairlane.fdb_layer.moves.erasures import accepts_epoch, all_erasures, store_erasures
from fairlane.fdb_layer.moves.homes import in_pages, left_out, read_homes
from fairlane.fdb_layer.moves.replays import release
from fairlane.fdb_layer.setbacks import Serials, note_setback, write_serials
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import publish_outbox
from fairlane.processors.prepare import restore_directory, set_status, status_of
from fairlane.processors.reconcile import reconcile
from fairlane.processors.replay.cut_moves import send_the_rest
from fairlane.processors.replay.restore import Restorer
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.processors.replay.survey import OnProgress, Survey, survey
from fairlane.processors.replay.takeover import Takeover
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.stamps import Stamped

_PROBE_SECONDS = 3.0
_AHEAD_MS = 1_000  # a checkpoint of the lost database may still come, from a clock that is ahead

_INCOMPLETE = (
    "the log of `{}` had lost records since its last snapshot, so the replay lacks what only the "
    "lost database had; publish the events of that time again"
)


class ReplayReport(Struct):
    accounts: int = 0
    records: int = 0  # events, outcomes and copies merged
    forwarded: int = 0  # events of other databases' accounts that the source had not passed on
    snapshot_ms: int | None = None  # when the snapshot that it started from was taken
    warning: str | None = None


def replay(
    backend: Backend,
    into: str,
    source: str | None = None,
    accounts: Collection[str] = (),
    source_lost: bool = False,
    progress: OnProgress = lambda *_: None,
    pause: Callable[[float], object] = time.sleep,
) -> ReplayReport:
    """Safe to repeat. One that was cut off goes on where it stopped."""
    source = source or into
    for name in (into, source):
        backend.config.check_database(name)
    if source == into:
        return _replace(backend, backend.databases[into], accounts, progress)
    destination, origin = backend.databases[into], backend.databases[source]
    if into not in backend.config.shards().values():
        raise InvalidInput(f"no tier is on database `{into}`, so it has no shard for the accounts")
    destination.engine.read(partial(require_ready, database=into))
    source_lost = source_lost and not _takes_writes(origin)
    if not source_lost:
        try:
            origin.engine.read(partial(require_ready, database=source))
        except Unavailable as error:
            raise Refused(f"{error}. If `{source}` is lost, add --source-lost") from None
        reconcile(backend, origin)
        if (status := status_of(origin)) and status.lacks_snapshot:
            take_snapshot(backend, source, lambda records: progress("snapshot", records, 0))
        publish_outbox(backend.log, origin)
    elif backend.config.metadata_database == source:
        raise Refused(
            f"`{source}` held the assignments; name another database under [metadata] first"
        )
    if source_lost:
        send_the_rest(backend, source, accounts)
    found = _look(backend, source, into, accounts, progress)
    # An account that was leaving has part of its state where it was going, so it ends up there.
    for other in sorted(backend.databases.keys() - {source, into}) if source_lost else ():
        if bound := [x for x in _bound_for(found, other) if x in accounts or not accounts]:
            replay(backend, other, source, bound, source_lost, progress, pause)
            found = _look(backend, source, into, accounts, progress)
    takeover = Takeover(backend, origin, destination, found, accounts, source_lost, pause)
    takeover.begin()
    restorer = Restorer(
        backend, source, destination, found, takeover.homes, takeover.take_strays, progress
    )
    restorer.live = None if source_lost else origin
    taken = len(takeover.homes)
    takeover.await_fences()
    restorer.run()
    if len(takeover.homes) > taken:
        # An account that was first met among the events may have begun to run meanwhile.
        restorer.strays = lambda _: []
        takeover.await_fences()
        restorer.run()
    if takeover.homes:
        # The destination's own topics have never seen these accounts.
        take_snapshot(backend, into, lambda records: progress("new snapshot", records, 0))
        takeover.finish()
    # Log the accounts' release. If the destination were rebuilt without it, they would wait again.
    publish_outbox(backend.log, destination)
    return _report(restorer, takeover.forwarded)


def _bound_for(found: Survey, database: str) -> list[str]:
    return [
        home.account
        for home in found.homes.values()
        if home.at.database == database and (home.state == "leaving" or home.source)
    ]


def _takes_writes(database: Database) -> bool:
    """A source that does can be fenced directly, which is safer than the operator's word."""

    def write(unit: UnitOfWork) -> None:
        require_ready(unit.tx, database.name)
        unit.tx.add(layout.MOVE_SIGNAL, 1)

    try:
        database.change(write, _PROBE_SECONDS)
    except Unavailable:
        return False
    return True


def _replace(
    backend: Backend, database: Database, accounts: Collection[str], progress: OnProgress
) -> ReplayReport:
    name, status = database.name, status_of(database)
    empty = status is None or not status.ready
    if not empty and not left_out(database):
        return ReplayReport()
    found = _look(backend, name, name, accounts, progress)

    def reserve(homes: Sequence[Home], unit: UnitOfWork) -> None:
        unit.load_accounts(layout.account_id(home.account) for home in homes)
        for home in homes:
            node = layout.account_id(home.account)
            if unit.account(node).home is None and accepts_epoch(unit, node, home.at.epoch):
                home = replace(home, version=found.versions[home.account] + 1)
                lives = not home.vacated
                unit.set_home(replace(home, state="replaying", source=name) if lives else home)

    def hold_unrouted(events: list[Stamped]) -> list[Stamped]:
        def work(unit: UnitOfWork) -> None:
            for each in events:
                held.hold(unit.tx, each)

        if empty:
            database.change(work)
        return []

    def open_up(unit: UnitOfWork) -> None:
        if (stored := read_status(unit.tx, name)) and stored.ready:
            return  # an attempt with an unknown result has landed, and others may have gone on
        # Processors then go over again whatever the log does not show to be complete.
        for partition, cursor in found.progress.items():
            write_cursor(unit.tx, partition, cursor)
        started_ms = found.snapshot.started_ms if found.snapshot else 0
        times = {"snapshot_started_ms": started_ms, "snapshot_done_ms": started_ms}
        update_status(unit.tx, name, ready=True, rebuilt_ms=unit.now_ms, **times)
        write_snapshot_horizon(unit.tx, restorer.horizon)
        write_serials(unit.tx, Serials(issued=max(found.serial, unit.now_ms + _AHEAD_MS)))
        if found.incomplete:
            note_setback(unit, _INCOMPLETE.format(name))

    if empty:
        set_status(database, ready=False)
    store_erasures(database, found.erasures)
    if empty:
        for page in in_pages(list(found.homes.values())):
            database.change(partial(reserve, page))
    homes = {
        account: found.homes[account]
        for account in left_out(database)
        # An incoming account is always restored, since processors skip the move batches of an
        # account that waits for a replay.
        if account in accounts or not accounts or found.homes[account].state == "incoming"
    }
    gone = frozenset(
        home.account for home in found.homes.values() if home.state == "gone" and empty
    )
    restorer = Restorer(backend, name, database, found, homes, hold_unrouted, progress, gone)
    restorer.run()
    for page in in_pages(list(homes.values())):
        database.change(partial(release, homes=page))
    if empty:
        database.change(open_up)
    return _report(restorer, 0)


def _look(
    backend: Backend, source: str, into: str, accounts: Collection[str], progress: OnProgress
) -> Survey:
    """Survey the log, and correct it by what the other databases know."""
    found = survey(backend, source, progress)
    others = []
    for database in backend.databases.values():
        with suppress(Unavailable):
            if database.name != source and (status := status_of(database)) and status.ready:
                others.append(database)
    for database in others:
        for stamps in all_erasures(database):
            for node, stamp in stamps.items():
                found.note_erasure(node, stamp)
    found.forget_erased()
    metadata = backend.config.metadata_database
    if metadata != source and metadata not in [database.name for database in others]:
        raise Refused(
            f"the assignments are in database `{metadata}`, which is down or empty; "
            "start it or replay it first"
        )
    if metadata != source or source == into:
        status = status_of(backend.databases[metadata])
        if not (status and status.directory):
            # Take the assignments of the databases that are down from their topics.
            for name in sorted(backend.databases.keys() - {source, *(x.name for x in others)}):
                with suppress(Refused):
                    for account, at in survey(backend, name, progress).assignments.items():
                        found.assigned(account, at)
        restore_directory(backend, others, found.assignments)
    for account, at in backend.directory.find([*found.homes, *accounts]).items():
        found.assigned(account, at)
    for account in accounts:
        if account not in found.assignments:
            raise InvalidInput(f"there is no account `{account}`")
    for database in others:
        for page in in_pages([layout.account_id(account) for account in found.homes]):
            for home in database.view(partial(read_homes, accounts=page)):
                found.assigned(home.account, home.at)
    found.forget_erased()
    for database in others:  # a lost source may not have passed an erase on
        store_erasures(database, found.erasures)
    # The last step of a move may have been taken just before the loss, and not reached the log.
    for account, home in found.homes.items():
        latest = found.assignments[account]
        if latest.epoch > home.at.epoch and not home.departed:
            state = "rehoming" if latest.database == source else "leaving"
            found.homes[account] = replace(home, state=state, at=latest, request=None)
    return found


def _report(restorer: Restorer, forwarded: int) -> ReplayReport:
    snapshot = restorer.found.snapshot
    started_ms = snapshot.started_ms if snapshot else None
    warning = _INCOMPLETE.format(restorer.source) if restorer.found.incomplete else None
    return ReplayReport(len(restorer.homes), restorer.records, forwarded, started_ms, warning)
