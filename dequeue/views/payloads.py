"""One item's data, wherever the item lies."""

from fairlane.dequeue.views.items import leases_under
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.queue.item_queue import decode_copy
from fairlane.fdb_layer.queue.items import decode_record, fill_payloads, waiting_key
from fairlane.schemas.records import Copy, FunctionName


def payload_of(unit: UnitOfWork, name: FunctionName, id: str) -> bytes | None:
    """None unless the item is queued, running or dead here."""
    function = layout.function_id(name)
    value = unit.tx.get(layout.record_key(function, id))
    record = decode_record(value) if value else None
    if record is None or record.item is None:
        return None
    if filed := unit.tx.get(waiting_key(function, record, record.item)):
        data = decode_copy(filed).data
    elif entry := unit.inbox.find(function + layout.digest(id)):
        data = entry.data
    else:
        leases = (lease for _, _, lease in leases_under(unit, function) if lease.record.id == id)
        data = next((lease.data for lease in leases), None)
    copy = Copy(record, data)
    fill_payloads(unit.tx, [(function, copy)])
    return copy.data or None
