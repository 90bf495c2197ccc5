"""Which executors hold leases."""

from itertools import chain
from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.inbox.rows import TAG_BYTES
from fairlane.fdb_layer.queue.grants import decode_grant

_GRANT_ROWS = 200


class Holding(NamedTuple):
    executor: str
    leases: int
    started_ms: int


def holdings(database: Database) -> list[Holding]:
    """One for each grant. Shared ones are read first, since they may be split meanwhile."""
    found = database.view(_shared)
    for _, value in chain.from_iterable(all_rows(database, layout.GRANTS, _GRANT_ROWS)):
        grant = decode_grant(value)
        found.append(Holding(grant.executor, len(grant.leases), grant.started_ms))
    return found


def _shared(unit: UnitOfWork) -> list[Holding]:
    grants = unit.shared_grants
    lists = grants.load_all()
    grants.load(lists, bodies=True)
    return [
        Holding(holder.executor, len(tags) // TAG_BYTES, holder.started_ms)
        for row, tags in lists.items()
        for holder in [grants.holder(row)]
    ]
