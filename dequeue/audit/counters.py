"""Checks that counters match what they count: a function's items, an account's functions, and a
shard's accounts.

Traffic changes a counter and its rows together, so an error found in one read stays the same until
it is repaired. A repair therefore adds the difference, and conflicts only with another repair.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fairlane.dequeue.audit.page import Page, begin_repair
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, is_item

SHARDS = b""  # in place of an account or a function: all shards' totals

_SMALL_ROWS = 32
_COUNT_ROWS = 2_000
_MOST_SHARDS = 100_000

_Sums = Counter[bytes]  # by the key of a row of counters, what it should hold, packed as it is
_Todo = list[tuple[bytes, bytes]]  # prefixes, each with where its reading goes on


class Recount(NamedTuple):
    errors: dict[bytes, int]  # how far each wrong row of counters falls short
    basis: list[bytes | None]  # what must still hold for that to be added
    whole: bool  # False if some counters changed meanwhile, and were not judged


def count_functions(page: Page, rows: list[Row]) -> None:
    """For the rows of names."""
    _count_small(page, [function_of(key) for key, _ in rows])


def count_accounts(page: Page, rows: list[Row]) -> None:
    _count_small(page, [key[1:-1] for key, _ in rows if key[-1:] == layout.INFO])


def _count_small(page: Page, nodes: list[bytes]) -> None:
    """Passes the small ones that are right. The rest are recounted."""
    spans = [layout.under(prefix, _SMALL_ROWS) for node in nodes for prefix in _prefixes(node)]
    results = iter(page.tx.scan_many(spans, snapshot=True))
    pages = {node: [next(results) for _ in _prefixes(node)] for node in nodes}
    small = {node for node, parts in pages.items() if all(len(x) < _SMALL_ROWS for x in parts)}
    sums = _count(page.unit, [row for node in small for rows in pages[node] for row in rows])
    page.to_recount += [
        node
        for node, value in page.field(nodes, layout.BACKLOG).items()
        if node not in small or _error(_backlog(node), sums, value)
    ]


def recount(database: Database, node: bytes) -> Recount:
    """What one transaction cannot read is read in several.

    That proves something only if nothing changed between them. So each row of counters also
    counts its own changes: an enqueue and a cancel would leave the rest of it as it was.
    """
    todo = [(prefix, b"") for prefix in _prefixes(node)]
    sums, todo, first, basis = database.view(partial(_step, node, todo))
    last = first
    while todo and (last == first or node == SHARDS):
        more, todo, last, _ = database.view(partial(_step, node, todo))
        sums.update(more)
    quiet = [key for key in {*sums, *first} if first.get(key) == last.get(key)]
    errors = {key: error for key in quiet if (error := _error(key, sums, first.get(key)))}
    return Recount(errors, basis, first == last)


def correct(database: Database, node: bytes, found: Recount) -> bool:
    """Whether the counters were repaired; not if a move or another repair came between."""
    mark = database.rng.randbytes(8)

    def add(unit: UnitOfWork) -> bool:
        basis = _basis(unit, node)
        if basis != found.basis:
            return basis[0] == mark
        begin_repair(unit, mark)
        for key, error in found.errors.items():
            unit.tx.add(key, error, _width(key) + 8)
        return True

    return database.change(add)


def _step(
    node: bytes, todo: _Todo, unit: UnitOfWork
) -> tuple[_Sums, _Todo, dict[bytes, bytes], list[bytes | None]]:
    rows: list[Row] = []
    while todo and len(rows) < _COUNT_ROWS:
        (prefix, begin), *todo = todo
        rows += unit.tx.scan(layout.under(prefix, _COUNT_ROWS - len(rows), begin), snapshot=True)
        if len(rows) == _COUNT_ROWS:
            todo = [(prefix, layout.after(rows[-1][0])), *todo]
    counters = layout.under(_backlog(node) if node else layout.SHARD_TOTALS, _MOST_SHARDS)
    return _count(unit, rows), todo, dict(unit.tx.scan(counters)), _basis(unit, node)


def _count(unit: UnitOfWork, rows: Sequence[Row]) -> _Sums:
    """Add each row to the counters that count it."""
    sums = _Sums()
    names = [function_of(key) for key, _ in rows if key.startswith(layout.NAMES)]
    for node, value in zip(names, unit.tx.get_many(list(map(_backlog, names))), strict=True):
        sums[_backlog(node[: layout.ACCOUNT_BYTES])] += _packed(value, 16)
    homes = [key[1:-1] for key, _ in rows if key[:1] + key[-1:] == layout.ACCOUNTS + layout.INFO]
    unit.load_accounts(homes)
    for account in map(unit.account, homes):
        if booked := account.fields.get(layout.BOOKED):
            sums[layout.SHARD_TOTALS + booked] += _packed(account.fields.get(layout.BACKLOG), 16)
        if not (home := account.known_home).departed:
            sums[layout.SHARD_TOTALS + home.at.shard.encode()] += layout.counters(0, 0, 1)
    for key, _ in rows:
        if key.startswith(layout.DEAD):
            sums[_backlog(function_of(key))] += layout.counters(0, 1)
        elif key.startswith((layout.FUNCTIONS, layout.KEY_QUEUES)) and is_item(key):
            sums[_backlog(function_of(key))] += 1
    return sums


def _prefixes(node: bytes) -> list[bytes]:
    if node == SHARDS:
        return [layout.ACCOUNTS]
    if len(node) == layout.ACCOUNT_BYTES:
        return [layout.NAMES + node]
    return [layout.scope_prefix(node) + layout.ITEMS, layout.KEY_QUEUES + node, layout.DEAD + node]


def _basis(unit: UnitOfWork, node: bytes) -> list[bytes | None]:
    home = layout.ACCOUNTS + node[: layout.ACCOUNT_BYTES] + layout.INFO
    return unit.tx.get_many([layout.REPAIR, home])


def _backlog(node: bytes) -> bytes:
    return layout.scope_prefix(node) + layout.BACKLOG


def _width(key: bytes) -> int:
    """Of a row of counters, without the count of its changes."""
    return 24 if key.startswith(layout.SHARD_TOTALS) else 16


def _packed(value: bytes | None, width: int) -> int:
    return int.from_bytes((value or b"")[:width], "little", signed=True)


def _error(key: bytes, sums: _Sums, value: bytes | None) -> int:
    return sums[key] - _packed(value, _width(key))
