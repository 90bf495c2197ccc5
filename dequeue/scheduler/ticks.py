"""Turning schedules' ticks into items, and holding them back while they cannot run.

One round stores a tick's item, the schedule's progress and a message for the log. So no tick
is lost or made twice, and a replay can make the item again.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from zoneinfo import ZoneInfoNotFoundError

from fairlane.dequeue.scheduler.exclusion import resolve_keys
from fairlane.dequeue.scheduler.items import current_copies, merge_copies
from fairlane.dequeue.scheduler.limits import UNLIMITED, Scope
from fairlane.dequeue.scheduler.max_queued import RESUME_MS, resume_ms, resume_when_not_full
from fairlane.dequeue.scheduler.purged import with_purge
from fairlane.dequeue.scheduler.schedules import end_remnant, read_schedules
from fairlane.dequeue.scheduler.scopes import Account, Function
from fairlane.dequeue.scheduler.skipping import Dropped, skip_items
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.held import has_held
from fairlane.fdb_layer.timers import RESUME, TICK, Timer
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.fields import CatchUp
from fairlane.schemas.messages import Ticked, pack
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.schedules import OUTAGE_MS, Progress, ScheduleState

logger = logging.getLogger(__name__)

# What one round makes, in ticks with small data, and what one schedule may have of that.
_ROOM = 500
_ROOM_OF_ONE = 100
_SMALL_DATA_BYTES = 2_000
_SEARCH_COST = 5  # of finding missed ticks, plus one for two found and one for each day counted
_DAY_MS = 86_400_000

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
    ticks, resuming = _Ticks(state), _resuming(state, crowding)
    for timer in sorted(timers, key=lambda each: crowding[each.account]):
        node = timer.subject
        if (schedule := schedules.pop(node, None)) is None:
            continue
        function = state.functions[node[: layout.FUNCTION_BYTES]]
        if step := schedule.clock_step(state.now_ms):
            schedule = _store(state, node, schedule, step)
        try:
            time_ms = schedule.next_ms()
        except ZoneInfoNotFoundError as error:  # though the processor's host has it
            account = function.info.name.account
            logger.error("a schedule of `%s` waits: %s; upgrade tzdata", account, error.args[0])
            state.timers.set(TICK, state.now_ms + _ZONE_WAIT_MS, node)
            continue
        if time_ms is None:
            if schedule.ends_ms < LAST_MS:  # a remnant that owes nothing more
                end_remnant(state, function.info.name, node, schedule)
                state.sweep_index.add(layout.FUNCTIONS + function.id, state.now_ms)
        elif (due_ms := schedule.due_ms(function.info.name, time_ms)) > state.now_ms:
            state.timers.set(TICK, due_ms, node)
        elif _awaits_its_past(state, function, schedule):
            state.timers.set(TICK, state.now_ms + _MOVE_WAIT_MS, node)
        elif node in pauses or ticks.places(function.account) <= 0:
            _store(state, node, schedule, Progress(paused_ms=time_ms))
            state.tx.set(layout.PAUSED_SCHEDULES + node, layout.time(due_ms))
            if node in pauses:
                _watch_inherited_pause(state, state.scope(pauses[node]))
            else:
                resume_when_not_full(state, function.account)
        elif (
            timer.account in resuming
            and timer.due_ms == due_ms
            and time_ms > schedule.progress.paused_ms
        ):
            state.timers.set(TICK, resume_ms(state.now_ms) + 1, node)  # behind those that were held
        elif ticks.room <= 0:
            state.timers.set(*timer)
        else:
            ticks.add(function, node, schedule, node in busy)
    ticks.store()


def resume_schedules(state: State, timers: list[Timer]) -> None:
    """Give timers back to the held schedules of scopes that may have resumed, or have room."""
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
        for key, due in rows[:room]:
            state.tx.clear(key)
            # The one that has waited longest goes first, since the room may not be enough for all.
            state.timers.set(TICK, min(int.from_bytes(due), state.now_ms), key[1:])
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


def _resuming(state: State, accounts: Iterable[bytes]) -> set[bytes]:
    """Those that have just had room again under `max_queued`, and may have held schedules."""
    at_ms = resume_ms(state.now_ms)
    timers = [
        Timer(RESUME, due_ms, node)
        for node in accounts
        if state.account(node).settings.max_queued
        for due_ms in (at_ms - RESUME_MS, at_ms)
    ]
    rows = state.tx.get_many([timer.key for timer in timers])
    return {timer.subject for timer, row in zip(timers, rows, strict=True) if row is not None}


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
    schedule = schedule.with_progress(more)
    state.tx.set(layout.SCHEDULES + node, pack(schedule))
    return schedule


class _Ticks:
    """Those of one round."""

    def __init__(self, state: State) -> None:
        self.room = _ROOM
        self._state = state
        self._copies: dict[FunctionName, list[Copy]] = defaultdict(list)
        self._dropped: list[Dropped] = []
        self._made: Counter[Account] = Counter()

    def places(self, account: Account) -> int:
        """How many more items its `max_queued` allows."""
        limit = account.settings.max_queued
        return limit - account.queued - self._made[account] if limit else UNLIMITED

    def add(self, function: Function, node: bytes, schedule: ScheduleState, busy: bool) -> None:
        state, name, rule = self._state, function.info.name, schedule.rule
        assert rule is not None
        times, progress = self._owed(function, schedule)
        cost = 1 + len(rule.data) // _SMALL_DATA_BYTES
        most = max(1, _ROOM_OF_ONE // cost)
        survivor = None  # the one tick that may be live, if they must not overlap
        if rule.overlap == "skip":
            survivor = schedule.progress.made_ms if busy or not times else times[-1]
        else:
            most = min(most, self.places(function.account))
        times, made = times[:most], []
        self.room -= cost * max(1, len(times))
        for time_ms in times:
            tick = schedule.tick(name, time_ms)
            if survivor in (None, time_ms):
                self._copies[name].append(tick)
                made.append(time_ms)
            elif survivor and (item := tick.record.item):
                by = schedule.tick_id(survivor)
                self._dropped.append(Dropped(name, tick.record.id, item.stamp, "overlap", by))
        self._made[function.account] += len(made)
        if times:
            progress = Progress(times[-1], made[-1] if made else 0, missed=progress.missed)
        schedule = _store(state, node, schedule, progress)
        state.outbox.add(Ticked(name, function.account.known_home.since, schedule, made))
        # One that is still behind goes to the back of the line.
        state.timers.set(TICK, max(schedule.next_due_ms(name) or 0, state.now_ms), node)

    def _owed(self, function: Function, schedule: ScheduleState) -> tuple[list[int], Progress]:
        """The times of the ticks to make, and its progress past those that it drops."""
        state, name = self._state, function.info.name
        if not schedule.has_missed(name, state.now_ms):
            return schedule.due_times(name, state.now_ms), schedule.progress
        at_least = _least_catch_up(state, function, schedule)
        times, progress = schedule.caught_up(name, state.now_ms, at_least)
        state.missed_ticks += progress.missed - schedule.progress.missed
        self.room -= _SEARCH_COST
        if schedule.timing and schedule.timing.cron:
            days = (progress.done_ms - (schedule.next_ms() or 0)) // _DAY_MS
            self.room -= len(times) // 2 + max(0, days)
        return times, progress

    def store(self) -> None:
        merge_copies(self._state, self._copies)
        resolve_keys(self._state, from_events=True)
        skip_items(self._state, self._dropped)
