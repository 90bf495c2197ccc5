"""Storing schedules. Each has one row, and a timer for its next tick unless a pause holds it."""

from collections.abc import Iterable, Sequence

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.records import decode_schedule
from fairlane.fdb_layer.timers import TICK
from fairlane.schemas.messages import Part, pack
from fairlane.schemas.schedules import ScheduleState


def read_schedules(state: State, nodes: Iterable[bytes]) -> dict[bytes, ScheduleState]:
    nodes = list(nodes)
    values = state.tx.get_many([layout.SCHEDULES + node for node in nodes])
    return {node: decode_schedule(x) for node, x in zip(nodes, values, strict=True) if x}


def merge_schedules(state: State, parts: Sequence[Part]) -> None:
    """From events, a move or a replay, into functions that exist."""
    work = [
        (part.name, layout.schedule_id(layout.function_id(part.name), schedule.id), schedule)
        for part in parts
        for schedule in part.schedules
    ]
    if not work:
        return
    stored = read_schedules(state, (node for _, node, _ in work))
    for name, node, schedule in work:
        old = stored.get(node)
        stored[node] = new = old.merge(schedule) if old else schedule
        if new == old:
            continue
        state.tx.set(layout.SCHEDULES + node, pack(new))
        if old and old.progress.paused_ms:
            state.tx.clear(layout.PAUSED_SCHEDULES + node)  # its timer finds any pause again
        if old and (due_ms := old.known_due_ms(name)):
            state.timers.cancel(TICK, due_ms, node)
        if new.rule:
            state.timers.set(TICK, new.known_due_ms(name) or state.now_ms, node)
        else:
            state.sweep_index.add(layout.SCHEDULES + node, new.needed_until_ms + state.window_ms)
