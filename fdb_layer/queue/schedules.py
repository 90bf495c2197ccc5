"""Storing schedules. Each has one row, and a timer for its next tick unless a pause holds it."""

from collections.abc import Iterable, Sequence

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.timers import TICK
from fairlane.schemas.messages import Part, pack
from fairlane.schemas.schedules import ScheduleState

decode_schedule = msgspec.msgpack.Decoder(ScheduleState).decode


def read_schedules(unit: UnitOfWork, nodes: Iterable[bytes]) -> dict[bytes, ScheduleState]:
    nodes = list(nodes)
    values = unit.tx.get_many([layout.SCHEDULES + node for node in nodes])
    return {node: decode_schedule(x) for node, x in zip(nodes, values, strict=True) if x}


def merge_schedules(unit: UnitOfWork, parts: Sequence[Part]) -> None:
    """From events, a move or a replay, into functions that exist."""
    work = [
        (part.name, layout.schedule_id(layout.function_id(part.name), state.id), state)
        for part in parts
        for state in part.schedules
    ]
    if not work:
        return
    stored = read_schedules(unit, (node for _, node, _ in work))
    for name, node, state in work:
        old = stored.get(node)
        stored[node] = new = old.merge(state) if old else state
        if new == old:
            continue
        unit.tx.set(layout.SCHEDULES + node, pack(new))
        if old and old.progress.paused_ms:
            unit.tx.clear(layout.PAUSED_SCHEDULES + node)  # its timer finds any pause again
        if old and (due_ms := old.known_due_ms(name)):
            unit.timers.cancel(TICK, due_ms, node)
        if new.rule:
            unit.timers.set(TICK, new.known_due_ms(name) or unit.now_ms, node)
        else:
            unit.sweep_index.add(layout.SCHEDULES + node, new.needed_until_ms + unit.window_ms)
