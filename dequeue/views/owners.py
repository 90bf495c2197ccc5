"""Whether a database has an owner, and whether that has yet to apply something."""

from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import read_unapplied
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.owners import serving_owner
from fairlane.fdb_layer.queues import waiting_key
from fairlane.schemas.records import Record


def is_owned(unit: UnitOfWork) -> bool:
    return serving_owner(unit.tx, unit.now_ms) is not None


def is_arriving(unit: UnitOfWork, identity: bytes, record: Record) -> bool:
    """Whether a processor has written an item's record, and the owner has not yet queued it."""
    if record.item is None or record.lacks_payload or not read_unapplied(unit.tx)[0]:
        return False
    if unit.tx.get(waiting_key(identity[: layout.FUNCTION_BYTES], record, record.item)):
        return False
    look = look_at(unit)
    return identity not in look.lease_roll and identity not in look.pending_roll
