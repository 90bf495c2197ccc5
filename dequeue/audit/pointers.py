"""Checks that pointers lead to all waiting work, and that indexes name only what exists."""

from collections.abc import Callable, Sequence

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, is_item, key_queue_of
from fairlane.fdb_layer.queue.account import decode_home
from fairlane.fdb_layer.queue.function import Function, decode_pointer
from fairlane.fdb_layer.queue.item_queue import Queue
from fairlane.fdb_layer.queue.key_queue import decode_child
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# No pointer is filed in its writer's past, and that clock may be ahead of ours.
_SKEW_MS = 300_000


def check_functions(page: Page, rows: list[Row]) -> None:
    """For the rows of names."""
    page.unit.load_functions({function_of(key): 0 for key, _ in rows})
    functions = [
        function
        for key, _ in rows
        if (function := page.unit.functions[function_of(key)]).exists
        and (home := function.account.home)
        and not (function.draining or function.blocked or _awaits_review(page, function))
        and not (home.unsettled and function.info.shard != home.at.shard)
    ]
    spans = [span for function in functions for span in function.first_children(1)]
    children = iter(page.tx.scan_many(spans, snapshot=True))
    pointers = _pointers(page, functions)
    for function in functions:
        child = [row for _ in function.fronts for row in next(children)]
        wakes = [function.due_of(first)] if (first := function.first()) else []
        if function.serves_keys:
            wakes += [_child_ms(key) for key, _ in child]
            wakes += [] if function.info.review is None else [function.now_ms]
        prefix = layout.shard_prefix(function.account.known_home.at.shard)
        times = [
            (layout.time_at(key, len(prefix)), decode_pointer(value).oldest_ms)
            for key, value in pointers(function)
            if key.startswith(prefix)
        ]
        if wakes and not _covers(function, times, min(wakes)):
            function.stale |= page.mend("no_pointer", function.id, layout.NAMES + function.id)


def check_key_queues(page: Page, rows: list[Row]) -> None:
    firsts = {key_queue_of(key): (key, value) for key, value in reversed(rows) if is_item(key)}
    owned = page.owned(list(firsts.values()))
    page.unit.load_key_queues({key_queue_of(key): 0 for _, key, _ in owned})
    key_queues = [page.unit.key_queue(key_queue_of(key)) for _, key, _ in owned]
    pointers = _pointers(page, key_queues)
    for (function, key, _), key_queue in zip(owned, key_queues, strict=True):
        review = function.info.review
        if (
            function.account.known_home.departed
            or (review is not None and key_queue.prefix >= review)
            or key_queue.blocked
            or _awaits_review(page, function)
        ):
            continue
        for priority, head in key_queue.heads().items():
            times = [
                (_child_ms(at), decode_child(value).oldest_ms)
                for at, value in pointers(key_queue)
                if layout.priority_at(at, len(layout.CHILDREN + function.id)) == priority
            ]
            if not (function.info.keyed and _covers(key_queue, times, key_queue.due_of(head))):
                key_queue.stale |= page.mend("no_child_pointer", function.id, key)
                break


def _awaits_review(page: Page, function: Function) -> bool:
    """Whether a change of the defaults, or of its account's tier, has yet to reach it."""
    if not function.behind_defaults:
        return False
    if not function.queued:
        return True  # the review passes over it, and its next item brings it up to date
    reviewing = page.tx.get(layout.DEFAULTS_REVIEW, snapshot=True) is not None
    return reviewing or function.account.known_home.unsettled


def _child_ms(key: bytes) -> int:
    return layout.split_child(key)[0]


def _pointers(page: Page, queues: Sequence[Queue]) -> Callable[[Queue], list[Row]]:
    keys = [key for queue in queues for _, key in queue.filed]
    values = dict(zip(keys, page.tx.get_many(keys, snapshot=True), strict=True))
    return lambda queue: [(key, value) for _, key in queue.filed if (value := values[key])]


def _covers(queue: Queue, times: list[tuple[int, int]], wake_ms: int) -> bool:
    """Whether a pointer, given as when it is due and the oldest work it saw, comes in time."""
    start_ms = max(wake_ms, queue.next_start_ms(), queue.now_ms)
    return any(
        due_ms <= start_ms + (_SKEW_MS if oldest_ms <= start_ms else 0)
        for due_ms, oldest_ms in times
    )


def check_strays(page: Page, rows: list[Row]) -> None:
    """For pointers and child pointers. One that its queue does not know would never be cleared."""
    parts = [_queue_and_nonce(key) for key, _ in rows]
    backs = page.tx.get_many(
        [layout.scope_prefix(node) + layout.FILED + nonce for node, nonce in parts]
    )
    for (key, _), (node, _), back in zip(rows, parts, backs, strict=True):
        if back != key and not page.departed(node) and page.mend("stray_pointer", node, key):
            page.tx.clear(key)


def _queue_and_nonce(pointer: bytes) -> tuple[bytes, bytes]:
    if pointer.startswith(layout.CHILDREN):
        return layout.split_child(pointer)[1:]
    rest = pointer.partition(b"\0")[2][layout.TIME_BYTES :]
    return rest[: layout.FUNCTION_BYTES], rest[layout.FUNCTION_BYTES :]


def check_ordered(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues: an item not filed at its stamp is in the index of order."""
    late = [
        (key, layout.ORDER + key_queue_of(key) + stamp, due)
        for _, key, _ in page.owned([row for row in rows if is_item(row[0])])
        for stamp, due in [(key[-STAMP_BYTES:], key[2 + layout.KEY_QUEUE_BYTES : -STAMP_BYTES])]
        if due != layout.time(stamp_ms(stamp))
    ]
    found = page.tx.get_many([order for _, order, _ in late])
    for (key, order, due), stored in zip(late, found, strict=True):
        if stored != due and page.mend("wrong_order", function_of(key), key):
            page.tx.set(order, due)


def check_order_index(page: Page, rows: list[Row]) -> None:
    places = [
        layout.scope_prefix(key_queue_of(key)) + layout.ITEMS + due + key[-STAMP_BYTES:]
        for key, due in rows
    ]
    for (key, _), item in zip(rows, page.tx.get_many(places), strict=True):
        node = function_of(key)
        if item is None and not page.departed(node) and page.mend("wrong_order", node, key):
            page.tx.clear(key)


def check_unsettled(page: Page, rows: list[Row]) -> None:
    """For the rows of accounts: the mover finds its work in the index of unsettled ones."""
    homes = [(key, decode_home(value)) for key, value in rows if key[-1:] == layout.INFO]
    entries = [layout.UNSETTLED + key[1:-1] for key, _ in homes]
    for (key, home), entry, found in zip(homes, entries, page.tx.get_many(entries), strict=True):
        if home.unsettled and found is None and page.mend("stalled_move", key[1:-1], key):
            page.tx.set(entry, b"")
            page.tx.add(layout.MOVE_SIGNAL, 1)
