"""Checks that each item is in one place, which its record names, and that leases will expire."""

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.layout import function_of, is_item
from fairlane.fdb_layer.queue.grants import NO_FUNCTION, decode_grant, expiry_key
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import INLINE_BYTES, decode_record, waiting_key
from fairlane.schemas.messages import pack
from fairlane.schemas.records import ItemState


def check_records(page: Page, rows: list[Row]) -> None:
    live = {
        key: (record, record.item)
        for key, value in rows
        if (record := decode_record(value)).item and not record.lacks_payload
    }
    owned = page.owned([row for row in rows if row[0] in live])
    places = [waiting_key(function.id, *live[key]) for function, key, _ in owned]
    page.items += len(owned)
    for (function, key, _), waiting in zip(owned, page.tx.get_many(places), strict=True):
        record, item = live[key]
        if waiting is None and function.account.known_home.departed and function.running == 0:
            continue  # a move removes records last
        waits = waiting or page.unit.inbox.find(key[len(layout.RECORDS) :])
        leases = None if waits else page.leases(function.id)
        if leases is not None and not any(each.record.id == record.id for each in leases):
            page.report("lost_item", function.id, key)
        elif item.size > INLINE_BYTES and not _has_payload(page, function.id, item):
            page.report("lost_payload", function.id, key)


def _has_payload(page: Page, function: bytes, item: ItemState) -> bool:
    """Reads the last chunk only, to keep the transaction small."""
    last, size = divmod(item.size - 1, layout.CHUNK_BYTES)
    chunk = page.tx.get(layout.PAYLOADS + function + item.stamp + bytes([last]))
    return len(chunk or b"") == size + 1


def check_waiting(page: Page, rows: list[Row]) -> None:
    """For the rows of queues and of dead letters."""
    owned = page.owned([row for row in rows if row[0].startswith(layout.DEAD) or is_item(row[0])])
    records = [decode_copy(value).record for _, _, value in owned]
    keys = [
        layout.record_key(function.id, record.id)
        for (function, _, _), record in zip(owned, records, strict=True)
    ]
    values = page.tx.get_many(keys)
    for (function, place, _), record, key, value in zip(owned, records, keys, values, strict=True):
        if value is None:
            if page.mend("no_record", function.id, place):
                page.tx.set(key, pack(record))
            continue
        stored = decode_record(value)
        if stored.item is None or waiting_key(function.id, stored, stored.item) != place:
            page.report("wrong_record", function.id, place)


def check_grants(page: Page, rows: list[Row]) -> None:
    for function, key, value in page.owned(rows):
        grant = decode_grant(value)
        entry = expiry_key(grant.expires_ms, key[len(layout.GRANTS) :])
        keys = [layout.RECORDS + function.id + digest for digest in grant.leases]
        expiry, *values = page.tx.get_many([entry, *keys])
        if expiry is None and page.mend("no_expiry", function.id, key):
            page.tx.set(entry, layout.time(grant.ttl_ms))
            page.unit.wake_scanners = True
        places = []
        for lease, record_key, stored in zip(grant.leases.values(), keys, values, strict=True):
            if stored is None:
                if page.mend("no_record", function.id, key):
                    page.tx.set(record_key, pack(lease.record))
            elif (record := decode_record(stored)).item != lease.item:
                page.report("wrong_record", function.id, key)
            else:
                places.append(waiting_key(function.id, record, lease.item))
        if any(page.tx.get_many(places)):
            page.report("leased_twice", function.id, key)


def check_expiries(page: Page, rows: list[Row]) -> None:
    references = [key[len(layout.EXPIRIES) + layout.TIME_BYTES :] for key, _ in rows]
    grants = page.tx.get_many([layout.GRANTS + reference for reference in references])
    shared = page.unit.shared_grants
    for (key, _), reference, value in zip(rows, references, grants, strict=True):
        wanted = value and expiry_key(decode_grant(value).expires_ms, reference)
        if reference.startswith(NO_FUNCTION):
            row = reference[len(NO_FUNCTION) :]
            wanted = shared.holder(row).expiry_key if shared.entries_of([row]) else None
        if key != wanted and page.mend("stray_expiry", reference, key):
            page.tx.clear(key)


def check_names(page: Page, rows: list[Row]) -> None:
    """For the rows of functions. The later checks, and listings, find a function by its name."""
    infos = [key for key, _ in rows if key == layout.scope_prefix(function_of(key)) + layout.INFO]
    names = [layout.NAMES + function_of(key) for key in infos]
    for key, name, found in zip(infos, names, page.tx.get_many(names), strict=True):
        if found is None and page.mend("no_name", function_of(key), key):
            page.tx.set(name, pack(page.unit.function(function_of(key)).info.name))
