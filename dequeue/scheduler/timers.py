"""The handler of each kind of timer, and the step of a round that calls it."""

from collections.abc import Callable, Sequence

from fairlane.dequeue.scheduler.deadlines import check_deadlines
from fairlane.dequeue.scheduler.exclusion import REPLACE_TIMER, go_on_replacing
from fairlane.dequeue.scheduler.groups.ending import look_at_groups
from fairlane.dequeue.scheduler.groups.waiting import tell_waiters
from fairlane.dequeue.scheduler.items import DEADLINE_TIMER
from fairlane.dequeue.scheduler.pauses import end_pauses
from fairlane.dequeue.scheduler.purging import clear_purged
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.ticks import make_ticks, resume_schedules
from fairlane.dequeue.scheduler.workflows.looking import look_at_runs
from fairlane.fdb_layer.groups import GROUP_TIMER
from fairlane.fdb_layer.journals import RUN_TIMER
from fairlane.fdb_layer.timers import PAUSE_END, PURGE_PAGE, RESUME, TICK, Timer
from fairlane.fdb_layer.waiters import WAITERS_TIMER

# It gets due timers of accounts that live here, though some may still be moving in. The timers
# are removed in the same round. To be called again, it sets new ones.
Handler = Callable[[State, list[Timer]], None]

HANDLERS: dict[bytes, Handler] = {
    PURGE_PAGE: clear_purged,
    PAUSE_END: end_pauses,
    TICK: make_ticks,
    RESUME: resume_schedules,
    GROUP_TIMER: look_at_groups,
    WAITERS_TIMER: tell_waiters,
    DEADLINE_TIMER: check_deadlines,
    REPLACE_TIMER: go_on_replacing,
    RUN_TIMER: look_at_runs,
}

_REPLAY_WAIT_MS = 2_000


def fire(state: State, timers: Sequence[Timer], busy_since_ms: int | None = None) -> None:
    """Call the handler for timers of one kind. Any may have fired or been cancelled meanwhile."""
    state.timers.busy_since_ms = busy_since_ms or state.now_ms
    if state.unsure.all:
        return  # the arrivals that piled up before this owner began may call any of them off
    timers = [x for x in timers if x.due_ms <= state.now_ms]  # the clock may have been set back
    state.load_accounts(timer.account for timer in timers)
    for timer in timers:
        state.timers.cancel(*timer)
    due = []
    for timer in timers:
        home = state.accounts[timer.account].home
        if home is None or home.departed:
            continue  # the account's new database has set its own
        if home.state == "replaying" or timer.account == state.resuming:
            state.timers.set(timer.kind, state.now_ms + _REPLAY_WAIT_MS, timer.subject)
        else:
            due.append(timer)
    if due:
        HANDLERS[due[0].kind](state, due)
