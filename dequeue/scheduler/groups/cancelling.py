"""Cancelling a group's members, but no item that another group still needs."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from fairlane.dequeue.scheduler.groups.waiting import merge_records
from fairlane.dequeue.scheduler.items import current_copies
from fairlane.dequeue.scheduler.queues import Queue
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout, waiters
from fairlane.fdb_layer.groups import Header, Seat
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.groups import AWAITED, CANCEL, Membership
from fairlane.schemas.merging import merge
from fairlane.schemas.records import Copy, FunctionName, Mark, Record
from fairlane.schemas.stamps import stamp_ms

# An item with so many is spared unread. It is cancelled when the last has gone; see `waiting.py`.
_MANY_WAITERS = 5

_REST_MS = 500
_TIMER_ROWS = 5_000


def note_cancels(state: State, incoming: Mapping[FunctionName, list[Copy]]) -> None:
    """Hold back the members of the groups that these cancel, until their timers have looked."""
    state.cancelling.update(
        rows.group_prefix(layout.function_id(name), place.group)
        for name, copies in incoming.items()
        for copy in copies
        for place in copy.record.groups
        if place.index == CANCEL
    )


def find_cancels(state: State, account: bytes = b"") -> None:
    """Those that an earlier owner left under way. Each has a timer."""
    begin = b""
    while found := state.tx.scan(
        layout.under(layout.TIMERS + rows.GROUP_TIMER, _TIMER_ROWS, begin)
    ):
        prefixes = {
            layout.GROUPS + timer.subject: None
            for timer in (Timer.at(key) for key, _ in found)
            if timer.subject.startswith(account) and timer.account not in state.aside
        }
        for prefix, header in rows.read_headers(state.tx, list(prefixes), True).items():
            if header.cursor is not None and header.is_cancelled(rows.span_ms(state.window_ms)):
                state.cancelling.add(prefix)
        begin = layout.after(found[-1][0])


def cancel_on_arrival(state: State, incoming: Mapping[FunctionName, list[Copy]]) -> None:
    """Make the enqueues of a cancelled group's new members into markers.

    Such a marker closes no later enqueue of its id, which may be another group's. A member that
    meets an item is left to `cancel_some`.
    """
    members = [
        (rows.group_prefix(function, place.group), function, place, copy)
        for name, copies in incoming.items()
        for copy in copies
        for place in copy.record.groups
        if place.index >= 0
        for function in [layout.function_id(name)]
    ]
    if not members:
        return
    span_ms = rows.span_ms(state.window_ms)
    headers = rows.read_headers(state.tx, list({each[0]: None for each in members}), True)
    late = [
        (rows.seat_key(prefix, place.index), function + layout.digest(copy.record.id), place, copy)
        for prefix, function, place, copy in members
        if (header := headers.get(prefix))
        and header.with_event(stamp_ms(place.stamp), 0, span_ms).is_cancelled(span_ms)
        and not _must_wait(state, function, copy.record, place)
    ]
    seats = state.tx.get_many([each[0] for each in late], snapshot=True)
    stored = current_copies(state, [each[1] for each in late])
    for (_, identity, place, copy), seat in zip(late, seats, strict=True):
        ours = stored[identity].record if identity in stored else Record("")
        time_ms = stamp_ms(place.stamp)
        just_created = ours == copy.record and seat is None
        if just_created or (ours.item is None and time_ms > ours.closed_until_ms):
            cancel = Record(copy.record.id, cancelled=Mark(time_ms, time_ms))
            copy.record, copy.data = merge(copy.record, cancel), None


def waits_for_cancel(state: State, queue: Queue, record: Record) -> bool:
    """Whether a cancel has yet to reach a queue's next item. If so, the queue rests until then."""
    function = queue.function.id
    for place in record.groups if state.cancelling else ():
        if (
            place.index >= 0
            and not (place.ending or place.awaits)
            and rows.group_prefix(function, place.group) in state.cancelling
            and not _must_wait(state, function, record, place)
        ):
            queue.resting_until_ms = state.now_ms + _REST_MS
            return True
    return False


def cancel_some(state: State, prefix: bytes, header: Header, room: int, searched: int) -> Header:
    """Go on from the header's cursor, for up to `room` members."""
    span = layout.under(prefix + rows.SEATS, searched, rows.seat_key(prefix, header.cursor or 0))
    found = state.tx.scan(span, snapshot=True)
    cursor, more = header.cursor, len(found) == span.limit
    seats: dict[int, Seat] = {}
    for key, value in found:
        index = int.from_bytes(key[-4:])
        if (seat := rows.decode_seat(value)).is_open:
            seats[index] = seat
        cursor = index + 1
        if len(seats) == room:
            more = True
            break
    put_off = _cancel(state, prefix, seats)
    if header.put_off is not None:
        put_off.append(header.put_off)
    return replace(header, cursor=cursor if more else None, put_off=min(put_off, default=None))


def _cancel(state: State, prefix: bytes, seats: dict[int, Seat]) -> list[int]:
    """Return the indexes of those that cannot be decided yet."""
    state.load_functions(seat.function for seat in seats.values())
    copies = current_copies(state, {seat.identity: None for seat in seats.values()})
    needed = _needed(state, {identity: copy.record for identity, copy in copies.items()})
    changes, put_off = [], []
    for index, seat in seats.items():
        record = copies[seat.identity].record if seat.identity in copies else Record(seat.id)
        places = (x for x in record.groups if x.index == index and not x.ending)
        place = next((x for x in places if rows.group_prefix(prefix[1:], x.group) == prefix), None)
        if place is None:
            continue
        spared = place.awaits or place.dead or seat.identity in needed
        running = seat.identity in state.functions[seat.function].leases
        if (spared and running) or _must_wait(state, seat.function, record, place):
            put_off.append(index)
        elif spared:
            changes.append((seat.function, Record(seat.id, groups=(place.leaving(),))))
        else:
            at_ms = max(state.now_ms, stamp_ms(seat.stamp))
            mark = Mark(at_ms + state.window_ms, at_ms)
            changes.append((seat.function, Record(seat.id, cancelled=mark)))
    merge_records(state, changes)
    return put_off


def _must_wait(state: State, function: bytes, record: Record, place: Membership) -> bool:
    """Whether a move or a replay may yet bring another group's need of the item."""
    home = state.account(function[: layout.ACCOUNT_BYTES]).home
    if home is None or not home.arriving or record.item is None:
        return False
    return record.item.key is not None or record.id != f"{place.group}/{place.index}"


def _needed(state: State, records: Mapping[bytes, Record]) -> set[bytes]:
    """Those items that a group which is not cancelled waits for."""
    places: dict[bytes, list[Membership]] = defaultdict(list)
    awaited = []
    for identity, record in records.items():
        if record.item:
            places[identity] += [x for x in record.groups if x.group and not x.awaits]
            if record.item.key is not None or len(record.groups) > 1:
                awaited.append(identity)
    pages = dict(zip(awaited, waiters.read_waiters(state.tx, awaited, _MANY_WAITERS), strict=True))
    needed = {identity for identity, keys in pages.items() if len(keys) == _MANY_WAITERS}
    waits = [(x, waiters.waiter_in(key)) for x in awaited if x not in needed for key in pages[x]]
    copies = current_copies(state, {waiter: None for _, waiter in waits})
    for identity, waiter in waits:
        function = waiter[: layout.FUNCTION_BYTES]
        own = copies[waiter].record.groups if waiter in copies else ()
        places[identity] += [x for x in own if waiters.awaited_by(function, x) == identity]
    groups = [
        (identity, each, rows.group_prefix(identity, each.group))
        for identity, own in places.items()
        for each in own
        if not each.ending
    ]
    headers = rows.read_headers(state.tx, list({prefix: None for *_, prefix in groups}), True)
    span_ms = rows.span_ms(state.window_ms)
    return needed | {
        identity
        for identity, place, prefix in groups
        if place.index == AWAITED or not headers.get(prefix, Header()).is_cancelled(span_ms)
    }
