"""The two levels on which waiting items are filed: functions' pointers, and tenants' queues.

An item with a key lies in that key's queue, which its function finds by a pointer of its own.
"""

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.schemas.records import FunctionName, ItemState, Record
from fairlane.schemas.stamps import stamp_ms


class Info(Struct, frozen=True, array_like=True):
    """What is stored of a function, apart from its settings and counters."""

    name: FunctionName
    keyed: bool = False  # whether any of its keys has ever had a row
    priorities: tuple[int, ...] = ()  # those other than 0 that any filed item has had
    copying: bool = False  # a move has brought some of its items, but not all
    # If limits have put off any key's pointer beyond its first item, what those limits were.
    key_rules: bytes = b""
    in_order: bool = False  # while `copying`: it has the oldest items of each key
    signalled: bool = False  # whether any of its ids has ever been sent a signal

    @property
    def lacks_older(self) -> bool:
        """Whether a move may yet bring an item that is older than one of its key that is here."""
        return self.copying and not self.in_order


decode_info = msgspec.msgpack.Decoder(Info).decode
decode_name = msgspec.msgpack.Decoder(FunctionName).decode
decode_key_pointers = msgspec.msgpack.Decoder(dict[int, int]).decode


def filed_ms(record: Record, item: ItemState) -> int:
    """Where an item sorts. In a key's queue that is not before its stamp, which `ordered` needs.

    A debounced item is the exception. Past `max_delay` it keeps the place of those it replaces,
    or edits that never pause would keep sending their key to the back of the line.
    So is an item that came after the clock had stepped back.
    """
    due_ms = record.due_ms(item)
    if item.key is None or item.rule == "debounce":
        return due_ms
    return max(due_ms, (item.options and item.options.sent_ms) or stamp_ms(item.stamp))


def queue_id(function: bytes, item: ItemState) -> bytes:
    return function if item.key is None else function + layout.digest(item.key)


def line_prefix(queue: bytes, priority: int) -> bytes:
    """Of the rows of a queue's items of one priority. Their time and stamp follow."""
    return layout.scope_prefix(queue) + layout.ITEMS + layout.band(priority)


def line_span(queue: bytes, priority: int, position: bytes, limit: int) -> Span:
    start, end = layout.band_range(layout.scope_prefix(queue) + layout.ITEMS, priority)
    return Span(start + position, end, limit)


def waiting_key(function: bytes, record: Record, item: ItemState) -> bytes:
    """The row of a dead letter, or of a waiting item once it is filed."""
    if item.dead:
        return layout.DEAD + function + layout.time(item.died_ms) + item.stamp
    position = layout.time(filed_ms(record, item)) + item.stamp
    return line_prefix(queue_id(function, item), item.priority) + position


def pointer_key(shard: str, time_ms: int, function: bytes) -> bytes:
    return layout.shard_prefix(shard) + layout.time(time_ms) + function


def pointer_ms(key: bytes) -> int:
    return layout.time_at(key, len(key) - layout.FUNCTION_BYTES - layout.TIME_BYTES)


def pointer_prefixes(tx: Transaction) -> list[bytes]:
    """Of each shard that has pointers. One may have left the configuration since."""
    found: list[bytes] = []
    begin = b""
    while rows := tx.scan(layout.under(layout.POINTERS, 1, begin), snapshot=True):
        found.append(rows[0][0][: -layout.FUNCTION_BYTES - layout.TIME_BYTES])
        begin = layout.end_of(found[-1])
    return found


def key_pointer(queue: bytes, priority: int, time_ms: int) -> bytes:
    function, digest = queue[: layout.FUNCTION_BYTES], queue[layout.FUNCTION_BYTES :]
    return layout.KEY_POINTERS + function + layout.band(priority) + layout.time(time_ms) + digest


def key_pointers(function: bytes, priority: int, position: bytes, limit: int) -> Span:
    start, end = layout.band_range(layout.KEY_POINTERS + function, priority)
    return Span(start + position, end, limit)


def split_key_pointer(key: bytes) -> tuple[int, bytes]:
    """Its time, and the queue that it points to."""
    digest = len(key) - (layout.KEY_QUEUE_BYTES - layout.FUNCTION_BYTES)
    return layout.time_at(key, digest - layout.TIME_BYTES), layout.function_of(key) + key[digest:]
