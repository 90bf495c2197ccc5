"""Checks that each item is in one place, which agrees with its record."""

from collections import Counter

from fairlane.dequeue.audit.exclusives import check_entries
from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.layout import function_of, is_item
from fairlane.fdb_layer.queues import decode_info, waiting_key
from fairlane.fdb_layer.records import INLINE_BYTES, decode_copy, decode_record
from fairlane.fdb_layer.rosters import listed_under, read_rosters
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy


def check_records(page: Page, rows: list[Row]) -> None:
    """Leaves the items that are in no queue to `check_unfiled`."""
    live = _live(rows)
    owned = [key for key, _ in page.owned([x for x in rows if x[0] in live], arriving=True)]
    places = page.tx.get_many([_place(key, live[key]) for key in owned])
    page.items += len(owned)
    for key, place in zip(owned, places, strict=True):
        if place is None and page.departed(key[1:]):
            continue  # a move removes records last
        if place is None and (item := live[key].record.item):
            page.unfiled[key[1:]] = item.stamp
        if not _has_payload(page.tx, function_of(key), live[key]):
            page.report("lost_payload", key[1:], key)


def check_unfiled(stamps: dict[bytes, bytes], page: Page) -> None:
    """For items whose arrivals are known to have been applied. Each must have a place by now."""
    keys = [layout.RECORDS + identity for identity in stamps.keys() - in_rosters(page.tx).keys()]
    rows = [(x, y) for x, y in zip(keys, page.tx.get_many(keys), strict=True) if y]
    live = {
        key: copy
        for key, copy in _live(rows).items()
        if copy.record.item and copy.record.item.stamp == stamps[key[1:]]
    }
    owned = [key for key, _ in page.staying([row for row in rows if row[0] in live])]
    for key, place in zip(
        owned, page.tx.get_many([_place(x, live[x]) for x in owned]), strict=True
    ):
        if place is None:
            page.report("lost_item", key[1:], key)


def in_rosters(tx: Transaction) -> Counter[bytes]:
    """How often each identity is listed."""
    return Counter(listed_under(tx, layout.LEASES) + listed_under(tx, layout.PENDING))


def check_listed_once(page: Page) -> None:
    for identity, count in in_rosters(page.tx).items():
        if count > 1:
            page.report("leased_twice", identity, layout.RECORDS + identity)


def check_rosters(page: Page, rows: list[Row]) -> None:
    """For the rows of running and of pending items."""
    for prefix, row in {key[:-1]: key for key, _ in reversed(rows)}.items():
        page.tx.conflict(prefix, layout.end_of(prefix))
        # A roster's second row may begin a page. It was judged with its first.
        for roster in read_rosters(page.tx, prefix) if row[-1] == 0 else ():
            slots = {layout.RECORDS + identity: slot for slot, identity in roster.present()}
            found = zip(slots, page.tx.get_many(list(slots)), strict=True)
            records = [(key, value) for key, value in found if value]
            live = _live(records)
            for key in slots.keys() - live.keys():
                page.report("lost_item", key[1:], row)
                if page.mend("stray_member", key[1:], row):
                    roster.remove(slots[key])
                    roster.write(page.tx)
            owned = [key for key, _ in page.owned([x for x in records if x[0] in live])]
            places = page.tx.get_many([_place(key, live[key]) for key in owned])
            for key, place in zip(owned, places, strict=True):
                if place is not None:
                    page.report("leased_twice", key[1:], row)
            staying = [key for key in owned if not page.departed(key[1:])]
            check_entries(page, [(row, function_of(key), live[key].record) for key in staying])


def check_waiting(page: Page, rows: list[Row]) -> None:
    """For the rows of queues and of dead letters."""
    owned = page.owned([row for row in rows if row[0].startswith(layout.DEAD) or is_item(row[0])])
    keys = [layout.record_key(function_of(key), decode_record(value).id) for key, value in owned]
    for (place, value), key, stored in zip(owned, keys, page.tx.get_many(keys), strict=True):
        if stored is None:
            if page.mend("no_record", key[1:], place):
                page.tx.set(key, value)
        elif (copy := decode_copy(stored)).record.item is None or _place(key, copy) != place:
            page.report("wrong_record", key[1:], place)


def check_names(page: Page, rows: list[Row]) -> None:
    """For the rows of functions. The later checks, and listings, find a function by its name."""
    infos = [row for row in rows if row[0][1 + layout.FUNCTION_BYTES :] == layout.INFO]
    names = [layout.NAMES + function_of(key) for key, _ in infos]
    for (key, value), name, found in zip(infos, names, page.tx.get_many(names), strict=True):
        if found is None and page.mend("no_name", function_of(key), key):
            page.tx.set(name, pack(decode_info(value).name))


def _live(records: list[Row]) -> dict[bytes, Copy]:
    copies = ((key, decode_copy(value)) for key, value in records)
    return {key: copy for key, copy in copies if copy.record.item and not copy.record.lacks_payload}


def _place(key: bytes, copy: Copy) -> bytes:
    assert copy.record.item is not None
    return waiting_key(function_of(key), copy.record, copy.record.item)


def _has_payload(tx: Transaction, function: bytes, copy: Copy) -> bool:
    """Reads the last chunk only, to keep the transaction small."""
    item = copy.record.item
    assert item is not None
    if item.size <= INLINE_BYTES:
        return copy.data is not None and len(copy.data) == item.size
    last, size = divmod(item.size - 1, layout.CHUNK_BYTES)
    chunk = tx.get(layout.PAYLOADS + function + item.stamp + bytes([last]))
    return len(chunk or b"") == size + 1
