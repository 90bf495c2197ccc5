"""Ending groups: releasing their `then` items, and listing those that lack members."""

from msgspec.structs import replace

from fairlane.dequeue.scheduler.groups.cancelling import cancel_some
from fairlane.dequeue.scheduler.groups.waiting import again_ms, merge_records
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout, waiters
from fairlane.fdb_layer.groups import Header, Standing
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.groups import Ending, Release
from fairlane.schemas.messages import pack
from fairlane.schemas.records import ItemState, Record

# Of one transaction, whatever the number of its groups.
_CHANGED_ITEMS = 200
_SEARCHED_SEATS = 10  # for each of those


def standing_of(state: State, prefix: bytes) -> Standing | None:
    home = state.account(prefix[1 : 1 + layout.ACCOUNT_BYTES]).home
    settled = home is not None and not (home.arriving or home.departed)
    return rows.read_standing(state.tx, prefix, rows.span_ms(state.window_ms), settled)


def look_at_groups(state: State, timers: list[Timer]) -> None:
    """The timer's handler. Each transaction that changes a group sets a timer for it."""
    # Each account has a share, so that one's long cancel holds up no other's `then`.
    accounts = {timer.account for timer in timers}
    room = dict.fromkeys(accounts, max(1, _CHANGED_ITEMS // len(accounts)))
    for timer in {timer.subject: timer for timer in timers}.values():
        prefix = layout.GROUPS + timer.subject
        state.groups.flush(state.timers, state.sweep_index)  # the last group's work may count here
        if room[timer.account] <= 0:
            state.timers.set(*timer)  # it keeps its time, and so comes ahead of those that had room
        elif standing := standing_of(state, prefix):
            room[timer.account] -= _look_at(state, prefix, standing, room[timer.account])
        else:
            state.cancelling.discard(prefix)


def _look_at(state: State, prefix: bytes, standing: Standing, room: int) -> int:
    """Return how much work it was, in items."""
    header, subject, work = standing.header, prefix[len(layout.GROUPS) :], 0
    account = subject[: layout.ACCOUNT_BYTES]
    cancelled = header.is_cancelled(rows.span_ms(state.window_ms))
    # Missing members, or the redrive of a dead one, may be among what has yet to be brought.
    unsure = cancelled or standing.counts[Ending.DEAD] > 0
    if cancelled and header.cursor is not None:
        header, work = cancel_some(state, prefix, header, room, room * _SEARCHED_SEATS), room
        at_once = header.cursor is not None or header.put_off is None
        if not at_once:
            header = replace(header, cursor=header.put_off, put_off=None)
        state.timers.set(rows.GROUP_TIMER, state.now_ms if at_once else again_ms(state), subject)
    elif unsure and state.account(account).known_home.arriving:
        state.timers.set(rows.GROUP_TIMER, again_ms(state), subject)
    elif standing.finished:
        if standing.counts[Ending.DEAD] and (item := waiters.first_untold(state.tx, account)):
            state.timers.set(waiters.WAITERS_TIMER, state.now_ms, item)
            state.timers.set(rows.GROUP_TIMER, state.now_ms, subject)
        else:
            work = _release(state, prefix, standing, room)
    if cancelled and header.cursor is not None:
        state.cancelling.add(prefix)
    else:
        state.cancelling.discard(prefix)
    header = _listed(state, prefix, header, bool(standing.missing) and not cancelled)
    if not standing.live:
        header = replace(header, touched_ms=max(header.touched_ms, state.now_ms))
    if work or header != standing.header:
        state.tx.set(prefix + rows.HEADER, pack(header))
    return work


def _listed(state: State, prefix: bytes, header: Header, incomplete: bool) -> Header:
    if incomplete:
        then = rows.first_then(state.tx, prefix)
        # A member's dead letter can bring back the header of a group that was swept long ago.
        recent = not header.is_over_by(state.now_ms, rows.span_ms(state.window_ms))
        incomplete = not then.is_workflows if then else recent or header.listed
    if incomplete and not header.listed:
        state.tx.set(rows.incomplete_key(prefix), b"")
    elif header.listed and not incomplete:
        state.tx.clear(rows.incomplete_key(prefix))
    return replace(header, listed=incomplete)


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
            item = _changed_then(state, record, standing)
            records.append(
                (rows.decode_seat(seat).function, Record(record.id, item, groups=released))
            )
    merge_records(state, records)
    return len(found)


def _changed_then(state: State, record: Record, standing: Standing) -> ItemState | None:
    """A `then` whose group was given up is a dead letter, until the group is published again."""
    item, header = record.item, standing.header
    if item is None:
        return None
    death, revision = item.stamp.hex(), item.revision + 1
    if not standing.missing or header.is_cancelled(rows.span_ms(state.window_ms)):
        revived = item.dead and item.death == death
        return replace(item, revision=revision, dead=False, error=None) if revived else None
    actions = (each.stamp for each in (record.redrive, record.discard) if each)
    return replace(
        item,
        revision=revision,
        dead=True,
        death=death,
        died_ms=state.now_ms,
        acted_on=max(actions, default=item.acted_on),
        error=(
            f"group `{header.id}` was only partly published: {standing.missing} of its "
            f"{header.size} members never came; publish it again, or redrive this to run it without"
        ),
    )
