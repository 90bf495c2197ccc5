"""Clearing purged items in the background, a page at a time.

One pass over a scope is enough. A purged item is never leased, and is cancelled by whatever else
would move it to a place that the pass has left behind.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from fairlane.dequeue.scheduler.items import entry_of, merge_copies
from fairlane.dequeue.scheduler.purged import covering_purge, load_purges
from fairlane.dequeue.scheduler.queues import Entry
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.records import decode_copy
from fairlane.fdb_layer.timers import PURGE_PAGE, Timer
from fairlane.schemas.records import Copy, FunctionName, Record

# In one round, which holds up other accounts' work while it lasts.
_PAGE_ITEMS = 100
_SCOPES_AT_ONCE = 10
_REST_MS_PER_ITEM = 0.5  # several times what an item takes

_PLACES = (layout.FUNCTIONS, layout.KEY_QUEUES, layout.DEAD)

_Found = list[tuple[bytes, Record]]  # each with its function's id


def clear_purged(state: State, timers: list[Timer]) -> None:
    state.purging = {
        x: y for x, y in state.purging.items() if x[: layout.ACCOUNT_BYTES] in state.accounts
    }
    by_scope = list({timer.subject: timer for timer in timers}.values())
    crowding = Counter(timer.account for timer in by_scope)
    by_scope.sort(key=lambda timer: crowding[timer.account])  # an account with few goes first
    for timer in by_scope[_SCOPES_AT_ONCE:]:
        state.timers.set(*timer)
    nodes = [timer.subject for timer in by_scope[:_SCOPES_AT_ONCE]]
    cursors = state.tx.get_many([layout.PURGES + node for node in nodes])
    found: _Found = []
    unfinished = []
    for node, cursor in zip(nodes, cursors, strict=True):
        if cursor is None:
            continue
        page, following = _next_page(state, node, cursor, max(1, _PAGE_ITEMS // len(nodes)))
        found += page
        if following is None:
            state.tx.clear(layout.PURGES + node)
        else:
            state.tx.set(layout.PURGES + node, following)
            unfinished.append(node)
    _cancel(state, found)
    rest_ms = int(_REST_MS_PER_ITEM * len(found)) if state.grants else 0
    for node in unfinished:
        state.timers.set(PURGE_PAGE, state.now_ms + rest_ms, node)


def is_clearing(tx: Transaction, node: bytes) -> bool:
    """Whether a purge of the scope, or of one within it, has items left to clear."""
    return bool(tx.scan(layout.under(layout.PURGES + node, 1)))


def _next_page(state: State, node: bytes, cursor: bytes, limit: int) -> tuple[_Found, bytes | None]:
    """About `limit` of the scope's items from the key `cursor` on, and where to go on, if so."""
    # Those in memory come first, since they may be filed meanwhile.
    found = [] if cursor else _page_in_memory(state, node, limit)
    if len(found) == limit:
        return found, b""
    wide = node[: layout.FUNCTION_BYTES]  # a key's dead letters lie among its function's
    for space in _PLACES[_PLACES.index(cursor[:1] or _PLACES[0]) :]:
        if space == layout.FUNCTIONS and node != wide:
            continue
        prefix = space + (node if space == layout.KEY_QUEUES else wide)
        span = layout.under(prefix, limit + 1, cursor if cursor.startswith(space) else b"")
        for number, (key, value) in enumerate(state.tx.scan(span)):
            if number == limit or len(found) >= limit:
                return found, key
            if space == layout.DEAD or layout.is_item(key):
                found.append((layout.function_of(key), decode_copy(value).record))
    return found, None


def _page_in_memory(state: State, node: bytes, limit: int) -> _Found:
    """Of the scope's purged items that run or are not filed, and have not been cancelled yet.

    Their list is kept from page to page. A page is short only if a new list has no more.
    """
    found = _take_purged(state, state.purging.get(node, []), limit)
    if len(found) < limit:
        functions = state.account(node[: layout.ACCOUNT_BYTES]).functions.values()
        state.purging[node] = [x.identity for each in functions for x in _entries_under(each, node)]
        found = _take_purged(state, state.purging[node], limit)
    if len(found) < limit:
        del state.purging[node]
    return found


def _take_purged(state: State, identities: list[bytes], limit: int) -> _Found:
    found: _Found = []
    while identities and len(found) < limit:
        identity = identities.pop()
        function = state.functions.get(identity[: layout.FUNCTION_BYTES])
        if function and (entry := entry_of(function, identity)):
            over = entry.record.closes(entry.item)
            if not over and covering_purge(state, function, entry.item):
                found.append((function.id, entry.record))
    return found


def _entries_under(function: Function, node: bytes) -> Iterator[Entry]:
    """Those that run or are not filed."""
    running = (lease.entry for lease in function.leases.values())
    if function.id.startswith(node):
        yield from running
        if function.unfiled:
            yield from (entry for entry in function.waiting.values() if not entry.filed)
    elif queue := function.queues.get(node):
        if queue.running:
            yield from (entry for entry in running if entry.queue == node)
        yield from (x for line in queue.lines.values() for x in line.entries if not x.filed)


def _cancel(state: State, found: _Found) -> None:
    state.load_functions(node for node, _ in found)
    load_purges(state, ((state.functions[node], record.item) for node, record in found))
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    for node, record in found:
        function = state.functions[node]
        if record.item and covering_purge(state, function, record.item):
            copies[function.info.name].append(Copy(Record(record.id)))  # the merge adds the cancel
    merge_copies(state, copies)
