"""Lets an `ordered` key run at its new database before all of it has been copied.

A key's rows are taken in the order in which they are due. So a batch also brings every older item
that lies further back, and the destination never has an item without all those before it.
"""

from collections.abc import Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.queues import queue_id
from fairlane.fdb_layer.records import decode_copy
from fairlane.schemas.messages import Part

_MOST_ROWS = 2_000  # of the index, for one function


def add_older_items(
    tx: Transaction, part: Part, cut: Sequence[bytes], room: int
) -> tuple[list[bytes], int] | None:
    """To a part that has only the front of the key queues in `cut`. None if they do not fit.

    Returns the last key of the index of order that the part covers for each, and the room left.
    """
    function, newest = layout.function_id(part.name), dict.fromkeys(cut, b"")
    items = [item for copy in part.copies if (item := copy.record.item) and not item.dead]
    for item in items:
        if (queue := queue_id(function, item)) in newest:
            newest[queue] = max(newest[queue], item.stamp)
    spans = [
        Span(layout.ORDER + queue, layout.after(layout.ORDER + queue + stamp), _MOST_ROWS)
        for queue, stamp in newest.items()
        if stamp
    ]
    pages = [rows for rows in tx.scan_many(spans, snapshot=True) if rows]
    if sum(map(len, pages)) >= _MOST_ROWS:
        return None
    taken, size = {item.stamp for item in items}, 1 + layout.KEY_QUEUE_BYTES
    places = [
        layout.KEY_QUEUES + key[1:size] + layout.ITEMS + place + key[size:]
        for rows in pages
        for key, place in rows
        if key[size:] not in taken
    ]
    values = list(filter(None, tx.get_many(places, snapshot=True)))
    older = list(map(decode_copy, values))
    room -= sum(map(len, values)) + sum(x.record.data_size for x in older if x.data is None)
    if room < 0:
        return None
    part.copies += older
    return [rows[-1][0] for rows in pages], room
