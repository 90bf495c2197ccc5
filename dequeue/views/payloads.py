"""One item's data."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_copy, fill_payloads
from fairlane.schemas.records import FunctionName


def payload_of(unit: UnitOfWork, name: FunctionName, id: str) -> bytes | None:
    """None unless the item is queued, running or dead here, or `keep_data` has kept it."""
    function = layout.function_id(name)
    value = unit.tx.get(layout.record_key(function, id))
    if value is None:
        return None
    fill_payloads(unit.tx, [(function, copy := decode_copy(value))])
    if copy.record.item:
        return copy.data or None
    history = copy.record.own_history
    return (history and copy.data and copy.data[history.result_size :]) or None
