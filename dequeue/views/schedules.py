"""Schedules, with each one's last and next tick."""

from typing import NamedTuple

from msgspec import Raw

from fairlane.dequeue.scheduler.ticks import find_pauses
from fairlane.dequeue.views.items import Listed
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.records import decode_schedule
from fairlane.schemas.cron import in_words, knows_zone
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import ScheduleSummary
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.times import to_datetime

_MOST_ROWS = 200  # each may have 16 KiB of data


class FoundSchedule(NamedTuple):
    name: FunctionName
    state: ScheduleState
    paused: bool
    full: bool  # whether its account has reached `max_queued`

    def merge(self, other: "FoundSchedule") -> "FoundSchedule":
        """During a move both databases may know it."""
        state = self.state.merge(other.state)
        return FoundSchedule(self.name, state, self.paused or other.paused, self.full or other.full)

    def summary(self, now_ms: int) -> ScheduleSummary | None:
        """None if it has been unscheduled."""
        state, rule = self.state, self.state.rule
        if rule is None or state.ends_ms < LAST_MS:
            return None
        made_ms, problem = state.progress.made_ms, None
        next_ms = state.known_due_ms(self.name)
        if not knows_zone(zone := rule.timing.timezone or "UTC"):
            problem = f"this host has no time zone `{zone}`; correct the name, or upgrade tzdata"
        elif self.paused and next_ms and next_ms <= now_ms:
            following = next(rule.timing.after(state.last_due_ms(self.name, now_ms)), None)
            next_ms = following and state.due_ms(self.name, following)
        elif self.full and next_ms and next_ms <= now_ms:
            problem = "its account has reached `max_queued`, so its next tick waits"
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
            last_tick_at=to_datetime(state.due_ms(self.name, made_ms)) if made_ms else None,
            next_tick_at=to_datetime(next_ms) if next_ms else None,
            missed=state.progress.missed,
            problem=problem,
            cron_in_words=rule.timing.cron and in_words(rule.timing.cron),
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
    keys = list({layout.FULL + each.account.id for each in functions.values()})
    full = {key[1:] for key, value in zip(keys, unit.tx.get_many(keys), strict=True) if value}
    found = {
        each: FoundSchedule(
            functions[each].info.name, state, each in pauses, functions[each].account.id in full
        )
        for each, state in states.items()
    }
    return found, max(functions) if len(rows) > limit else None
