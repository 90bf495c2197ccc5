"""Which executors hold leases."""

from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.rosters import read_rosters


class Holding(NamedTuple):
    executor: str
    leases: int
    started_ms: int


def holdings(database: Database) -> list[Holding]:
    """One for each grant."""
    grants = database.engine.read(lambda tx: read_rosters(tx, layout.LEASES))
    return [Holding(x.holder.executor, x.left, x.holder.started_ms) for x in grants if x.holder]
