"""Storing schedules. Each has one row, and a timer for its next tick unless a pause holds it."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_schedule
from fairlane.fdb_layer.timers import TICK, Timer
from fairlane.schemas.messages import Part, Ticked, pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.schedules import Progress, ScheduleState
from fairlane.schemas.stamps import stamp_ms


def read_schedules(state: State, nodes: Iterable[bytes]) -> dict[bytes, ScheduleState]:
    nodes = list(nodes)
    values = state.tx.get_many([layout.SCHEDULES + node for node in nodes])
    return {node: decode_schedule(x) for node, x in zip(nodes, values, strict=True) if x}


def merge_schedules(state: State, parts: Sequence[Part], *, replaying: bool = False) -> None:
    """From events, a move or a replay, into functions that exist."""
    work = [
        (part.name, layout.schedule_id(layout.function_id(part.name), schedule.row_name), schedule)
        for part in parts
        for schedule in part.schedules
    ]
    if not work:
        return
    stored = read_schedules(state, (node for _, node, _ in work))
    for name, node, schedule in work:
        old = stored.get(node)
        new = old.merge(schedule) if old else schedule
        # A replay lands a schedule's events in order, so one that comes late was never in force.
        if old and old.timing != schedule.timing and (old.stamp < schedule.stamp or not replaying):
            new = _close(state, name, min(old, schedule, key=lambda x: x.stamp), new, replaying)
        stored[node] = new
        if new == old:
            continue
        state.tx.set(layout.SCHEDULES + node, pack(new))
        if old and old.progress.paused_ms:
            state.tx.clear(layout.PAUSED_SCHEDULES + node)  # its timer finds any pause again
        if old and (due_ms := old.known_due_ms(name)):
            state.timers.cancel(TICK, due_ms, node)
        if new.rule:
            due_ms = None if new.clock_step(state.now_ms) else new.known_due_ms(name)
            state.timers.set(TICK, due_ms or state.now_ms, node)
        else:
            state.sweep_index.add(layout.SCHEDULES + node, new.needed_until_ms + state.window_ms)


def wake_set_back(state: State, timers: Sequence[Timer]) -> None:
    """Bring forward the timers of schedules that a step of the clock would stop."""
    schedules = read_schedules(state, (timer.subject for timer in timers))
    for timer in timers:
        if (schedule := schedules.get(timer.subject)) and schedule.clock_step(state.now_ms):
            state.timers.cancel(*timer)
            state.timers.set(TICK, state.now_ms, timer.subject)


def end_remnant(state: State, name: FunctionName, node: bytes, remnant: ScheduleState) -> None:
    """It has made its ticks. The log is told, so that no later replay makes a remnant again."""
    state.tx.clear(layout.SCHEDULES + node)
    _log_progress(state, name, remnant.id, Progress(closed=layout.after(remnant.stamp)))


def _close(
    state: State, name: FunctionName, older: ScheduleState, new: ScheduleState, replaying: bool
) -> ScheduleState:
    """End the older rule, and tell the log, which then has every tick that the rule has made.

    A replay that has not been told may lack some. It keeps a remnant of the rule, to make them.
    """
    if older.rule is None or older.stamp < new.progress.closed:
        return new
    remnant = replace(older, progress=new.progress, ends_ms=stamp_ms(new.since))
    new = replace(new, progress=replace(new.progress, closed=new.since))
    if replaying:
        merge_schedules(state, [Part(name, schedules=[remnant])])
    else:
        _log_progress(state, name, new.id, new.progress)
    return new


def _log_progress(state: State, name: FunctionName, id: str, progress: Progress) -> None:
    since = state.named(name).account.known_home.since
    state.outbox.add(Ticked(name, since, ScheduleState(id, progress=progress), []))
