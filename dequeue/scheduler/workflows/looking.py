"""The timer of a run: waking it, or taking its children, signals and steps with it."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import current_copies, merge_copies, write_record
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.mailboxes import is_waiting, uncount_signals
from fairlane.dequeue.scheduler.workflows.notes import began_ms, is_called_off, is_purged
from fairlane.dequeue.scheduler.workflows.parking import wake
from fairlane.dequeue.scheduler.workflows.signals import keys_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import BROODS, LETTERS, RUN_TIMER, page_keys
from fairlane.fdb_layer.results import kept_prefix
from fairlane.fdb_layer.timers import Timer
from fairlane.schemas.flows import NO_FLOW, Flow
from fairlane.schemas.records import Copy, FunctionName, Mark, Record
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
        if record.lacks_payload:
            continue
        if is_called_off(record) or is_purged(record):
            left = room[timer.account]
            left -= _cancel_children(state, function, run, record, left)
            if left > 0 and record.item is None and is_purged(record):
                left -= _forget(state, function, run, record, left)
            if left <= 0:
                state.timers.set(RUN_TIMER, state.now_ms, run)
            room[timer.account] = left
        elif parked := record.parked:
            wake(state, function, record, parked)


def _cancel_children(
    state: State, function: Function, run: bytes, record: Record, room: int
) -> int:
    """Return how much work it was. Each child that is a run then cancels its own."""
    if room <= 0 or not (journal := record.journal) or not journal.children:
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
    for name, own in ids.items():
        _disown(state, function, name, own, is_purged(record))
    return work


def _disown(
    state: State, function: Function, name: FunctionName, ids: list[str], purged: bool
) -> None:
    """Cancel the children that have not ended, and flag those that have more to let go of."""
    home, node = function.account.known_home, layout.function_id(name)
    found = current_copies(state, [node + layout.digest(each) for each in ids])
    copies, ended = [], []
    for child_id in ids:
        child = found.get(node + layout.digest(child_id), Copy(Record(""))).record
        at_ms = max(state.now_ms, began_ms(child))
        flagged = Record(child_id, flow=Flow(purged_ms=at_ms * purged, disowned_ms=at_ms))
        if child.item or (home.arriving and not child.id):  # it may be on its way
            copies.append(Copy(replace(flagged, cancelled=Mark(at_ms + state.window_ms, at_ms))))
        elif child.id and (purged or (child.journal and child.journal.children)):
            ended.append(flagged)
    if ended:
        state.outbox.add_records(name, home.since, ended)  # the merge logs only the cancels
    if copies or ended:
        merge_copies(state, {name: [*copies, *map(Copy, ended)]})


def _forget(state: State, function: Function, run: bytes, record: Record, room: int) -> int:
    """Remove a purged run's signals, and then its journal. Return how much work it was."""
    flow = record.flow or NO_FLOW
    rows = state.tx.scan(layout.under(layout.MAILBOXES + run + LETTERS, room))
    until = layout.time(max(flow.purged_ms, record.end.at_ms if record.end else 0) + 1)
    rows = [(key, value) for key, value in rows if key[-STAMP_BYTES:] < until]
    keys = [key for key, _ in rows]
    letters = current_copies(state, [function.id + value for _, value in rows]).values()
    keys += [key for each in letters for key in keys_of(function.id, each.record)]
    uncount_signals(state, Counter(run for each in letters if is_waiting(each.record)))
    if len(rows) < room:
        keys += page_keys(function.id, flow.journal.text) if flow.journal else ()
        bare = replace(record, flow=replace(flow, journal=None, parked=None))
        if flow.disowned_ms and (history := record.history) and history.kept_size:
            prefix = kept_prefix(function.id, history)
            state.tx.clear_range(prefix, layout.end_of(prefix))
            bare = replace(bare, history=replace(history, result_size=0, data_size=0))
        if bare != record:
            write_record(state, function, run, bare, None)
    for key in keys:
        state.tx.clear(key)
    return len(keys)
