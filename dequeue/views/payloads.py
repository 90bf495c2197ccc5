"""One item's data."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_copy, fill_payloads
from fairlane.schemas.records import FunctionName


def payload_of(unit: UnitOfWork, name: FunctionName, id: str) -> bytes | None:
    """None unless the item is queued, running or dead here."""
    function = layout.function_id(name)
    value = unit.tx.get(layout.record_key(function, id))
    if value is None or (copy := decode_copy(value)).record.item is None:
        return None
    fill_payloads(unit.tx, [(function, copy)])
    return copy.data or None
