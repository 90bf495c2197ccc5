"""What `explain` says of an item whose account is set aside."""

import msgspec

from fairlane.dequeue.views.explain import ItemView, view_item
from fairlane.dequeue.views.history import past_of
from fairlane.dequeue.views.look import look_at
from fairlane.dequeue.views.owners import is_owned
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import read_faults
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import Explanation


def view_with_fault(unit: UnitOfWork, name: FunctionName, identity: bytes) -> ItemView | None:
    faults = read_faults(unit.tx, identity[: layout.ACCOUNT_BYTES]).values()
    if (fault := next(iter(faults), None)) is None:
        return view_item(unit, name, identity)
    try:
        record = decode_record(unit.tx.get(layout.RECORDS + identity) or b"")
        if record.item is None or record.item.dead:
            return view_item(unit, name, identity)
    except (msgspec.DecodeError, LookupError) as error:
        raise Unavailable(fault.text) from error
    # It reads no other row of the account, since any may be the bad one.
    told = Explanation(
        **name._asdict(),
        **past_of(record),
        id=record.id,
        state="running" if identity in look_at(unit).lease_roll else "queued",
        reason="set_aside",
        message=fault.text,
    )
    return ItemView(record, told, "", is_owned(unit), [])
