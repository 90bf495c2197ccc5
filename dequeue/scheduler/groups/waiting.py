"""Passing an item's end on to the places in other records that wait for it.

A place waits so when its own item was skipped for another, or when it did not fit in its item's
record. The awaited item has a place of its own, AWAITED, which ends as any does and is then copied
to the waiters. If that item is skipped in turn, its AWAITED place waits for the next.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies, merge_copies
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout, waiters
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.groups import AWAITED, Ending, Membership
from fairlane.schemas.merging import merge
from fairlane.schemas.records import Copy, Record, ending_mark
from fairlane.schemas.stamps import STAMP_BYTES, stamp_ms

# Of one transaction, whatever the number of its awaited items.
_TOLD_ITEMS = 200
_LEAST_WORK = 10  # what one awaited item's reads count as

_AGAIN_MS = 1_000

# For an item whose marker has been swept, and which has therefore long ended.
_LONG_OVER = Membership("", AWAITED, 0, b"", Ending.COMPLETED)


def again_ms(state: State) -> int:
    """When to look again at what must wait. Timers that are set for one time are one row."""
    return (state.now_ms // _AGAIN_MS + 1) * _AGAIN_MS


def merge_records(state: State, records: Iterable[tuple[bytes, Record]]) -> None:
    """Each with its function, or its identity."""
    by_function: dict[bytes, list[Copy]] = defaultdict(list)
    for node, record in records:
        by_function[node[: layout.FUNCTION_BYTES]].append(Copy(record))
    state.load_functions(by_function)
    functions = [state.functions[node] for node in by_function]
    merge_copies(state, {each.info.name: by_function[each.id] for each in functions if each.exists})


def mark_awaited(state: State, items: Iterable[bytes]) -> dict[bytes, Membership]:
    """Give them an AWAITED place that is up to date, and return it. An unknown item has none."""
    places, changes = {}, []
    for identity, copy in current_copies(state, items).items():
        record = copy.record
        if record.item:
            stamp = record.item.stamp
        elif record.end:
            stamp = layout.time(record.end.at_ms).ljust(STAMP_BYTES, b"\0")
        else:
            continue
        place = _awaited_place(record)
        if place and place.left:
            stamp = max(stamp, (int.from_bytes(place.stamp) + 1).to_bytes(STAMP_BYTES))
        if place is None or place.stamp < stamp:  # it may be that of an earlier item of this id
            change = Record(record.id, groups=(Membership("", AWAITED, 0, stamp),))
            changes.append((identity, change))
            place = _awaited_place(merge(record, change, running=record.item is not None))
        if place:
            places[identity] = place
    merge_records(state, changes)
    return places


def tell_waiters(state: State, timers: list[Timer]) -> None:
    """The timer's handler. Each write of an awaited item's record, or of a waiter's, sets one."""
    accounts = {timer.account for timer in timers}
    room = dict.fromkeys(accounts, max(1, _TOLD_ITEMS // len(accounts)))
    distinct = list({timer.subject: timer for timer in timers}.values())
    for timer in distinct:
        if room[timer.account] <= 0:
            state.timers.set(*timer)
        elif len(timer.subject) != layout.IDENTITY_BYTES:
            room[timer.account] -= _review(state, timer.subject)
        else:
            room[timer.account] -= _LEAST_WORK + _tell(state, timer.subject, room[timer.account])


def _review(state: State, subject: bytes) -> int:
    """Set timers for a page of an account's awaited items. The subject says where to begin.

    Markers come ahead of a move, and their timers are dropped until the account lives here.
    """
    items = waiters.awaited_items(state.tx, subject, _TOLD_ITEMS)
    for item in dict.fromkeys(items):
        state.timers.set(waiters.WAITERS_TIMER, state.now_ms, item)
    if len(items) == _TOLD_ITEMS:
        state.timers.set(waiters.WAITERS_TIMER, state.now_ms, items[-1] + b"\xff")
    return _LEAST_WORK + len(items)


def _tell(state: State, item: bytes, room: int) -> int:
    """Return how many waiters it has told."""
    tx = state.tx
    tx.clear(waiters.untold_key(item))
    arriving = state.account(item[: layout.ACCOUNT_BYTES]).known_home.arriving
    (found,) = waiters.read_waiters(tx, [item], room)
    if not found:
        if arriving:  # so may its waiters be
            state.timers.set(waiters.WAITERS_TIMER, again_ms(state), item)
        else:
            _let_go(state, item)
        return 0
    news = mark_awaited(state, [item]).get(item)
    if news is None and arriving:
        state.timers.set(waiters.WAITERS_TIMER, again_ms(state), item)
        return 0
    news = news or _LONG_OVER
    if not news.ending:
        (found,) = waiters.read_waiters(tx, [item], room, dead=not news.dead)
    for key in found:
        tx.clear(key)  # the merge writes the row that it needs
    changes = []
    for identity, copy in current_copies(state, map(waiters.waiter_in, found)).items():
        record, function = copy.record, identity[: layout.FUNCTION_BYTES]
        if record.item and record.closes(record.item):
            continue  # it was replaced as it ran, and the end of its lease sets the timer again
        places = (x for x in record.groups if waiters.awaited_by(function, x) == item)
        if told := tuple(_told(each, news) for each in places if not each.ending):
            changes.append((identity, Record(record.id, groups=told)))
    merge_records(state, changes)
    if len(found) == room:
        state.timers.set(waiters.WAITERS_TIMER, state.now_ms, item)
        if news.turns:
            tx.set(waiters.untold_key(item), b"")
    return len(found)


def _told(place: Membership, news: Membership) -> Membership:
    """A skipped member counts as skipped if its stand-in completes, but shares its failure."""
    skipped = news.ending == Ending.COMPLETED and not place.function
    return replace(place.with_death(news.dead), ending=Ending.SKIPPED if skipped else news.ending)


def _let_go(state: State, item: bytes) -> None:
    """Nothing waits for it. Cancel it if it was spared only for those that did."""
    copy = current_copies(state, [item]).get(item)
    if copy is None or (place := _awaited_place(record := copy.record)) is None or place.ending:
        return
    if place.awaits:
        merge_records(state, [(item, Record(record.id, groups=(place.leaving(),)))])
    elif record.item and not place.turns:  # a dead letter stays, and a redrive has its own reason
        own = [x for x in record.groups if x.group and stamp_ms(x.stamp) > record.closed_until_ms]
        if own and all(each.left for each in own):
            mark = ending_mark(record.item, state.now_ms, state.window_ms)
            merge_records(state, [(item, Record(record.id, cancelled=mark))])


def _awaited_place(record: Record) -> Membership | None:
    return next((each for each in record.groups if each.index == AWAITED), None)
