"""Samples a database's totals for the charts, and removes reports that have gone stale."""

from contextlib import suppress
from functools import partial

from fairlane.dequeue.views.executors import holdings
from fairlane.dequeue.views.totals import totals_by_shard
from fairlane.dequeue.views.waits import longest_waits
from fairlane.fdb_layer.activity import read_polls, read_reports, read_work
from fairlane.fdb_layer.arrivals import read_unapplied
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.history import Sample, write_sample
from fairlane.processors.backend import Backend
from fairlane.processors.gaps import read_places
from fairlane.processors.lag import lag_records
from fairlane.schemas.errors import Refused, Unavailable

_STALE_MS = 600_000
_REMOVED_AT_ONCE = 5_000


def take_sample(backend: Backend, database: Database) -> None:
    lag = None
    with suppress(Unavailable, Refused):
        lag = sum(lag_records(*read_places(backend, database.name)).values())
    sample = database.view(partial(_read_sample, lag))
    database.transact(partial(write_sample, sample=sample))


def _read_sample(lag: int | None, unit: UnitOfWork) -> Sample:
    shards, (arrivals, _) = totals_by_shard(unit), read_unapplied(unit.tx)
    waits = longest_waits(unit, limit=1).values()
    return Sample(
        unit.now_ms,
        read_work(unit.tx),
        {shard: each.queued for shard, each in shards.items() if each.queued > 0},
        max(0, sum(each.running for each in shards.values())),
        None if lag is None else lag + arrivals,
        max((unit.now_ms - wait.since_ms for wait in waits), default=0),
    )


def remove_stale_reports(database: Database) -> None:
    """An executor that holds a lease is kept, as it may only be too busy to ask."""
    before_ms = database.clock.now_ms() - _STALE_MS
    quiet = {key: x.executor for key, x in read_polls(database).items() if x.asked_ms < before_ms}
    holders = {each.executor for each in holdings(database)} if quiet else set()
    keys = [key for key, executor in quiet.items() if executor not in holders]
    keys += [key for key, report in read_reports(database).items() if report.at_ms < before_ms]

    def remove(tx: Transaction) -> None:
        for key in keys[:_REMOVED_AT_ONCE]:
            tx.clear(key)

    if keys:
        database.transact(remove)
