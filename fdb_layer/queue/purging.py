"""Clearing purged items in the background, a page at a time.

One pass over a scope is enough. A purged item is never leased, and is cancelled by whatever else
would move it to a place that the pass has left behind.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.queue.grants import decode_grant
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import merge_copies
from fairlane.fdb_layer.queue.purged import covering_purge, load_purges
from fairlane.fdb_layer.timers import PURGE_PAGE, Timer
from fairlane.schemas.records import Copy, FunctionName, Record

# In one transaction, which holds up other accounts' work while it lasts.
_PAGE_ITEMS = 100
_SCOPES_AT_ONCE = 10
_PAGE_GRANTS = 20
_REST_TO_WORK = 5  # the work that is timed leaves out the commit, which takes about as long

# Shared rows come before the queues and grants that their items are filed in.
_PLACES = (
    layout.INBOX,
    layout.FUNCTIONS,
    layout.KEY_QUEUES,
    layout.DEAD,
    layout.SHARED_GRANTS,
    layout.GRANTS,
)

_Found = list[tuple[bytes, Record]]  # each with its function's id


def clear_purged(unit: UnitOfWork, timers: list[Timer]) -> None:
    by_scope = list({timer.subject: timer for timer in timers}.values())
    crowding = Counter(timer.account for timer in by_scope)
    by_scope.sort(key=lambda timer: crowding[timer.account])  # an account with few goes first
    for timer in by_scope[_SCOPES_AT_ONCE:]:
        unit.timers.set(*timer)
    nodes = [timer.subject for timer in by_scope[:_SCOPES_AT_ONCE]]
    cursors = unit.tx.get_many([layout.PURGES + node for node in nodes])
    found: _Found = []
    unfinished = []
    for node, cursor in zip(nodes, cursors, strict=True):
        if cursor is None:
            continue
        page, following = _next_page(unit, node, cursor, max(1, _PAGE_ITEMS // len(nodes)))
        found += page
        if following is None:
            unit.tx.clear(layout.PURGES + node)
        else:
            unit.tx.set(layout.PURGES + node, following)
            unfinished.append(node)
    _cancel(unit, found)
    now_ms = unit.database.clock.now_ms()
    for node in unfinished:
        unit.timers.set(PURGE_PAGE, now_ms + _REST_TO_WORK * (now_ms - unit.now_ms), node)


def is_clearing(unit: UnitOfWork, node: bytes) -> bool:
    """Whether a purge of the scope, or of one within it, has items left to clear."""
    return bool(unit.tx.scan(layout.under(layout.PURGES + node, 1)))


def _next_page(
    unit: UnitOfWork, node: bytes, cursor: bytes, limit: int
) -> tuple[_Found, bytes | None]:
    """About `limit` of the scope's items from the key `cursor` on, and where to go on, if so."""
    found: _Found = []
    for space in _PLACES[_PLACES.index(cursor[:1] or _PLACES[0]) :]:
        begin = cursor if cursor.startswith(space) else b""
        for key, records in _rows(unit, space, node, begin, limit):
            if records is None or len(found) >= limit:
                return found, key
            found += records
    return found, None


def _rows(
    unit: UnitOfWork, space: bytes, node: bytes, begin: bytes, limit: int
) -> Iterator[tuple[bytes, _Found | None]]:
    """Each row's key and items. A row with None is where the read stopped."""
    wide = node[: layout.FUNCTION_BYTES]  # a key's items lie among its function's in most spaces
    if space in (layout.INBOX, layout.SHARED_GRANTS):
        shared = unit.inbox if space == layout.INBOX else unit.shared_grants
        listed = sorted(each for each in shared.listed_under(wide) if space + each.row >= begin)
        for count, (row, own) in enumerate(groupby(listed, lambda each: each.row)):
            entries = shared.entries(own, wide) if count < _PAGE_GRANTS else None
            yield (
                space + row,
                None if entries is None else [(x.function, x.record) for x in entries],
            )
    elif space != layout.FUNCTIONS or node == wide:
        prefix = space + (node if space == layout.KEY_QUEUES else wide)
        span = layout.under(prefix, 1 + (_PAGE_GRANTS if space == layout.GRANTS else limit), begin)
        for count, row in enumerate(unit.tx.scan(span, snapshot=True), 1):
            yield row[0], _items_in(row) if count < span.limit else None


def _items_in(row: Row) -> _Found:
    key, value = row
    if key.startswith(layout.GRANTS):
        records = [lease.record for lease in decode_grant(value).leases.values()]
    elif key.startswith(layout.DEAD) or layout.is_item(key):
        records = [decode_copy(value).record]
    else:
        records = []
    return [(layout.function_of(key), record) for record in records]


def _cancel(unit: UnitOfWork, found: _Found) -> None:
    unit.load_functions({node: 0 for node, _ in found})
    load_purges(unit, ((unit.functions[node], record.item) for node, record in found))
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    for node, record in found:
        function = unit.functions[node]
        if record.item and covering_purge(unit, function, record.item):
            copies[function.info.name].append(Copy(Record(record.id)))  # the merge adds the cancel
    merge_copies(unit, copies)
