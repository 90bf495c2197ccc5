"""Ending groups: cancelling their members, and releasing their `then` items."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.groups import Header, Seat, Standing
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.groups import Release
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Copy, FunctionName, Mark, Record, merge
from fairlane.schemas.stamps import stamp_ms

# Of one transaction, whatever the number of its groups.
_CHANGED_ITEMS = 200
_SEARCHED_SEATS = 10  # for each of those

_AGAIN_MS = 1_000


def standing_of(state: State, prefix: bytes) -> Standing | None:
    home = state.account(prefix[1 : 1 + layout.ACCOUNT_BYTES]).home
    settled = home is not None and not (home.arriving or home.departed)
    return rows.read_standing(state.tx, prefix, rows.span_ms(state.window_ms), settled)


def cancel_on_arrival(state: State, incoming: Mapping[FunctionName, list[Copy]]) -> None:
    """Make the enqueues of a cancelled group's new members into markers."""
    members = [
        (rows.group_prefix(layout.account_id(name.account), place.group), place, copy)
        for name, copies in incoming.items()
        for copy in copies
        for place in copy.record.groups
        if place.index >= 0
    ]
    if not members:
        return
    span_ms = rows.span_ms(state.window_ms)
    headers = rows.read_headers(state.tx, list({prefix: None for prefix, _, _ in members}), True)
    late = [
        (rows.seat_key(prefix, place.index), stamp_ms(place.stamp), copy)
        for prefix, place, copy in members
        if (header := headers.get(prefix))
        and header.with_event(stamp_ms(place.stamp), 0, span_ms).is_cancelled(span_ms)
    ]
    seats = state.tx.get_many([key for key, _, _ in late], snapshot=True)
    for (_, time_ms, copy), seat in zip(late, seats, strict=True):
        if seat is None:  # else it is a repeat, and may be a dead letter that must stay
            cancel = Record(copy.record.id, cancelled=Mark(time_ms + state.window_ms, time_ms))
            copy.record, copy.data = merge(copy.record, cancel), None


def look_at_groups(state: State, timers: list[Timer]) -> None:
    """The timer's handler. Each transaction that changes a group sets a timer for it."""
    # Each account has a share, so that one's long cancel holds up no other's `then`.
    accounts = {timer.account for timer in timers}
    room = dict.fromkeys(accounts, max(1, _CHANGED_ITEMS // len(accounts)))
    for timer in {timer.subject: timer for timer in timers}.values():
        prefix = layout.GROUPS + timer.subject
        if room[timer.account] <= 0:
            state.timers.set(*timer)  # it keeps its time, and so comes ahead of those that had room
        elif standing := standing_of(state, prefix):
            room[timer.account] -= _look_at(state, prefix, standing, room[timer.account])


def _look_at(state: State, prefix: bytes, standing: Standing, room: int) -> int:
    """Return how much work it was, in items."""
    header, subject, work = standing.header, prefix[len(layout.GROUPS) :], 0
    cancelled = header.is_cancelled(rows.span_ms(state.window_ms))
    if cancelled and header.cursor is not None:
        header, work = _cancel_some(state, prefix, header, room), room
        state.timers.set(rows.GROUP_TIMER, state.now_ms, subject)
    elif standing.finished:
        work = _release(state, prefix, standing, room)
    elif cancelled and state.account(subject[: layout.ACCOUNT_BYTES]).known_home.arriving:
        state.timers.set(rows.GROUP_TIMER, state.now_ms + _AGAIN_MS, subject)
    if not standing.live:
        header = replace(header, touched_ms=max(header.touched_ms, state.now_ms))
    if work or header != standing.header:
        state.tx.set(prefix + rows.HEADER, pack(header))
    return work


def _cancel_some(state: State, prefix: bytes, header: Header, room: int) -> Header:
    span = layout.under(
        prefix + rows.SEATS, room * _SEARCHED_SEATS, rows.seat_key(prefix, header.cursor or 0)
    )
    found = state.tx.scan(span, snapshot=True)
    more = len(found) == span.limit
    pending: list[Seat] = []
    for key, value in found:
        if not (seat := rows.decode_seat(value)).ending:
            pending.append(seat)
        header = replace(header, cursor=int.from_bytes(key[-4:]) + 1)
        if len(pending) == room:
            more = True
            break
    records = []
    for seat in pending:
        at_ms = max(state.now_ms, stamp_ms(seat.stamp))
        records.append((seat, Record(seat.id, cancelled=Mark(at_ms + state.window_ms, at_ms))))
    _merge(state, records)
    return header if more else replace(header, cursor=None)


def _release(state: State, prefix: bytes, standing: Standing, room: int) -> int:
    found = state.tx.scan(layout.under(prefix + rows.THENS, room))
    keys = [layout.RECORDS + key[len(prefix + rows.THENS) :] for key, _ in found]
    records = []
    for (key, seat), value in zip(found, state.tx.get_many(keys), strict=True):
        state.tx.clear(key)
        record = decode_record(value) if value else Record("")
        released = tuple(
            replace(each, release=Release(each.stamp, state.now_ms, tuple(standing.counts)))
            for each in record.groups
            if each.awaits_group and rows.group_prefix(prefix[1:], each.group) == prefix
        )
        if released:
            records.append((rows.decode_seat(seat), Record(record.id, groups=released)))
    _merge(state, records)
    return len(found)


def _merge(state: State, records: Iterable[tuple[Seat, Record]]) -> None:
    by_function: dict[bytes, list[Copy]] = defaultdict(list)
    for seat, record in records:
        by_function[seat.function].append(Copy(record))
    state.load_functions(by_function)
    functions = [state.functions[node] for node in by_function]
    merge_copies(state, {each.info.name: by_function[each.id] for each in functions if each.exists})
