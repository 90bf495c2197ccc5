"""Checks that pointers lead to all filed work, and that indexes name only what exists."""

from msgspec.structs import replace

from fairlane.dequeue.audit.page import Page
from fairlane.dequeue.scheduler.loading import indexed_item
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.homes import decode_home
from fairlane.fdb_layer.layout import function_of, is_item, key_queue_of
from fairlane.fdb_layer.queues import (
    decode_key_pointers,
    key_pointer,
    pointer_key,
    pointer_ms,
    split_key_pointer,
)
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import pack
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# A pointer may be put off to its writer's present, and that clock may be ahead of ours.
_SKEW_MS = 300_000

_Line = tuple[bytes, int]  # a queue and a priority


def check_function_pointers(page: Page, rows: list[Row]) -> None:
    """For the rows of queues. An owner finds a function by its pointer, and its lines by `Info`."""
    firsts = _first_items(page, rows)
    known = page.field((function_of(key) for key in firsts.values()), layout.POINTER)
    pointers = _existing(page, [key for key in known.values() if key])
    for (queue, priority), key in firsts.items():
        node, info = function_of(key), page.info(queue)
        keyed, pointer = info.keyed or queue != node, known[node]
        priorities = tuple(x for x in dict.fromkeys((*info.priorities, priority)) if x)
        right = replace(info, keyed=keyed, priorities=priorities)
        in_time = pointer in pointers and _is_in_time(page, pointer_ms(pointer or b""), key)
        if (right != info or not in_time) and page.mend("no_pointer", node, key):
            if pointer:
                page.tx.clear(pointer)
            shard = page.unit.account(node[: layout.ACCOUNT_BYTES]).known_home.at.shard
            known[node] = pointer = pointer_key(shard, 0, node)
            page.infos[node] = right
            page.tx.set(pointer, pack(info.name))
            page.tx.set(layout.FUNCTIONS + node + layout.POINTER, pointer)
            page.tx.set(layout.FUNCTIONS + node + layout.INFO, pack(right))


def check_key_pointers(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues. A key's limits may have put its pointer off for any time."""
    firsts = _first_items(page, rows)
    known = _key_pointer_times(page, [queue for queue, _ in firsts])
    pointers = _existing(page, [key_pointer(x, *each) for x in known for each in known[x].items()])
    for (queue, priority), key in firsts.items():
        time_ms = known[queue].get(priority, LAST_MS)
        pointer = key_pointer(queue, priority, time_ms)
        in_time = page.info(queue).key_rules or _is_in_time(page, time_ms, key)
        if not (pointer in pointers and in_time) and page.mend("no_child_pointer", queue, key):
            known[queue][priority] = 0
            page.tx.clear(pointer)
            page.tx.set(key_pointer(queue, priority, 0), b"")
            page.tx.set(layout.KEY_QUEUES + queue + layout.POINTER, pack(known[queue]))


def check_stray_functions(page: Page, rows: list[Row]) -> None:
    """For functions' pointers. One that its function does not know would never be cleared."""
    nodes = [key[-layout.FUNCTION_BYTES :] for key, _ in rows]
    known = page.field(nodes, layout.POINTER)
    for (key, _), node in zip(rows, nodes, strict=True):
        _clear_unless(known[node] == key, page, "stray_pointer", node, key)


def check_stray_keys(page: Page, rows: list[Row]) -> None:
    """Likewise for keys' pointers."""
    queues = [split_key_pointer(key)[1] for key, _ in rows]
    known = _key_pointer_times(page, queues)
    for (key, _), queue in zip(rows, queues, strict=True):
        own = [key_pointer(queue, *each) for each in known[queue].items()]
        _clear_unless(key in own, page, "stray_pointer", queue, key)


def check_ordered(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues: an item not filed at its stamp is in the index of order."""
    late = [
        (key, layout.ORDER + key_queue_of(key) + stamp, due)
        for key, _ in page.staying([row for row in rows if is_item(row[0])])
        for stamp, due in [(key[-STAMP_BYTES:], key[2 + layout.KEY_QUEUE_BYTES : -STAMP_BYTES])]
        if due != layout.time(stamp_ms(stamp))
    ]
    found = page.tx.get_many([order for _, order, _ in late])
    for (key, order, due), stored in zip(late, found, strict=True):
        if stored != due and page.mend("wrong_order", function_of(key), key):
            page.tx.set(order, due)


def check_order_index(page: Page, rows: list[Row]) -> None:
    places = [indexed_item(key_queue_of(row[0]), row) for row in rows]
    for (key, _), item in zip(rows, page.tx.get_many(places), strict=True):
        _clear_unless(item is not None, page, "wrong_order", function_of(key), key)


def check_unsettled(page: Page, rows: list[Row]) -> None:
    """For the rows of accounts: the mover finds its work in the index of unsettled ones."""
    homes = [(key, decode_home(value)) for key, value in rows if key[-1:] == layout.INFO]
    entries = [layout.UNSETTLED + key[1:-1] for key, _ in homes]
    for (key, home), entry, found in zip(homes, entries, page.tx.get_many(entries), strict=True):
        if home.unsettled and found is None and page.mend("stalled_move", key[1:-1], key):
            page.tx.set(entry, b"")
            page.tx.add(layout.MOVE_SIGNAL, 1)


def _first_items(page: Page, rows: list[Row]) -> dict[_Line, bytes]:
    """The key of each line's first item in this page."""
    firsts: dict[_Line, bytes] = {}
    for key, _ in page.staying([row for row in rows if is_item(row[0])]):
        end = 1 + layout.SCOPE_BYTES[key[:1]]
        firsts.setdefault((key[1:end], layout.priority_at(key, end + len(layout.ITEMS))), key)
    return firsts


def _is_in_time(page: Page, time_ms: int, item: bytes) -> bool:
    due_ms = layout.time_at(item, len(item) - STAMP_BYTES - layout.TIME_BYTES)
    return time_ms <= max(due_ms, page.unit.now_ms + _SKEW_MS)


def _key_pointer_times(page: Page, queues: list[bytes]) -> dict[bytes, dict[int, int]]:
    stored = page.field(queues, layout.POINTER)
    return {queue: decode_key_pointers(value) if value else {} for queue, value in stored.items()}


def _existing(page: Page, keys: list[bytes]) -> set[bytes]:
    return {x for x, value in zip(keys, page.tx.get_many(keys), strict=True) if value is not None}


def _clear_unless(right: bool, page: Page, code: str, node: bytes, key: bytes) -> None:
    if not right and not page.departed(node) and page.mend(code, node, key):
        page.tx.clear(key)
