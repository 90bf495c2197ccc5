"""The handler of each kind of timer, and the transaction that calls it."""

from collections.abc import Callable, Sequence

from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.groups.ending import look_at_groups
from fairlane.fdb_layer.groups.rows import GROUP_TIMER
from fairlane.fdb_layer.meta import require_ready
from fairlane.fdb_layer.queue.deadlines import check_deadlines
from fairlane.fdb_layer.queue.exclusion import REPLACE_TIMER, go_on_replacing
from fairlane.fdb_layer.queue.items import DEADLINE_TIMER
from fairlane.fdb_layer.queue.pauses import end_pauses
from fairlane.fdb_layer.queue.purging import clear_purged
from fairlane.fdb_layer.queue.ticks import make_ticks, resume_schedules
from fairlane.fdb_layer.timers import PAUSE_END, PURGE_PAGE, RESUME, TICK, Timer

# It gets due timers of accounts that live here, though some may still be moving in. The timers
# are removed in the same transaction. To be called again, it sets new ones.
Handler = Callable[[UnitOfWork, list[Timer]], None]

HANDLERS: dict[bytes, Handler] = {
    PURGE_PAGE: clear_purged,
    PAUSE_END: end_pauses,
    RESUME: resume_schedules,
    TICK: make_ticks,
    GROUP_TIMER: look_at_groups,
    DEADLINE_TIMER: check_deadlines,
    REPLACE_TIMER: go_on_replacing,
}

_REPLAY_WAIT_MS = 2_000


def fire(unit: UnitOfWork, timers: Sequence[Timer], busy_since_ms: int | None = None) -> None:
    """Call the handler for timers of one kind, leaving out any that have fired meanwhile."""
    require_ready(unit.tx, unit.database.name)
    unit.timers.busy_since_ms = busy_since_ms or unit.now_ms
    rows = unit.tx.get_many([timer.key for timer in timers])
    timers = [
        timer
        for timer, row in zip(timers, rows, strict=True)
        if row is not None and timer.due_ms <= unit.now_ms  # the clock may have been set back
    ]
    unit.load_accounts(timer.account for timer in timers)
    for timer in timers:
        unit.timers.cancel(*timer)
    due = []
    for timer in timers:
        home = unit.accounts[timer.account].home
        if home is None or home.departed:
            continue  # the account's new database has set its own
        if home.state == "replaying":
            unit.timers.set(timer.kind, unit.now_ms + _REPLAY_WAIT_MS, timer.subject)
        else:
            due.append(timer)
    if due:
        HANDLERS[due[0].kind](unit, due)
