"""Checks that counters match what they count.

Traffic changes a counter and its rows together, so an error found in one read stays the same until
it is repaired. A repair therefore adds the difference, and conflicts only with another repair.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, is_item, key_queue_of
from fairlane.fdb_layer.meta import cursor_rows
from fairlane.fdb_layer.queue import notices
from fairlane.fdb_layer.queue.scope import Scope

_SMALL_ROWS = 32
_COUNT_ROWS = 2_000


class _Counts(NamedTuple):
    backlog: int = 0  # queued and dead, packed as they are stored
    running: int = 0  # of an account only


class Recount(NamedTuple):
    """How far a scope's counters fall short, and what must still hold for that to be added."""

    error: _Counts
    basis: list[bytes | None]


def check_running(page: Page, rows: list[Row]) -> None:
    """For the rows of names: the running counts of functions, and of keys that have leases."""
    page.load_leases(function_of(key) for key, _ in rows)
    for function in _functions(page, rows):
        row, leases = layout.NAMES + function, page.leases(function)
        if leases is None:
            continue
        if len({lease.record.id for lease in leases}) < len(leases):
            page.report("leased_twice", function, row)
        # A function and its keys count a lease only once it has left its shared grant.
        grants = page.unit.shared_grants
        shared = {
            each.record.id for each in grants.entries(grants.listed_under(function), function)
        }
        leases = [lease for lease in leases if lease.record.id not in shared]
        keys = (lease.item.key for lease in leases)
        counts = Counter(layout.key_queue_id(function, key) for key in keys if key is not None)
        _compare_running(page, {function: len(leases)} | counts, row)


def check_keys_running(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues: a key with no lease counts none."""
    loads = [
        row for row in rows if row[0] == layout.scope_prefix(key_queue_of(row[0])) + layout.LOAD
    ]
    busy: dict[bytes, set[bytes]] = {}
    for function, key, _ in page.owned([row for row in loads if any(row[1])]):
        if (leases := page.leases(function.id)) is None:
            continue
        if function.id not in busy:
            busy[function.id] = {layout.key_queue_id(function.id, x.item.key or "") for x in leases}
        if key_queue_of(key) not in busy[function.id]:
            _compare_running(page, {key_queue_of(key): 0}, key)


def _compare_running(page: Page, counts: dict[bytes, int], row: bytes) -> None:
    unit = page.unit
    unit.load_key_queues({node: 0 for node in counts if len(node) == layout.KEY_QUEUE_BYTES})
    for node, count in counts.items():
        queue = unit.key_queue(node) if len(node) == layout.KEY_QUEUE_BYTES else unit.function(node)
        if queue.running != count and page.mend("wrong_running", node, row):
            _add(queue, _Counts(running=count - queue.running))
            queue.stale = queue.released = True


def count_small_functions(page: Page, rows: list[Row]) -> None:
    """For the rows of names. Passes the small functions that are right; the rest are recounted."""
    _count_small(page, _functions(page, rows))


def count_small_accounts(page: Page, rows: list[Row]) -> None:
    nodes = [key[1:-1] for key, _ in rows if key[-1:] == layout.INFO]
    page.unit.load_accounts(nodes)
    _count_small(page, [node for node in nodes if _counted(page.unit, node)])


def _functions(page: Page, rows: list[Row]) -> list[bytes]:
    unit, nodes = page.unit, [function_of(key) for key, _ in rows]
    unit.load_functions(dict.fromkeys(nodes, 0))
    return [node for node in nodes if unit.functions[node].exists and _counted(unit, node)]


def _counted(unit: UnitOfWork, node: bytes) -> bool:
    home = unit.account(node[: layout.ACCOUNT_BYTES]).home
    return home is not None and home.state != "fenced"


def _count_small(page: Page, nodes: list[bytes]) -> None:
    spans = [layout.under(prefix, _SMALL_ROWS) for node in nodes for prefix in _prefixes(node)]
    results = iter(page.tx.scan_many(spans, snapshot=True))
    pages = {node: [next(results) for _ in _prefixes(node)] for node in nodes}
    small = {
        node: [row for rows in parts for row in rows]
        for node, parts in pages.items()
        if all(len(rows) < _SMALL_ROWS for rows in parts)
    }
    named = (key for rows in small.values() for key, _ in rows if key.startswith(layout.NAMES))
    page.unit.load_functions({function_of(key): 0 for key in named})
    page.to_recount += [
        node
        for node in nodes
        if node not in small or _count(page.unit, small[node]) != _stored(_scope(page.unit, node))
    ]


def recount(database: Database, node: bytes) -> Recount | None:
    """Count a function's items, or add up an account's functions.

    What one transaction cannot read is read in several, which proves something only if nothing
    changed between them. Gives None if it did.
    """
    todo = [(prefix, b"") for prefix in _prefixes(node)]
    total, first = _Counts(), None
    while True:
        counts, todo, stored, basis, fingerprint = database.view(partial(_step, node, todo))
        first = first or fingerprint
        if fingerprint != first:
            return None
        total = _Counts(total.backlog + counts.backlog, total.running + counts.running)
        if not todo:
            error = _Counts(total.backlog - stored.backlog, total.running - stored.running)
            return Recount(error, basis)


def _step(
    node: bytes, todo: list[tuple[bytes, bytes]], unit: UnitOfWork
) -> tuple[_Counts, list[tuple[bytes, bytes]], _Counts, list[bytes | None], object]:
    rows: list[Row] = []
    while todo and len(rows) < _COUNT_ROWS:
        (prefix, begin), *todo = todo
        rows += unit.tx.scan(layout.under(prefix, _COUNT_ROWS - len(rows), begin), snapshot=True)
        if len(rows) == _COUNT_ROWS:
            todo = [(prefix, layout.after(rows[-1][0])), *todo]
    scope, basis = _scope(unit, node), _basis(unit, node)
    counts, todo = (_count(unit, rows), todo) if _counted(unit, node) else (_stored(scope), [])
    return counts, todo, _stored(scope), basis, (basis, _fingerprint(unit, scope))


def _fingerprint(unit: UnitOfWork, scope: Scope) -> object:
    """Changes whenever the scope's items do, even if an enqueue and a cancel keep the counts equal.

    Leases change the scope. Events file a new pointer, or where there is none, move a cursor or
    leave the holding area.
    """
    filed = unit.functions[scope.id].filed if scope.id in unit.functions else []
    held = unit.tx.scan(layout.under(layout.HELD + scope.id, 1), snapshot=True)
    return scope.fields, filed or cursor_rows(unit.tx), held


def correct(database: Database, node: bytes, found: Recount) -> bool:
    """Whether the counters were repaired; not if a move or another repair came between."""
    mark = database.rng.randbytes(8)

    def add(unit: UnitOfWork) -> bool:
        basis = _basis(unit, node)
        if basis != found.basis:
            return basis[0] == mark
        unit.tx.set(layout.REPAIR, mark)
        _add(_scope(unit, node), found.error)
        if found.error.running:
            unit.tx.add(layout.NOTICES, notices.freed(node), notices.WIDTH)
            unit.wake_scanners = True
        return True

    return database.change(add)


def _add(scope: Scope, error: _Counts) -> None:
    if error.backlog:
        scope.tx.add(scope.prefix + layout.BACKLOG, error.backlog, 16)
    if error.running:
        width = 8 if len(scope.id) == layout.KEY_QUEUE_BYTES else 24
        scope.tx.add(scope.prefix + layout.LOAD, error.running, width)
        scope.running += error.running


def _basis(unit: UnitOfWork, node: bytes) -> list[bytes | None]:
    return unit.tx.get_many(
        [layout.REPAIR, layout.scope_prefix(node[: layout.ACCOUNT_BYTES]) + layout.INFO]
    )


def _scope(unit: UnitOfWork, node: bytes) -> Scope:
    return unit.account(node) if len(node) == layout.ACCOUNT_BYTES else unit.function(node)


def _prefixes(node: bytes) -> list[bytes]:
    if len(node) == layout.ACCOUNT_BYTES:
        return [layout.NAMES + node]
    return [layout.scope_prefix(node) + layout.ITEMS, layout.KEY_QUEUES + node, layout.DEAD + node]


def _stored(scope: Scope) -> _Counts:
    backlog = int.from_bytes(scope.fields.get(layout.BACKLOG, b""), "little", signed=True)
    return _Counts(backlog, scope.running if len(scope.id) == layout.ACCOUNT_BYTES else 0)


def _count(unit: UnitOfWork, rows: Sequence[Row]) -> _Counts:
    if rows and rows[0][0].startswith(layout.NAMES):
        nodes = [function_of(key) for key, _ in rows]
        unit.load_functions(dict.fromkeys(nodes, 0))
        functions = [unit.functions[node] for node in nodes]
        return _Counts(
            sum(_stored(each).backlog for each in functions),
            sum(each.running + unit.shared_grants.count_under(each.id) for each in functions),
        )
    dead = sum(key.startswith(layout.DEAD) for key, _ in rows)
    queued = sum(not key.startswith(layout.DEAD) and is_item(key) for key, _ in rows)
    return _Counts(layout.counters(queued, dead))
