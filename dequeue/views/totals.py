"""The counters of a database's accounts and shards, and the depth of its own queues."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from msgspec import DecodeError

from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.owners import is_owned
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_unapplied
from fairlane.fdb_layer.aside import Fault, read_faults
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.engines.seam import Span
from fairlane.fdb_layer.held import read_held
from fairlane.fdb_layer.homes import decode_home
from fairlane.fdb_layer.meta import read_cursors
from fairlane.fdb_layer.shard_totals import ShardTotals, read_shard_totals
from fairlane.fdb_layer.usage.reading import Read, recent_cells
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
    def of(
        cls, backlog: bytes | None, usage: bytes | None, recent: int, pending: int, running: int
    ) -> "Totals":
        """From the counters of an account or a function, what they lack, and the rosters."""
        filed, dead = layout.read_counters(backlog, 2)
        used = int.from_bytes(usage or b"", "little") + recent
        return cls(
            filed + pending, dead, running, *layout.read_counters(used.to_bytes(16, "little"), 2)
        )

    @classmethod
    def sum(cls, parts: "list[Totals]") -> "Totals":
        return cls(*map(sum, zip(*parts, strict=True)))


class ShardCounts(NamedTuple):
    queued: int = 0
    dead: int = 0
    running: int = 0
    accounts: int = 0


class Depths(NamedTuple):
    held: int
    outbox: int
    cursors: Cursors
    owned: bool
    arrivals: int  # transactions that wait for the owner
    arrivals_ms: int | None  # since when
    faults: list[Fault]  # of the accounts that are set aside


def totals_of(unit: UnitOfWork, nodes: Sequence[bytes]) -> dict[bytes, Totals]:
    """Of accounts or functions."""
    look = look_at(unit)
    keys = [layout.scope_prefix(x) + y for x in nodes for y in (layout.BACKLOG, layout.USAGE)]
    values = unit.tx.get_many(keys, snapshot=True)
    look.load_accounts(accounts := {node[: layout.ACCOUNT_BYTES] for node in nodes})
    names = {home.account for each in accounts if (home := look.account(each).home)}
    recent = _recent_usage(lambda work: work(unit.tx), names) if names else Counter[bytes]()
    pending, running = look.pending_roll.count, look.lease_roll.count
    return {
        node: Totals.of(backlog, usage, recent[node], pending(node), running(node))
        for node, backlog, usage in zip(nodes, values[::2], values[1::2], strict=True)
    }


def account_totals(database: Database) -> Iterator[tuple[Home, Totals]]:
    """One pass over the scopes, of the accounts that have left too."""
    rows = chain.from_iterable(all_rows(database, layout.ACCOUNTS, _ACCOUNT_ROWS))
    pending, running = database.view(_in_rosters)
    recent = _recent_usage(database.engine.read, None)
    for node, scope in groupby(rows, lambda row: row[0][1:-1]):
        fields = {key[-1:]: value for key, value in scope}
        if layout.INFO in fields:
            counters = fields.get(layout.BACKLOG), fields.get(layout.USAGE)
            yield (
                decode_home(fields[layout.INFO]),
                Totals.of(*counters, recent[node], pending[node], running[node]),
            )


def active_totals(unit: UnitOfWork, most: int) -> list[tuple[Home, Totals]] | None:
    """Of the accounts with items that wait or run, without their usage. None if there are many."""
    pending, running = _in_rosters(unit)
    # An account that is moving or being replayed may have filed items with no pointer.
    spans = [layout.under(space, most + 1) for space in (layout.POINTERS, layout.UNSETTLED)]
    pointers, unsettled = unit.tx.scan_many(spans, snapshot=True)
    filed = (key[-layout.FUNCTION_BYTES :][: layout.ACCOUNT_BYTES] for key, _ in pointers)
    nodes = list({*pending, *running, *filed, *(key[1:] for key, _ in unsettled)})
    if max(len(nodes), len(pointers)) > most:
        return None
    return _totals_without_usage(unit, nodes)


def dead_totals(unit: UnitOfWork, most: int) -> list[tuple[Home, Totals]] | None:
    """Likewise, of those with dead letters. It reads one of each, in several lines at once."""
    bounds = [*(layout.DEAD + bytes([x]) for x in range(0, 256, 8)), layout.end_of(layout.DEAD)]
    spans, nodes = [Span(begin, end, 1) for begin, end in pairwise(bounds)], list[bytes]()
    while spans:
        firsts, spans = zip(spans, unit.tx.scan_many(spans, snapshot=True), strict=True), []
        for span, key in ((span, rows[0][0]) for span, rows in firsts if rows):
            nodes.append(key[1 : 1 + layout.ACCOUNT_BYTES])
            if (begin := layout.end_of(layout.DEAD + nodes[-1])) < span.end:
                spans.append(span._replace(begin=begin))
        if len(nodes) > most:
            return None
    return _totals_without_usage(unit, nodes)


def _totals_without_usage(unit: UnitOfWork, nodes: list[bytes]) -> list[tuple[Home, Totals]]:
    pending, running = _in_rosters(unit)
    keys = [layout.ACCOUNTS + x + y for x in nodes for y in (layout.INFO, layout.BACKLOG)]
    values = unit.tx.get_many(keys, snapshot=True)
    return [
        (decode_home(home), Totals.of(backlog, None, 0, pending[node], running[node]))
        for node, home, backlog in zip(nodes, values[::2], values[1::2], strict=True)
        if home
    ]


def totals_by_shard(unit: UnitOfWork) -> dict[str, ShardCounts]:
    """Reads a row for each shard, and the homes of only those accounts that are in a roster."""
    stored, (pending, running) = read_shard_totals(unit.tx), _in_rosters(unit)
    nodes = list(pending | running)
    values = unit.tx.get_many([layout.ACCOUNTS + x + layout.INFO for x in nodes], snapshot=True)
    unfiled, leased = Counter[str](), Counter[str]()
    for node, value in zip(nodes, values, strict=True):
        with suppress(DecodeError):  # that account is set aside, which is reported
            if value and not (home := decode_home(value)).vacated:
                unfiled[home.at.shard] += pending[node]
                leased[home.at.shard] += running[node]
    return {
        shard: ShardCounts(filed + unfiled[shard], dead, leased[shard], accounts)
        for shard in (*stored, *unfiled)
        for filed, dead, accounts in [stored.get(shard, ShardTotals())]
    }


def _recent_usage(read: Read, accounts: set[str] | None) -> Counter[bytes]:
    """By account and by function, what their counters get once it is in the ledger."""
    found = Counter[bytes]()
    for cell, counts in recent_cells(read, accounts)[0].items():
        function = layout.function_id(cell.name)
        for node in (function, function[: layout.ACCOUNT_BYTES]):
            found[node] += layout.counters(counts.runs, counts.held_ms)
    return found


def _in_rosters(unit: UnitOfWork) -> tuple[Counter[bytes], Counter[bytes]]:
    """By account: how many are pending, and how many run."""
    look = look_at(unit)
    return look.pending_roll.by_account(), look.lease_roll.by_account()


def read_depths(unit: UnitOfWork) -> Depths:
    outbox = size = 0
    span = layout.under(layout.OUTBOX, _OUTBOX_PAGE)
    while outbox < _DEPTH_ROWS and size < _DEPTH_BYTES and (rows := unit.tx.scan(span)):
        outbox += len(rows)
        size += sum(len(value) for _, value in rows)
        span = span._replace(begin=layout.after(rows[-1][0]))
    held = len(read_held(unit.tx, b"", _DEPTH_ROWS))
    cursors, faults = read_cursors(unit.tx), list(read_faults(unit.tx).values())
    return Depths(held, outbox, cursors, is_owned(unit), *read_unapplied(unit.tx), faults)
