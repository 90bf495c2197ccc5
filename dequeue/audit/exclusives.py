"""Checks that a key's list of exclusive items agrees with its items."""

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.queue.exclusives import entry_for
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import decode_record, list_exclusive


def check_lists(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues. An entry with no item would keep its key to one run at a time."""
    lists = [row for row in rows if row[0][1 + layout.KEY_QUEUE_BYTES :] == layout.INFO]
    owned = [each for each in page.owned(lists) if not page.departed(each[0].id)]
    page.unit.load_key_queues({layout.key_queue_of(key): 0 for _, key, _ in owned})
    entries = [
        (function, key, queue, stamp, entry)
        for function, key, _ in owned
        if (queue := page.unit.key_queue(layout.key_queue_of(key))).exclusives
        for stamp, entry in queue.exclusives.listed.items()
    ]
    values = page.tx.get_many([layout.record_key(x[0].id, x[-1].id) for x in entries])
    for (function, key, queue, stamp, entry), value in zip(entries, values, strict=True):
        item = decode_record(value).item if value else None
        right = item and item.stamp == stamp and entry_for(entry.id, item) == entry
        if not right and page.mend("wrong_exclusive", function.id, key):
            queue.unlist(stamp)


def check_listed(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues. Without its entry, an item could run beside another."""
    waiting = [
        (function, key, record.id, item)
        for function, key, value in page.owned([row for row in rows if layout.is_item(row[0])])
        if (item := (record := decode_copy(value).record).item)
        and item.rule
        and not page.departed(function.id)
    ]
    page.unit.load_key_queues({layout.key_queue_of(key): 0 for _, key, _, _ in waiting})
    for function, key, item_id, item in waiting:
        exclusives = page.unit.key_queue(layout.key_queue_of(key)).exclusives
        listed = exclusives and item.stamp in exclusives.listed
        if not listed and page.mend("wrong_exclusive", function.id, key):
            list_exclusive(page.unit, function, item_id, item)
