"""Schedules, with each one's last and next tick."""

from typing import NamedTuple

from msgspec import Raw

from fairlane.dequeue.scheduler.ticks import find_pauses
from fairlane.dequeue.views.items import Listed
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_schedule
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import ScheduleSummary
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.times import to_datetime

_MOST_ROWS = 200  # each may have 16 KiB of data


class FoundSchedule(NamedTuple):
    name: FunctionName
    state: ScheduleState
    paused: bool

    def merge(self, other: "FoundSchedule") -> "FoundSchedule":
        """During a move both databases may know it."""
        return FoundSchedule(self.name, self.state.merge(other.state), self.paused or other.paused)

    def summary(self, now_ms: int) -> ScheduleSummary | None:
        """None if it has been unscheduled."""
        state, rule = self.state, self.state.rule
        if rule is None:
            return None
        made_ms, offset_ms = state.progress.made_ms, state.offset_ms(self.name)
        next_ms = state.known_due_ms(self.name)
        if self.paused and next_ms and next_ms <= now_ms:
            following = next(rule.timing.after(now_ms - offset_ms), None)
            next_ms = following and following + offset_ms
        return ScheduleSummary(
            **self.name._asdict(),
            id=state.id,
            cron=rule.timing.cron,
            timezone=rule.timing.timezone,
            every=rule.timing.every_ms / 1000 or None,
            data=Raw(rule.data),
            key=rule.key,
            priority=rule.priority,
            jitter=rule.jitter_ms / 1000,
            overlap=rule.overlap,
            catch_up=rule.catch_up,
            paused=self.paused,
            last_tick=state.tick_id(made_ms) if made_ms else None,
            last_tick_at=to_datetime(made_ms + offset_ms) if made_ms else None,
            next_tick_at=to_datetime(next_ms) if next_ms else None,
        )


def schedule_page(unit: UnitOfWork, node: bytes, after: bytes, limit: int) -> Listed[FoundSchedule]:
    """Of an account, or of all. It includes those that have been unscheduled."""
    limit = min(limit, _MOST_ROWS)
    begin = layout.after(layout.SCHEDULES + after)
    rows = unit.tx.scan(layout.under(layout.SCHEDULES + node, limit + 1, begin))
    look = look_at(unit)
    look.load_functions(layout.function_of(key) for key, _ in rows[:limit])
    functions = {key[1:]: look.functions[layout.function_of(key)] for key, _ in rows[:limit]}
    states = {
        key[1:]: decode_schedule(value)
        for key, value in rows[:limit]
        if not functions[key[1:]].account.known_home.vacated
    }
    pauses = find_pauses(look, states)
    found = {
        each: FoundSchedule(functions[each].info.name, state, each in pauses)
        for each, state in states.items()
    }
    return found, max(functions) if len(rows) > limit else None
