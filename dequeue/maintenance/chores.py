"""Runs a database's maintenance in the dequeue service that owns it."""

import threading
import time

from fairlane.dequeue.maintenance.history import remove_stale_reports, take_sample
from fairlane.dequeue.maintenance.mover import Mover
from fairlane.dequeue.maintenance.rebalancer import Rebalancer
from fairlane.dequeue.maintenance.relay import Relay
from fairlane.dequeue.maintenance.snapshots import snapshot_is_due
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.dequeue.maintenance.timers import TimerRunner
from fairlane.dequeue.maintenance.wait_index import WaitIndexCleaner
from fairlane.dequeue.owner import Owner
from fairlane.fdb_layer import history, layout
from fairlane.fdb_layer.activity import REPORT_MS
from fairlane.fdb_layer.timers import POLL_MS
from fairlane.processors.backend import Backend
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Unavailable

_OWNER_SECONDS = 0.01
_BUSY_SECONDS = 0.2
_IDLE_SECONDS = 2.0
_CLEAN_UP_SECONDS = 5.0
_SWEEP_GAP_SECONDS = 0.01
_REST_PER_BUSY, _LONGEST_REST_SECONDS = 20, 20.0
_RELAY_REST_PER_BUSY, _LONGEST_RELAY_REST_SECONDS = 8, 0.5
# Of a core. What the mover sends is several times the work for others, and leases would wait.
_MOVER_SHARE = 0.06
_STEP_PER_READ, _LONGEST_STEP_SECONDS = 30, 0.5  # a slow database gets fewer steps
_STALE_REPORTS_SECONDS = 60.0
_TIMER_GAP_SECONDS = 0.05  # under load every commit may signal
_TIMER_PATIENCE = 3  # times a step's own length
_LONGEST_TIMER_PATIENCE_SECONDS = 1.0
_UNFILED_POLL_SECONDS = 0.01
_FEW_UNFILED = 400  # about two steps' ticks, so that a step is made while the last one runs


class Chores:
    def __init__(self, backend: Backend, owner: Owner, halted: threading.Event) -> None:
        self._backend = backend
        self._owner = owner
        self._database = database = owner.database
        self._halted = halted
        self._relay = Relay(backend.log, database)
        self._mover = Mover(backend, database, self._relay)
        self._sweeper = Sweeper(backend, owner)
        self._timers = TimerRunner(owner)
        self._rebalancer = Rebalancer(backend, database.name)
        self._waits = WaitIndexCleaner(database)
        self._remove_reports_at = self._drain_at = 0.0

    @property
    def _leading(self) -> bool:
        return self._owner.state is not None

    def relay_and_move(self) -> None:
        engine = self._database.engine
        if not self._leading:
            self._halted.wait(_BUSY_SECONDS)
            return
        began, signal = time.monotonic(), engine.read(lambda tx: tx.get(layout.MOVE_SIGNAL))
        used, read_seconds = time.thread_time(), time.monotonic() - began
        again = self._mover.step()
        lasts = min((time.thread_time() - used) / _MOVER_SHARE, _BUSY_SECONDS)
        lasts = max(lasts, min(_STEP_PER_READ * read_seconds, _LONGEST_STEP_SECONDS))
        busy = self._drain() or self._mover.active  # results do not wait for a long move
        if not again:
            pause = _BUSY_SECONDS if busy else _IDLE_SECONDS
            if self._mover.awaits_owner:  # where looking is slow, so are rounds
                pause = min(max(_OWNER_SECONDS, time.monotonic() - began), _BUSY_SECONDS)
            engine.watch({layout.MOVE_SIGNAL: signal}, pause)
        if self._mover.active:
            self._halted.wait(began + lasts - time.monotonic())

    def fire_timers(self) -> None:
        if not self._leading:
            self._halted.wait(_BUSY_SECONDS)
            return
        engine = self._database.engine
        signal = engine.read(lambda tx: tx.get(layout.TIMER_SIGNAL))
        began = time.monotonic()
        if self._timers.step():
            self._let_leases_catch_up(time.monotonic() - began)
            return
        if self._halted.wait(_TIMER_GAP_SECONDS):
            return
        wait_ms = POLL_MS
        if self._timers.next_ms is not None:
            wait_ms = min(wait_ms, self._timers.next_ms - self._database.clock.now_ms())
        if wait_ms > 0:
            engine.watch({layout.TIMER_SIGNAL: signal}, wait_ms / 1000)

    def clean_up(self) -> None:
        if self._halted.wait(_CLEAN_UP_SECONDS) or not self._leading:
            return
        self._rebalancer.step()
        if snapshot_is_due(self._database):
            take_snapshot(self._backend, self._database.name, self._check_halted)
        until = time.monotonic() + _CLEAN_UP_SECONDS * 10
        while self._sweeper.step() and time.monotonic() < until:
            if self._halted.wait(_SWEEP_GAP_SECONDS):
                return

    def clean_wait_index(self) -> None:
        began, state = time.monotonic(), self._owner.state
        rest = _SWEEP_GAP_SECONDS if state and self._waits.step() else _IDLE_SECONDS
        if state and state.grants:  # leases outdate what it corrects, so it could go on for ever
            rest = max(
                rest, min(_REST_PER_BUSY * (time.monotonic() - began), _LONGEST_REST_SECONDS)
            )
        self._halted.wait(rest)

    def sample(self) -> None:
        # Halfway between two rounds of reports, so that none is late for one sample only.
        late_ms = (self._database.clock.now_ms() - REPORT_MS // 2) % history.SAMPLE_MS
        if self._halted.wait((history.SAMPLE_MS - late_ms) / 1000) or not self._leading:
            return
        take_sample(self._backend, self._database)
        if time.monotonic() >= self._remove_reports_at:
            remove_stale_reports(self._database)
            self._remove_reports_at = time.monotonic() + _STALE_REPORTS_SECONDS

    def _drain(self) -> bool:
        """Say whether there may be more soon. It rests, since each time takes many round trips."""
        if (began := time.monotonic()) < self._drain_at:
            return True
        if busy := self._relay.drain():
            rest = _RELAY_REST_PER_BUSY * (time.monotonic() - began)
            self._drain_at = began + min(max(rest, _BUSY_SECONDS), _LONGEST_RELAY_REST_SECONDS)
        return busy

    def _let_leases_catch_up(self, step_seconds: float) -> None:
        """Ticks are made faster than they run, and other accounts would wait behind the surplus."""
        patience = min(_TIMER_PATIENCE * step_seconds, _LONGEST_TIMER_PATIENCE_SECONDS)
        until = time.monotonic() + patience
        while time.monotonic() < until:
            state = self._owner.state
            if (
                not state
                or state.unfiled <= _FEW_UNFILED
                or self._halted.wait(_UNFILED_POLL_SECONDS)
            ):
                return

    def _check_halted(self, _: int) -> None:
        if self._halted.is_set():
            raise Unavailable("the service is stopping; the snapshot will be taken again")
