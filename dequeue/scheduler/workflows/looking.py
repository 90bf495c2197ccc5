"""The timer of a run: waking it, or taking its children, signals and steps with it."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies, merge_copies, write_record
from fairlane.dequeue.scheduler.purged import covering_purge
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.mailboxes import is_waiting, uncount_signals
from fairlane.dequeue.scheduler.workflows.notes import is_called_off
from fairlane.dequeue.scheduler.workflows.parking import wake
from fairlane.dequeue.scheduler.workflows.signals import keys_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import BROODS, LETTERS, RUN_TIMER, page_keys
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.flows import NO_FLOW, Journal
from fairlane.schemas.records import Copy, FunctionName, ItemState, Mark, Record
from fairlane.schemas.stamps import STAMP_BYTES

_ROOM = 400  # records that one round cancels or removes, whatever the number of its runs
_LEAST_ROOM = 10  # of an account


def look_at_runs(state: State, timers: list[Timer]) -> None:
    runs = {timer.subject: timer for timer in timers}
    state.load_functions(run[: layout.FUNCTION_BYTES] for run in runs)
    accounts = {timer.account for timer in timers}
    room = dict.fromkeys(accounts, max(_LEAST_ROOM, _ROOM // len(accounts)))
    for run, copy in current_copies(state, runs).items():
        function, record, timer = (
            state.functions[run[: layout.FUNCTION_BYTES]],
            copy.record,
            runs[run],
        )
        if record.lacks_payload or not (journal := record.journal):
            continue
        if is_called_off(record):
            left = room[timer.account]
            left -= _cancel_children(state, function, run, journal, left)
            if left > 0 and record.item is None and _is_purged(state, function, record, journal):
                left -= _forget(state, function, run, record, journal, left)
            if left <= 0:
                state.timers.set(RUN_TIMER, state.now_ms, run)
            room[timer.account] = left
        elif parked := record.parked:
            wake(state, function, record, parked)


def _cancel_children(
    state: State, function: Function, run: bytes, journal: Journal, room: int
) -> int:
    """Return how much work it was. Each child that is a run then cancels its own."""
    if room <= 0 or not journal.children:
        return 0
    rows = state.tx.scan(layout.under(layout.MAILBOXES + run + BROODS, room))
    identities = [function.id + key[len(layout.MAILBOXES + run + BROODS) :] for key, _ in rows]
    waiters = current_copies(state, identities)
    work = 0
    ids: dict[FunctionName, list[str]] = defaultdict(list)
    for (key, value), identity in zip(rows, identities, strict=True):
        if work >= room:
            break
        flow = (waiters[identity].record.flow if identity in waiters else None) or NO_FLOW
        brood, done = flow.brood, int.from_bytes(value)
        if brood is None or flow.parent is None or flow.parent.stamp != journal.text.stamp:
            state.tx.clear(key)
            work += 1
            continue
        end = min(brood.size, done + room - work)
        name = function.info.name._replace(function=brood.function)
        ids[name] += [f"{brood.prefix}/{index}" for index in range(done, end)]
        work += end - done
        if end < brood.size:
            state.tx.set(key, end.to_bytes(4))
        else:
            state.tx.clear(key)
    mark = Mark(state.now_ms + state.window_ms, state.now_ms)
    arriving = function.account.known_home.arriving  # a child may then be on its way
    for name, own in ids.items():
        identities = [layout.function_id(name) + layout.digest(each) for each in own]
        found = current_copies(state, identities)
        live = [
            Copy(Record(child, cancelled=mark))
            for child, identity in zip(own, identities, strict=True)
            if (found[identity].record.item if identity in found else arriving)
        ]
        if live:
            merge_copies(state, {name: live})
    return work


def _is_purged(state: State, function: Function, record: Record, journal: Journal) -> bool:
    key = history.key if (history := record.own_history) else ""
    return bool(covering_purge(state, function, ItemState(journal.text.stamp, 0, 0, key or None)))


def _forget(
    state: State, function: Function, run: bytes, record: Record, journal: Journal, room: int
) -> int:
    """Remove a purged run's signals, and then its journal. Return how much work it was."""
    rows = state.tx.scan(layout.under(layout.MAILBOXES + run + LETTERS, room))
    until = layout.time(record.end.at_ms + 1 if record.end else 0)
    rows = [(key, value) for key, value in rows if key[-STAMP_BYTES:] < until]
    keys = [key for key, _ in rows]
    letters = current_copies(state, [function.id + value for _, value in rows]).values()
    keys += [key for each in letters for key in keys_of(function.id, each.record)]
    uncount_signals(state, Counter(run for each in letters if is_waiting(each.record)))
    if len(rows) < room:
        keys += page_keys(function.id, journal.text)
        flow = replace(record.flow or NO_FLOW, journal=None, parked=None)
        write_record(state, function, run, replace(record, flow=flow), None)
    for key in keys:
        state.tx.clear(key)
    return len(keys)
