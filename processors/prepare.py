"""Creating topics, and preparing or migrating databases."""

import logging
from collections.abc import Collection, Mapping
from functools import partial

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.meta import Status, read_status, update_status
from fairlane.fdb_layer.migrations import OnProgress, migrate
from fairlane.fdb_layer.moves.erasures import all_erasures, store_erasures
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.processors.backend import Backend
from fairlane.processors.default_copies import copy_defaults
from fairlane.processors.reconcile import reconcile
from fairlane.processors.removals import FormerTopics, apply_removals
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import LANES, Assignment, Topic

logger = logging.getLogger(__name__)


def prepare(backend: Backend, progress: OnProgress = lambda *_: None) -> None:
    """Safe to repeat, and to run from several processes at once."""
    backend.log.create([Topic(name, lane) for name in backend.databases for lane in LANES])
    if backend.guard:
        apply_removals(backend, backend.guard)
        backend.guard.start()
    _migrate_all(backend, progress)
    for database in backend.databases.values():
        # In this order, so that history which another process has just begun has its status too.
        used = any(end for _, end in backend.log.bounds(Topic(database.name, "outcomes")))
        status = status_of(database)
        new = status is None and not used
        if not new and (status is None or not status.ready):
            raise Refused(
                f"database `{database.name}` has lost its data, or is still being rebuilt; "
                f"run `fairlane replay --into {database.name}`"
            )
        copy_defaults(backend.databases.values(), database)
        if new:
            set_status(database, ready=True, prepared_ms=backend.clock.now_ms())
    restore_directory(backend, backend.databases.values(), {})
    for database in backend.databases.values():
        try:
            reconcile(backend, database)
        except Unavailable as error:  # such as no right to read the log; the services do it too
            logger.warning("database `%s` is not checked against its log: %s", database.name, error)
    if backend.guard:
        # Before the services restart, since they then stop keeping markers for these events.
        FormerTopics(backend).step()


def _migrate_all(backend: Backend, progress: OnProgress) -> None:
    """A database that is down does not leave the others in a format that no service can use."""
    errors = []
    for database in backend.databases.values():
        try:
            migrate(database, progress)
        except Unavailable as error:
            errors.append(error)
    if errors:
        raise errors[0]


def restore_directory(
    backend: Backend, databases: Collection[Database], logged: Mapping[str, Assignment]
) -> None:
    """Fill the metadata's database, if it lacks the assignments, from the log and from homes."""
    metadata = backend.databases[backend.config.metadata_database]
    for database in databases:
        if database is not metadata and (other := status_of(database)) and other.directory:
            set_status(database, directory=False)  # its copy is going stale
    status = status_of(metadata)
    if status and status.directory:
        return
    for database in databases:  # first, so that no erased account is assigned again
        for stamps in all_erasures(database):
            store_erasures(metadata, stamps)
    backend.directory.announce(logged, rebuilding=True)
    for database in databases:
        homes = {home.account: home.at for home in all_homes(database)}
        backend.directory.announce(homes, rebuilding=True)
    set_status(metadata, directory=True)


def status_of(database: Database) -> Status | None:
    return database.engine.read(partial(read_status, database=database.name))


def set_status(database: Database, **changes: object) -> None:
    database.transact(lambda tx: update_status(tx, database.name, **changes))
