"""Reading filed work into memory as its turn comes near: a function's keys, then their items."""

from collections.abc import Iterable
from itertools import islice

from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State, key_position
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.queues import key_pointers, split_key_pointer
from fairlane.schemas.stamps import STAMP_BYTES

_LEAST_KEYS = 32
_MOST_KEYS = 1_000
_NEWEST_KEYS = 4
_LEAST_ITEMS = 4
_FUNCTION_ITEMS = 2_000  # about how many a function reads ahead, over all its queues
_DRY_QUEUES = 200
_REVIEW_ROWS = 400


def find_due_keys(state: State, wanted: Iterable[tuple[Function, int]]) -> None:
    """Read at least so many more of each function's keys that have come due."""
    lines = [
        (function, priority, min(_MOST_KEYS, max(_LEAST_KEYS, count)))
        for function, count in wanted
        if function.unread and function.unread_ms() <= state.now_ms
        for priority, position in function.unread.items()
        if layout.time_at(position, 0) <= state.now_ms
    ]
    spans = [
        key_pointers(x.id, priority, x.unread.pop(priority), n + 1) for x, priority, n in lines
    ]
    found, newest = [], []
    for (function, priority, count), rows in zip(lines, state.tx.scan_many(spans), strict=True):
        state.touched_functions[function] = None
        for number, (key, _) in enumerate(rows):
            time_ms, queue = split_key_pointer(key)
            if number == count or time_ms > state.now_ms:
                function.unread[priority] = key_position(key)
                if time_ms <= state.now_ms:
                    end = key_pointers(
                        function.id, priority, layout.time(state.now_ms + 1), 1
                    ).begin
                    newest.append(Span(key, end, _NEWEST_KEYS, reverse=True))
                break
            found.append(queue)
    for rows in state.tx.scan_many(newest):  # a crowd must not hide these
        found += [split_key_pointer(key)[1] for key, _ in reversed(rows)]
    state.load_queues(found)


def is_dry(queue: Queue) -> bool:
    """Whether the next item of a queue that is ready has yet to be read."""
    line = queue.lines.get(queue.priority)
    return line is not None and line.more is not None and not line.loaded()


def read_ahead(state: State, wanted: Iterable[tuple[Function, int]]) -> None:
    """Give these functions' ready queues enough items for so many leases, in one round trip."""
    lines: list[tuple[Queue, int, int]] = []
    for function, count in wanted:
        queues = function.ready
        most = max(_LEAST_ITEMS, _FUNCTION_ITEMS // max(1, len(queues)))
        each = -(-count // max(1, len(queues)))
        short = (
            (queue, queue.priority, max(needed, min(most, 2 * line.depth + _LEAST_ITEMS)))
            for queue in queues
            for needed in [each if queue.keyed else count]  # keys often run out
            if (line := queue.lines.get(queue.priority))
            and line.more is not None
            and line.loaded() < needed
        )
        lines += islice(short, _DRY_QUEUES)
    state.read_lines(lines)


def load_oldest(state: State, queues: Iterable[Queue]) -> None:
    """Read what `Queue.oldest` needs."""
    queues = [queue for queue in queues if queue.partly_read]
    while short := [
        (queue, 0, min(_LEAST_KEYS, 2 * line.depth + _LEAST_ITEMS) + line.loaded())
        for queue in queues
        if (line := queue.lines.get(0))
        and line.more is not None
        and len(line.first_two(line.loaded())) < 2
    ]:
        state.read_lines(short)
    unknown = [queue for queue in queues if not queue.oldest_known]
    pages = state.tx.scan_many([layout.under(layout.ORDER + queue.id, 1) for queue in unknown])
    places = {
        x: indexed_item(x.id, rows[0]) for x, rows in zip(unknown, pages, strict=True) if rows
    }
    for queue, value in zip(places, state.tx.get_many(list(places.values())), strict=True):
        if value:
            state.take_filed(queue, value)
    for queue in unknown:
        queue.oldest_known = True


def indexed_item(queue: bytes, row: Row) -> bytes:
    """The key of the item that a row of the index of order stands for."""
    return layout.scope_prefix(queue) + layout.ITEMS + row[1] + row[0][-STAMP_BYTES:]


def review_keys(state: State) -> None:
    """Read a page of a function's keys, whose pointers were put off by limits that have changed."""
    for function, begin in list(islice(state.reviews.items(), 1)):
        del state.reviews[function]
        rows = state.tx.scan(layout.under(layout.KEY_QUEUES + function.id, _REVIEW_ROWS, begin))
        nodes = [layout.key_queue_of(key) for key, _ in rows]
        state.load_queues(nodes)
        if len(rows) == _REVIEW_ROWS:
            state.reviews[function] = layout.end_of(layout.scope_prefix(nodes[-1]))
        elif function.info.key_rules:
            function.update(state.tx, key_rules=function.key_rules)
