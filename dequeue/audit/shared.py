"""Checks the inbox and the shared grants against the records, the expiry index and their size."""

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.inbox.rows import SharedItem, SharedRows, size_of
from fairlane.fdb_layer.queue.items import decode_record, waiting_key
from fairlane.schemas.messages import pack


def check_inbox(page: Page, rows: list[Row]) -> None:
    for key, entry in _check_entries(page, page.unit.inbox, rows):
        if page.unit.shared_grants.find(entry.identity):
            page.report("leased_twice", entry.function, key)


def check_shared_grants(page: Page, rows: list[Row]) -> None:
    grants = page.unit.shared_grants
    for key, entry in dict(_check_entries(page, grants, rows)).items():
        holder = grants.holder(entry.row)
        if page.tx.get(holder.expiry_key) is None and page.mend("no_expiry", entry.function, key):
            page.tx.set(holder.expiry_key, layout.time(holder.ttl_ms))
            page.unit.wake_scanners = True


def check_inbox_size(page: Page, rows: list[Row]) -> None:
    """For the rows of `layout.COUNTERS`."""
    for key, value in rows:
        if key == layout.INBOX_SIZE:
            error = (
                sum(map(size_of, page.unit.inbox.load_all())) - layout.read_counters(value, 1)[0]
            )
            if error and page.mend("wrong_inbox_size", b"", key):
                page.tx.add(key, error)


def _check_entries(
    page: Page, shared: SharedRows, rows: list[Row]
) -> list[tuple[bytes, SharedItem]]:
    """Return the entries, each with the key of its list."""
    shared.note(rows)
    keys = {key[1:]: key for key, _ in rows}
    entries = {layout.RECORDS + entry.identity: entry for entry in shared.entries_of(list(keys))}
    owned = [entries[key] for _, key, _ in page.owned([(key, b"") for key in entries])]
    records = page.tx.get_many([layout.RECORDS + entry.identity for entry in owned])
    queued = page.tx.get_many([waiting_key(x.function, x.record, x.item) for x in owned])
    for entry, record, twin in zip(owned, records, queued, strict=True):
        if record is None:
            if page.mend("no_record", entry.function, keys[entry.row]):
                page.tx.set(layout.RECORDS + entry.identity, pack(entry.record))
        elif decode_record(record).item != entry.item:
            page.report("wrong_record", entry.function, keys[entry.row])
        elif twin is not None:
            page.report("leased_twice", entry.function, keys[entry.row])
    return [(keys[entry.row], entry) for entry in owned]
