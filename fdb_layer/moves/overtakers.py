"""Items that were enqueued after an erase, but that ran before it was applied.

Their enqueues are applied again, to the name's next account. Each takes along what its item had
done, so that it goes on from there.
"""

from collections.abc import Sequence

from msgspec import MsgspecError
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_copy, fill_payloads, read_copies
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Enqueue
from fairlane.schemas.merging import copy_of
from fairlane.schemas.messages import Ended, Part, pack
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.stamps import Stamped

_MOST_BYTES = 150_000  # of a marker's result and kept data, which share a record with the event


def with_pasts(unit: UnitOfWork, events: Sequence[Stamped]) -> list[Stamped]:
    """While the erased account's records are still there."""
    identities = {
        each.stamp: layout.function_id(_name(x)) + layout.digest(x.id or each.stamp.hex())
        for each in events
        if isinstance(x := each.event, Enqueue)
    }
    found = read_copies(unit.tx, list(identities.values()))
    pasts = {
        stamp: Copy(copy.record)
        for stamp, identity in identities.items()
        if (copy := found.get(identity)) and _has_run(copy.record, stamp)
    }
    markers = {stamp: copy for stamp, copy in pasts.items() if copy.record.item is None}
    for copy in markers.values():
        if copy.record.data_size > _MOST_BYTES:
            copy.record = replace(copy.record, history=None)
    fill_payloads(
        unit.tx, ((identities[x][: layout.FUNCTION_BYTES], copy) for x, copy in markers.items())
    )
    return [replace(x, past=pack(pasts[x.stamp])) if x.stamp in pasts else x for x in events]


def with_its_past(unit: UnitOfWork, each: Stamped) -> Part:
    """What to merge for such an enqueue. The log is told too, or a replay would run it again."""
    event, past = each.event, decode_copy(each.past or b"")
    assert isinstance(event, Enqueue)
    new, name = copy_of(event, each.stamp, unit.window_ms, unit.now_ms), _name(event)
    since = unit.account(layout.account_id(event.account)).known_home.since
    unit.outbox.add(Ended(name, since, [past.record], result=past.data))
    return Part(name, copies=[Copy(past.record, new.data) if past.record.item else past, new])


def check_past(value: bytes) -> bytes:
    try:
        decode_copy(value)
    except (MsgspecError, ValueError) as error:
        raise InvalidInput(f"a forward's `past` is malformed: {error}") from None
    return value


def _has_run(record: Record, stamp: bytes) -> bool:
    """An unfinished workflow's journal stays behind, so that one begins again."""
    history = record.history
    return history is not None and history.stamp == stamp and not (record.item and record.flow)


def _name(event: Enqueue) -> FunctionName:
    return FunctionName(event.account, event.env, event.function)
