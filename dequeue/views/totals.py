"""The counters of a database's accounts and shards, and the depth of its own queues."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

from fairlane.fdb_layer import layout, shard_totals
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.held import read_held
from fairlane.fdb_layer.inbox.rows import tag_prefix
from fairlane.fdb_layer.meta import read_cursors
from fairlane.fdb_layer.queue.account import decode_home
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.shard_totals import ShardTotals
from fairlane.schemas.homes import Home
from fairlane.schemas.stamps import Cursors

_DEPTH_ROWS = 1_000
_DEPTH_BYTES = 4_000_000
_OUTBOX_PAGE = 50
_ACCOUNT_ROWS = 10_000


class Totals(NamedTuple):
    queued: int = 0
    dead: int = 0
    running: int = 0
    ended: int = 0
    spent_ms: int = 0

    @classmethod
    def of(cls, fields: dict[bytes, bytes]) -> "Totals":
        """From the scope of an account or a function."""
        backlog = layout.read_counters(fields.get(layout.BACKLOG), 2)
        return cls(*backlog, *layout.read_counters(fields.get(layout.LOAD), 3))

    @classmethod
    def sum(cls, parts: "list[Totals]") -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))


class Depths(NamedTuple):
    held: int
    outbox: int
    cursors: Cursors


def totals_of(unit: UnitOfWork, scope: Scope) -> Totals:
    """Of an account or a function, with its items in shared rows."""
    stored = Totals.of(scope.fields)
    # An account's own counter has its shared leases already.
    shared = unit.shared_grants.count_under(scope.id) if len(scope.id) > layout.ACCOUNT_BYTES else 0
    queued = stored.queued + unit.inbox.count_under(scope.id)
    return stored._replace(queued=queued, running=stored.running + shared)


def account_totals(database: Database) -> Iterator[tuple[Home, Totals]]:
    """One pass over the scopes, of the accounts that have left too."""
    rows = chain.from_iterable(all_rows(database, layout.ACCOUNTS, _ACCOUNT_ROWS))
    in_inbox = database.view(lambda unit: unit.inbox.counts_by_account())
    for prefix, scope in groupby(rows, lambda row: row[0][:-1]):
        fields = {key[-1:]: value for key, value in scope}
        if layout.INFO in fields:
            totals, more = Totals.of(fields), in_inbox[tag_prefix(prefix[len(layout.ACCOUNTS) :])]
            yield decode_home(fields[layout.INFO]), totals._replace(queued=totals.queued + more)


def totals_by_shard(unit: UnitOfWork) -> dict[str, ShardTotals]:
    """Reads no account: only a row for each shard, and the shared rows."""
    packed = Counter(shard_totals.read_all(unit.tx))
    for rows, one in (
        (unit.inbox, ShardTotals(queued=1)),
        (unit.shared_grants, ShardTotals(running=1)),
    ):
        entries = rows.entries_of(list(rows.load_all()))
        for shard, count in Counter(entry.terms.shard for entry in entries).items():
            packed[shard] += count * layout.counters(*one)
    return {shard: ShardTotals.of(each) for shard, each in packed.items()}


def read_depths(unit: UnitOfWork) -> Depths:
    outbox = size = 0
    span = layout.under(layout.OUTBOX, _OUTBOX_PAGE)
    while outbox < _DEPTH_ROWS and size < _DEPTH_BYTES and (rows := unit.tx.scan(span)):
        outbox += len(rows)
        size += sum(len(value) for _, value in rows)
        span = span._replace(begin=layout.after(rows[-1][0]))
    return Depths(len(read_held(unit.tx, b"", _DEPTH_ROWS)), outbox, read_cursors(unit.tx))
