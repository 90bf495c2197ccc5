"""Checks that a key's list of exclusive items agrees with its items."""

from fairlane.dequeue.audit.page import Page
from fairlane.dequeue.scheduler.exclusives import Exclusives, entry_for
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, key_queue_of
from fairlane.fdb_layer.queues import queue_id
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.records import Record


def check_lists(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues. An entry with no item would keep its key to one run at a time."""
    owned = page.staying([x for x in rows if x[0][1 + layout.KEY_QUEUE_BYTES :] == layout.INFO])
    entries = [
        (key, exclusives, stamp, entry)
        for key, value in owned
        for exclusives in [Exclusives(key_queue_of(key), value)]
        for stamp, entry in exclusives.listed.items()
    ]
    values = page.tx.get_many([layout.record_key(function_of(x[0]), x[-1].id) for x in entries])
    for (key, exclusives, stamp, entry), value in zip(entries, values, strict=True):
        item = decode_record(value).item if value else None
        right = item and item.stamp == stamp and entry_for(entry.id, item) == entry
        if not right and page.mend("wrong_exclusive", key[1:], key):
            del exclusives.listed[stamp]
            exclusives.write(page.tx)


def check_listed(page: Page, rows: list[Row]) -> None:
    """For the rows of key queues."""
    items = page.staying([row for row in rows if layout.is_item(row[0])])
    check_entries(page, [(key, function_of(key), decode_record(value)) for key, value in items])


def check_entries(page: Page, found: list[tuple[bytes, bytes, Record]]) -> None:
    """Of rows, functions and records. Without its entry, an item could run beside another."""
    exclusive = [
        (row, queue_id(function, item), record.id, item)
        for row, function, record in found
        if (item := record.item) and item.rule
    ]
    stored = page.field((queue for _, queue, _, _ in exclusive), layout.INFO)
    lists = {queue: Exclusives(queue, value) for queue, value in stored.items()}
    for row, queue, item_id, item in exclusive:
        if item.stamp not in lists[queue].listed and page.mend("wrong_exclusive", queue, row):
            lists[queue].add(item_id, item)
            lists[queue].write(page.tx)
