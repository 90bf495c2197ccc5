"""What follows from a workflow's records as they are written: mailboxes' indexes, and timers."""

from msgspec.structs import replace

from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import BROODS, RUN_TIMER, letters_prefix
from fairlane.schemas.flows import Flow
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

# A move sends markers ahead of their runs, and may then be slow to switch or be called off.
_AHEAD_OF_A_MOVE_MS = 7 * 86_400_000


def noted(state: State, function: Function, identity: bytes, record: Record, flow: Flow) -> Record:
    """The record to write."""
    home = function.account.known_home
    if flow.parent and home.vacated:
        until_ms = max(flow.until_ms, state.now_ms + _AHEAD_OF_A_MOVE_MS)
        record = replace(record, flow=replace(flow, until_ms=until_ms))
    if is_purged(record) or (
        flow.journal and (is_called_off(record) or (home.arriving and record.parked))
    ):
        look_at_run(state, identity)
    if flow.parent is None or flow.page:
        return record
    run = function.id + layout.digest(flow.parent.id)
    if letter := flow.letter:
        key = letters_prefix(run, letter.name) + letter.data.stamp
        if letter.data.size:
            state.tx.set(key, identity[layout.FUNCTION_BYTES :])
            look_at_run(state, run)
        else:
            state.tx.clear(key)
    elif flow.brood:
        state.tx.set(layout.MAILBOXES + run + BROODS + identity[layout.FUNCTION_BYTES :], b"")
        if home.arriving or has_gathered(record):
            look_at_run(state, run)
    return record


def look_at_run(state: State, run: bytes) -> None:
    state.timers.set(RUN_TIMER, state.now_ms, run)


def is_called_off(run: Record) -> bool:
    """Whether it, or a run above it, has been cancelled, purged, discarded or skipped."""
    if run.flow and _holds_for(run, run.flow.disowned_ms):
        return True
    return run.closes(run.item) if run.item else run.ending != "completed"


def is_purged(run: Record) -> bool:
    return bool(run.flow and _holds_for(run, run.flow.purged_ms))


def began_ms(run: Record) -> int:
    """When the identity's latest item was enqueued, or 0 if its marker does not say."""
    latest = run.item or run.own_history or (run.journal and run.journal.text)
    return stamp_ms(latest.stamp) if latest else 0


def _holds_for(run: Record, flagged_ms: int) -> bool:
    return flagged_ms > 0 and began_ms(run) <= flagged_ms


def has_gathered(waiter: Record) -> bool:
    """Whether the group of children that a marker is the `then` of has ended."""
    return not any(each.awaits_group for each in waiter.groups)


def has_its_markers(function: Function) -> bool:
    """False while a move or a replay may have signals or pages of its runs elsewhere."""
    home = function.account.known_home
    return not (home.departed or home.awaits(function.id) or function.info.copying)
