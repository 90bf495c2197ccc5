"""Checks that a key's list of exclusive items agrees with its items."""

from fairlane.dequeue.audit.page import Page
from fairlane.dequeue.scheduler.exclusives import Exclusives, entry_for
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, key_queue_of
from fairlane.fdb_layer.records import decode_record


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
    """For the rows of key queues. Without its entry, an item could run beside another."""
    waiting = [
        (key, record.id, item)
        for key, value in page.staying([row for row in rows if layout.is_item(row[0])])
        if (item := (record := decode_record(value)).item) and item.rule
    ]
    stored = page.field((key_queue_of(key) for key, _, _ in waiting), layout.INFO)
    lists = {queue: Exclusives(queue, value) for queue, value in stored.items()}
    for key, item_id, item in waiting:
        exclusives = lists[key_queue_of(key)]
        if item.stamp not in exclusives.listed and page.mend("wrong_exclusive", key[1:], key):
            exclusives.add(item_id, item)
            exclusives.write(page.tx)
