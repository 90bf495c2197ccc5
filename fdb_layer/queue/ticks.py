"""Turning schedules' ticks into items, and holding them back during a pause.

One transaction stores a tick's item, the schedule's progress and a message for the log. So no tick
is lost or made twice, and a replay can make the item again.
"""

import logging
from collections import Counter, defaultdict
from zoneinfo import ZoneInfoNotFoundError

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox.intake import InboxIntake
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.intake import land
from fairlane.fdb_layer.queue.items import decode_record, waiting_key
from fairlane.fdb_layer.queue.purged import with_purge
from fairlane.fdb_layer.queue.schedules import read_schedules
from fairlane.fdb_layer.queue.scope import Scope, settings_in
from fairlane.fdb_layer.queue.skipping import Dropped, skip_items
from fairlane.fdb_layer.timers import RESUME, TICK, Timer
from fairlane.schemas.events import CatchUp
from fairlane.schemas.messages import Ticked, pack
from fairlane.schemas.schedules import OUTAGE_MS, Progress, ScheduleState
from fairlane.schemas.stamps import Stamped

logger = logging.getLogger(__name__)

# What one transaction makes, in ticks with small data, and what one schedule may have of that.
_ROOM = 500
_ROOM_OF_ONE = 100
_SMALL_DATA_BYTES = 2_000
_SEARCH_COST = 5  # of finding the last ticks that an outage has missed, plus one for two found

_RESUMED_ROWS = 1_000
_MOVE_WAIT_MS = 1_000
_ZONE_WAIT_MS = 60_000

# A change of defaults visits no account, so a scope that inherits its pause is looked at again.
_INHERITED_PAUSE_MS = 30_000


def make_ticks(unit: UnitOfWork, timers: list[Timer]) -> None:
    states = read_schedules(unit, {timer.subject: None for timer in timers})
    states = {node: state for node, state in states.items() if state.rule}
    unit.load_functions({node[: layout.FUNCTION_BYTES]: 0 for node in states})
    pauses, busy = find_pauses(unit, states), _still_busy(unit, states)
    crowding = Counter(timer.account for timer in timers)
    ticks = _Ticks(unit)
    for timer in sorted(timers, key=lambda each: crowding[each.account]):
        node = timer.subject
        if (state := states.pop(node, None)) is None:
            continue
        function = unit.functions[node[: layout.FUNCTION_BYTES]]
        try:
            due_ms = state.next_due_ms(function.info.name)
        except ZoneInfoNotFoundError as error:  # though the processor's host has it
            account = function.info.name.account
            logger.error("a schedule of `%s` waits: %s; upgrade tzdata", account, error.args[0])
            unit.timers.set(TICK, unit.now_ms + _ZONE_WAIT_MS, node)
            continue
        if due_ms is None:
            continue
        if due_ms > unit.now_ms:
            unit.timers.set(TICK, due_ms, node)
        elif function.account.known_home.awaits(function.id):
            # The database that it comes from may have made this tick.
            unit.timers.set(TICK, unit.now_ms + _MOVE_WAIT_MS, node)
        elif node in pauses:
            paused = Progress(paused_ms=due_ms - state.offset_ms(function.info.name))
            _store(unit, node, state, paused)
            unit.tx.set(layout.PAUSED_SCHEDULES + node, b"")
            _watch_inherited_pause(unit, unit.scope(pauses[node]))
        elif ticks.room <= 0:
            unit.timers.set(*timer)
        else:
            ticks.add(function, node, state, node in busy)
    ticks.store()


def resume_schedules(unit: UnitOfWork, timers: list[Timer]) -> None:
    """Give timers back to the paused schedules of scopes whose pause may have ended."""
    size, room = layout.SCHEDULE_BYTES, _RESUMED_ROWS
    # Where one transaction was not enough, the schedule to go on from follows the scope.
    places = [(x[:-size], x[-size:]) if len(x) > size else (x, b"") for _, _, x in timers]
    prefixes = [layout.PAUSED_SCHEDULES + node[: layout.FUNCTION_BYTES] for node, _ in places]
    firsts = unit.tx.scan_many([layout.under(prefix, 1) for prefix in prefixes])
    for timer, (node, begin), prefix, first in zip(timers, places, prefixes, firsts, strict=True):
        if not first:
            continue
        if room <= 0:
            unit.timers.set(*timer)
            continue
        if len(node) >= layout.FUNCTION_BYTES:
            unit.function(node[: layout.FUNCTION_BYTES])
        if (scope := unit.scope(node)).settings.paused:
            _watch_inherited_pause(unit, scope)
            continue
        rows = unit.tx.scan(layout.under(prefix, room + 1, layout.PAUSED_SCHEDULES + begin))
        for key, _ in rows[:room]:
            unit.tx.clear(key)
            unit.timers.set(TICK, unit.now_ms, key[1:])
        if len(rows) > room:
            unit.timers.set(RESUME, unit.now_ms, node + rows[room][0][1:])
        room -= len(rows)


def find_pauses(unit: UnitOfWork, states: dict[bytes, ScheduleState]) -> dict[bytes, bytes]:
    """For each schedule that is paused, the id of the scope that is. Their functions are loaded."""
    environments = list({node[: layout.ENVIRONMENT_BYTES]: None for node in states})
    values = unit.tx.get_many([layout.scope_prefix(x) + layout.SETTINGS for x in environments])
    paused = {x for x, value in zip(environments, values, strict=True) if settings_in(value).paused}
    keys = {
        node: layout.key_queue_id(function.id, state.rule.key)
        for node, state in states.items()
        for function in [unit.functions[node[: layout.FUNCTION_BYTES]]]
        if state.rule and state.rule.key is not None and function.info.tailored
    }
    unit.load_key_queues(dict.fromkeys(keys.values(), 0))
    found = {}
    for node in states:
        function = unit.functions[node[: layout.FUNCTION_BYTES]]
        scopes = [function.account, function]
        scopes += [unit.key_queue(keys[node])] if node in keys else []
        if scope := next((each for each in scopes if each.settings.paused), None):
            found[node] = scope.id
        elif node[: layout.ENVIRONMENT_BYTES] in paused:
            found[node] = node[: layout.ENVIRONMENT_BYTES]
    return found


def _watch_inherited_pause(unit: UnitOfWork, scope: Scope) -> None:
    if scope.inherited.settings.paused:
        # At a round time, so that all its schedules share one timer.
        due_ms = unit.now_ms + _INHERITED_PAUSE_MS - unit.now_ms % _INHERITED_PAUSE_MS
        unit.timers.set(RESUME, due_ms, scope.id)


def _still_busy(unit: UnitOfWork, states: dict[bytes, ScheduleState]) -> set[bytes]:
    """Those that skip overlaps, and whose last tick is waiting or running."""
    keys = {
        node: layout.record_key(node[: layout.FUNCTION_BYTES], state.tick_id(made_ms))
        for node, state in states.items()
        if state.rule and state.rule.overlap == "skip" and (made_ms := state.progress.made_ms)
    }
    return {
        node
        for node, value in zip(keys, unit.tx.get_many(list(keys.values())), strict=True)
        if value and _is_busy(unit, unit.functions[node[: layout.FUNCTION_BYTES]], value)
    }


def _is_busy(unit: UnitOfWork, function: Function, stored: bytes) -> bool:
    """A tick that has been cancelled or purged counts only while it runs."""
    record = decode_record(stored)
    if record.item is None or record.item.dead:
        return False
    if not with_purge(unit, function, record).closes(record.item):
        return True
    waiting = unit.tx.get(waiting_key(function.id, record, record.item), snapshot=True)
    return waiting is None and not unit.inbox.find(function.id + layout.digest(record.id))


def _least_catch_up(unit: UnitOfWork, function: Function, state: ScheduleState) -> CatchUp:
    """For a late schedule. A wait for a move, or behind other ticks, is no outage."""
    name, home = function.info.name, function.account.known_home
    moving = home.state == "incoming" or any(
        move.outcome == "completed" and move.ended_ms > unit.now_ms - OUTAGE_MS
        for move in home.history
    )
    if moving and not state.has_missed(name, home.moved_ms):
        return "all"
    # Not all, or schedules that tick faster than the database can follow would never catch up.
    return "none" if state.has_missed(name, unit.timers.busy_since_ms) else "latest"


def _store(unit: UnitOfWork, node: bytes, state: ScheduleState, more: Progress) -> ScheduleState:
    state = replace(state, progress=state.progress.merge(more))
    unit.tx.set(layout.SCHEDULES + node, pack(state))
    return state


class _Ticks:
    """Those of one transaction."""

    def __init__(self, unit: UnitOfWork) -> None:
        self.room = _ROOM
        self._unit = unit
        self._enqueues: dict[str, list[Stamped]] = defaultdict(list)
        self._dropped: list[Dropped] = []

    def add(self, function: Function, node: bytes, state: ScheduleState, busy: bool) -> None:
        unit, name, rule = self._unit, function.info.name, state.rule
        assert rule is not None
        if state.has_missed(name, unit.now_ms):
            times, done_ms = state.owed(name, unit.now_ms, _least_catch_up(unit, function, state))
            self.room -= _SEARCH_COST + (len(times) // 2 if rule.timing.cron else 0)
        else:
            times, done_ms = state.owed(name, unit.now_ms)
        cost = 1 + len(rule.data) // _SMALL_DATA_BYTES
        if len(times) > (most := max(1, _ROOM_OF_ONE // cost)):
            times, done_ms = times[:most], times[most - 1]
        self.room -= cost * max(1, len(times))
        made, made_ms = [], state.progress.made_ms
        for time_ms in times:
            tick = state.tick(name, time_ms)
            if busy:
                item_id, by = state.tick_id(time_ms), state.tick_id(made_ms)
                self._dropped.append(Dropped(name, item_id, tick.stamp, "overlap", by))
            else:
                self._enqueues[name.account].append(tick)
                made.append(time_ms)
                made_ms, busy = time_ms, rule.overlap == "skip"
        state = _store(unit, node, state, Progress(done_ms, made_ms))
        unit.outbox.add(Ticked(name, function.account.known_home.since, state, made))
        if due_ms := state.next_due_ms(name):
            # One that is still behind goes to the back of the line.
            unit.timers.set(TICK, max(due_ms, unit.now_ms), node)

    def store(self) -> None:
        if self._enqueues:
            inbox = InboxIntake(self._unit)
            for account, own in self._enqueues.items():
                inbox.known_owner(account, own)  # saves reading its terms again
            land(self._unit, inbox.admit(self._enqueues))
        skip_items(self._unit, self._dropped)
