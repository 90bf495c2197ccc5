"""Turning schedules' ticks into items, and holding them back during a pause.

One round stores a tick's item, the schedule's progress and a message for the log. So no tick
is lost or made twice, and a replay can make the item again.
"""

import logging
from collections import Counter, defaultdict
from zoneinfo import ZoneInfoNotFoundError

from msgspec.structs import replace

from fairlane.dequeue.scheduler.exclusion import resolve_keys
from fairlane.dequeue.scheduler.items import current_copies, merge_copies
from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.purged import with_purge
from fairlane.dequeue.scheduler.schedules import read_schedules
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.scheduler.skipping import Dropped, skip_items
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.held import has_held
from fairlane.fdb_layer.timers import RESUME, TICK, Timer
from fairlane.schemas.events import CatchUp, Enqueue
from fairlane.schemas.messages import Ticked, pack
from fairlane.schemas.records import Copy, FunctionName, Record, copy_of
from fairlane.schemas.schedules import OUTAGE_MS, Progress, ScheduleState

logger = logging.getLogger(__name__)

# What one round makes, in ticks with small data, and what one schedule may have of that.
_ROOM = 500
_ROOM_OF_ONE = 100
_SMALL_DATA_BYTES = 2_000
_SEARCH_COST = 5  # of finding the last ticks that an outage has missed, plus one for two found

_RESUMED_ROWS = 1_000
_MOVE_WAIT_MS = 1_000
_ZONE_WAIT_MS = 60_000

# A change of defaults visits no account, so a scope that inherits its pause is looked at again.
_INHERITED_PAUSE_MS = 30_000


def make_ticks(state: State, timers: list[Timer]) -> None:
    schedules = read_schedules(state, {timer.subject: None for timer in timers})
    schedules = {node: schedule for node, schedule in schedules.items() if schedule.rule}
    state.load_functions(node[: layout.FUNCTION_BYTES] for node in schedules)
    pauses, busy = find_pauses(state, schedules), _still_busy(state, schedules)
    crowding = Counter(timer.account for timer in timers)
    ticks = _Ticks(state)
    for timer in sorted(timers, key=lambda each: crowding[each.account]):
        node = timer.subject
        if (schedule := schedules.pop(node, None)) is None:
            continue
        function = state.functions[node[: layout.FUNCTION_BYTES]]
        try:
            due_ms = schedule.next_due_ms(function.info.name)
        except ZoneInfoNotFoundError as error:  # though the processor's host has it
            account = function.info.name.account
            logger.error("a schedule of `%s` waits: %s; upgrade tzdata", account, error.args[0])
            state.timers.set(TICK, state.now_ms + _ZONE_WAIT_MS, node)
            continue
        if due_ms is None:
            continue
        if due_ms > state.now_ms:
            state.timers.set(TICK, due_ms, node)
        elif _awaits_its_past(state, function, schedule):
            state.timers.set(TICK, state.now_ms + _MOVE_WAIT_MS, node)
        elif node in pauses:
            paused = Progress(paused_ms=due_ms - schedule.offset_ms(function.info.name))
            _store(state, node, schedule, paused)
            state.tx.set(layout.PAUSED_SCHEDULES + node, b"")
            _watch_inherited_pause(state, state.scope(pauses[node]))
        elif ticks.room <= 0:
            state.timers.set(*timer)
        else:
            ticks.add(function, node, schedule, node in busy)
    ticks.store()


def resume_schedules(state: State, timers: list[Timer]) -> None:
    """Give timers back to the paused schedules of scopes whose pause may have ended."""
    size, room = layout.SCHEDULE_BYTES, _RESUMED_ROWS
    # Where one round was not enough, the schedule to go on from follows the scope.
    places = [(x[:-size], x[-size:]) if len(x) > size else (x, b"") for _, _, x in timers]
    prefixes = [layout.PAUSED_SCHEDULES + node[: layout.FUNCTION_BYTES] for node, _ in places]
    firsts = state.tx.scan_many([layout.under(prefix, 1) for prefix in prefixes])
    for timer, (node, begin), prefix, first in zip(timers, places, prefixes, firsts, strict=True):
        if not first:
            continue
        if room <= 0:
            state.timers.set(*timer)
            continue
        if (scope := state.scope(node)).settings.paused:
            _watch_inherited_pause(state, scope)
            continue
        rows = state.tx.scan(layout.under(prefix, room + 1, layout.PAUSED_SCHEDULES + begin))
        for key, _ in rows[:room]:
            state.tx.clear(key)
            state.timers.set(TICK, state.now_ms, key[1:])
        if len(rows) > room:
            state.timers.set(RESUME, state.now_ms, node + rows[room][0][1:])
        room -= len(rows)


def find_pauses(state: State, schedules: dict[bytes, ScheduleState]) -> dict[bytes, bytes]:
    """For each schedule that is paused, the id of the scope that is. Their functions are loaded."""
    scopes = {}
    for node, schedule in schedules.items():
        function = state.functions[node[: layout.FUNCTION_BYTES]]
        key = schedule.rule.key if schedule.rule and function.info.keyed else None
        scopes[node] = function, None if key is None else layout.key_queue_id(function.id, key)
    state.load_queues(queue for _, queue in scopes.values() if queue)
    found = {}
    for node, (function, queue) in scopes.items():
        levels = function.account, function, function.queues.get(queue or b""), function.environment
        if scope := next((each for each in levels if each and each.settings.paused), None):
            found[node] = scope.id
    return found


def _awaits_its_past(state: State, function: Function, schedule: ScheduleState) -> bool:
    """Whether a move or a replay may yet show that this tick was made, or is not its first."""
    home = function.account.known_home
    if home.awaits(function.id):
        return True
    if not home.arriving or schedule.progress.done_ms:
        return False
    # In this order, since a held event leaves for the arrivals.
    return has_held(state.tx, function.id) or bool(state.tx.scan(layout.under(layout.ARRIVALS, 1)))


def _watch_inherited_pause(state: State, scope: Scope) -> None:
    if scope.inherited.settings.paused:
        # At a round time, so that all its schedules share one timer.
        due_ms = state.now_ms + _INHERITED_PAUSE_MS - state.now_ms % _INHERITED_PAUSE_MS
        state.timers.set(RESUME, due_ms, scope.id)


def _still_busy(state: State, schedules: dict[bytes, ScheduleState]) -> set[bytes]:
    """Those that skip overlaps, and whose last tick is waiting or running."""
    last = {
        node[: layout.FUNCTION_BYTES] + layout.digest(schedule.tick_id(made_ms)): node
        for node, schedule in schedules.items()
        if schedule.rule and schedule.rule.overlap == "skip"
        if (made_ms := schedule.progress.made_ms)
    }
    found = current_copies(state, last)
    return {last[x] for x, copy in found.items() if _is_busy(state, x, copy.record)}


def _is_busy(state: State, identity: bytes, record: Record) -> bool:
    """A tick that has been cancelled or purged counts only while it runs."""
    function = state.functions[identity[: layout.FUNCTION_BYTES]]
    if record.item is None or record.item.dead:
        return False
    return identity in function.leases or not with_purge(state, function, record).closes(
        record.item
    )


def _least_catch_up(state: State, function: Function, schedule: ScheduleState) -> CatchUp:
    """For a late schedule. A wait for a move, or behind other ticks, is no outage."""
    name, home = function.info.name, function.account.known_home
    moving = home.state == "incoming" or any(
        move.outcome == "completed" and move.ended_ms > state.now_ms - OUTAGE_MS
        for move in home.history
    )
    if moving and not schedule.has_missed(name, home.moved_ms):
        return "all"
    # Not all, or schedules that tick faster than the database can follow would never catch up.
    return "none" if schedule.has_missed(name, state.timers.busy_since_ms) else "latest"


def _store(state: State, node: bytes, schedule: ScheduleState, more: Progress) -> ScheduleState:
    schedule = replace(schedule, progress=schedule.progress.merge(more))
    state.tx.set(layout.SCHEDULES + node, pack(schedule))
    return schedule


class _Ticks:
    """Those of one round."""

    def __init__(self, state: State) -> None:
        self.room = _ROOM
        self._state = state
        self._copies: dict[FunctionName, list[Copy]] = defaultdict(list)
        self._dropped: list[Dropped] = []

    def add(self, function: Function, node: bytes, schedule: ScheduleState, busy: bool) -> None:
        state, name, rule = self._state, function.info.name, schedule.rule
        assert rule is not None
        if schedule.has_missed(name, state.now_ms):
            times, done_ms = schedule.owed(
                name, state.now_ms, _least_catch_up(state, function, schedule)
            )
            self.room -= _SEARCH_COST + (len(times) // 2 if rule.timing.cron else 0)
        else:
            times, done_ms = schedule.owed(name, state.now_ms)
        cost = 1 + len(rule.data) // _SMALL_DATA_BYTES
        if len(times) > (most := max(1, _ROOM_OF_ONE // cost)):
            times, done_ms = times[:most], times[most - 1]
        self.room -= cost * max(1, len(times))
        made, made_ms = [], schedule.progress.made_ms
        for time_ms in times:
            tick = schedule.tick(name, time_ms)
            if busy:
                item_id, by = schedule.tick_id(time_ms), schedule.tick_id(made_ms)
                self._dropped.append(Dropped(name, item_id, tick.stamp, "overlap", by))
            else:
                assert isinstance(tick.event, Enqueue)
                self._copies[name].append(copy_of(tick.event, tick.stamp, state.window_ms))
                made.append(time_ms)
                made_ms, busy = time_ms, rule.overlap == "skip"
        schedule = _store(state, node, schedule, Progress(done_ms, made_ms))
        state.outbox.add(Ticked(name, function.account.known_home.since, schedule, made))
        if due_ms := schedule.next_due_ms(name):
            # One that is still behind goes to the back of the line.
            state.timers.set(TICK, max(due_ms, state.now_ms), node)

    def store(self) -> None:
        merge_copies(self._state, self._copies)
        resolve_keys(self._state, from_events=True)
        skip_items(self._state, self._dropped)
