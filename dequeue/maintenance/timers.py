"""Fires a database's due timers, so that one account's many do not hold up another's few."""

from collections import Counter
from functools import partial

from fairlane.dequeue.owner import Owner
from fairlane.dequeue.scheduler.schedules import wake_set_back
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.timers import HANDLERS, fire
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.setbacks import read_serials
from fairlane.fdb_layer.timers import TICK, Timer
from fairlane.schemas.stamps import CLOCK_STEP_MS

# For each kind, a step fires the oldest timers, and some of other accounts from further back.
_OLDEST = 100
_OTHERS = 100
_OTHERS_OF_AN_ACCOUNT = 10
_SEARCHED_ROWS = 1_000
_NEWEST_ROWS = 500

# With no step for this long, the service was frozen or its database was down.
_BREAK_MS = 10_000


class TimerRunner:
    """Safe to run twice at once, and to stop at any point."""

    def __init__(self, owner: Owner) -> None:
        self.next_ms: int | None = None  # when the first timer is due, as the last step saw it
        self._owner = owner
        self._database = owner.database
        self._cursors: dict[bytes, bytes] = {}  # by kind, where the search for others goes on
        self._busy_since_ms = self._last_busy_ms = 0

    def step(self) -> bool:
        """Fire some of the due timers, and say whether there were any."""
        batches, ticked_ms = self._database.engine.read(self._choose)
        if ticked_ms > self._database.clock.now_ms() + CLOCK_STEP_MS:
            self._follow_clock(ticked_ms)
            return True
        for timers in batches:
            self._owner.run(partial(self._fire, timers))
            self._last_busy_ms = self._database.clock.now_ms()
        if not batches:
            self._last_busy_ms = 0
        return bool(batches)

    def first_ms(self) -> int | None:
        return min((timer.due_ms for timer in self._database.engine.read(_firsts)), default=None)

    def _fire(self, timers: list[Timer], state: State) -> None:
        if state.now_ms > self._last_busy_ms + _BREAK_MS:
            self._busy_since_ms = state.now_ms
        if timers[0].kind == TICK:
            state.tx.set(layout.TICKED, layout.time(state.now_ms))
        fire(state, timers, self._busy_since_ms)

    def _follow_clock(self, ticked_ms: int) -> None:
        """It has stepped back. An interval that is shorter than the step has its timer in range."""
        now_ms = self._database.clock.now_ms()
        begin, end = (Timer(TICK, x, b"").key for x in (now_ms + 1, 2 * ticked_ms - now_ms))
        while timers := self._database.engine.read(partial(_read, span=Span(begin, end, _OLDEST))):
            self._owner.run(partial(wake_set_back, timers=timers))
            begin = layout.after(timers[-1].key)
        self._owner.run(lambda state: state.tx.clear(layout.TICKED))

    def _choose(self, tx: Transaction) -> tuple[list[list[Timer]], int]:
        """With the time of the last ticks, if any schedule waits for its next."""
        now_ms = self._database.clock.now_ms()
        # An older copy's timers may be for items that have started and schedules that are gone.
        firsts = _firsts(tx) if read_serials(tx).copied_ms is None else []
        self.next_ms = min((timer.due_ms for timer in firsts), default=None)
        ticked = (
            tx.get(layout.TICKED, snapshot=True) if any(x.kind == TICK for x in firsts) else b""
        )
        batches = [self._due(tx, first, now_ms) for first in firsts if first.due_ms <= now_ms]
        return batches, int.from_bytes(ticked or b"")

    def _due(self, tx: Transaction, first: Timer, now_ms: int) -> list[Timer]:
        end = Timer(first.kind, now_ms + 1, b"").key
        chosen = _read(tx, Span(first.key, end, _OLDEST))
        cursor = self._cursors.pop(first.kind, b"")
        begin = max(cursor if cursor < end else b"", layout.after(chosen[-1].key))
        if len(chosen) < _OLDEST:
            return chosen
        # In a crowd of many accounts the first rows are enough.
        found = _read(tx, Span(begin, end, _OTHERS))
        if not (filled := _add_others(chosen, found)) and len(found) == _OTHERS:
            more = _read(tx, Span(layout.after(found[-1].key), end, _SEARCHED_ROWS))
            filled, found = _add_others(chosen, more), more
        if filled:
            self._cursors[first.kind] = chosen[-1].key
        elif len(found) == _SEARCHED_ROWS:
            # Step over the last account's other timers of the same instant, however many.
            last = found[-1]
            self._cursors[first.kind] = layout.end_of(last._replace(subject=last.account).key)
            # The search may take seconds to reach those that have just come due.
            _add_others(chosen, _read(tx, Span(layout.after(last.key), end, _NEWEST_ROWS, True)))
        return chosen


def _add_others(chosen: list[Timer], found: list[Timer]) -> bool:
    """Add a few of each account, and say whether that has filled the step."""
    taken = Counter(timer.account for timer in chosen)
    for timer in found:
        if taken[timer.account] < _OTHERS_OF_AN_ACCOUNT:
            taken[timer.account] += 1
            chosen.append(timer)
            if len(chosen) == _OLDEST + _OTHERS:
                return True
    return False


def _firsts(tx: Transaction) -> list[Timer]:
    spans = [layout.under(layout.TIMERS + kind, 1) for kind in HANDLERS]
    return [Timer.at(rows[0][0]) for rows in tx.scan_many(spans, snapshot=True) if rows]


def _read(tx: Transaction, span: Span) -> list[Timer]:
    return [Timer.at(key) for key, _ in tx.scan(span, snapshot=True)]
