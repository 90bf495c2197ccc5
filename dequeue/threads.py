"""Starts a dequeue service's threads. Each database has its own, so an outage stalls no other."""

import threading
import time
from functools import partial

from fairlane.dequeue.maintenance.chores import Chores
from fairlane.dequeue.owner import RENEW_MS, Owner
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import layout
from fairlane.runtime.retries import RetryPacer, repeat
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import Unavailable

_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 0.25

# Rounds that have not got through for this long were frozen, or their database was.
_BREAK_SECONDS = 3.5


def start_threads(service: DequeueService, supervisor: Supervisor) -> None:
    for name, owner in service.owners.items():
        rounds = _Rounds(owner, supervisor.halted)
        chores = Chores(service.backend, owner, supervisor.halted)
        supervisor.start(f"scheduling {name}", rounds.run)
        for activity, step in (
            ("watching", rounds.watch),
            ("relaying and moving", chores.relay_and_move),
            ("firing the timers of", chores.fire_timers),
            ("sweeping", chores.clean_up),
            ("indexing the waits of", chores.clean_wait_index),
            ("sampling", chores.sample),
        ):
            title = f"{activity} {name}"
            supervisor.start(title, partial(repeat, title, step, supervisor.halted))


class _Rounds:
    def __init__(self, owner: Owner, halted: threading.Event) -> None:
        self._owner = owner
        self._halted = halted
        self._look = True
        self._read = threading.Event()  # set once what a watch saw has been read
        self._last = time.monotonic()

    def run(self) -> None:
        owner, pacer = self._owner, RetryPacer(f"scheduling {self._owner.database.name}")
        try:
            while not self._halted.is_set():
                try:
                    self._step()
                    pacer.succeeded()
                except Unavailable as error:
                    self._refuse(pacer.failed(error))
        finally:
            owner.release()

    def watch(self) -> None:
        owner = self._owner
        owner.check_fences()
        if owner.state is None:
            signal = owner.database.engine.read(lambda tx: tx.get(layout.OWNER_SIGNAL))
            seen = {layout.OWNER_SIGNAL: signal}
            owner.database.engine.watch(seen, _RETRY_SECONDS)
            if owner.database.engine.read(lambda tx: tx.get(layout.OWNER_SIGNAL)) != signal:
                owner.next_ms = 0
                owner.woken.set()
            return
        sequence = owner.sequence
        seen = {layout.SEQUENCE: sequence.to_bytes(8, "little") if sequence else None}
        owner.database.engine.watch(seen, _WATCH_SECONDS)
        self._read.clear()
        self._look = True
        owner.woken.set()
        self._read.wait(_WATCH_SECONDS)

    def _step(self) -> None:
        owner = self._owner
        if owner.state and time.monotonic() - self._last > _BREAK_SECONDS:
            owner.forget()  # executors could not renew meanwhile
        look, self._look = self._look, False
        try:
            owner.step(look)
        finally:
            if look:
                self._read.set()
        self._last = time.monotonic()
        wait_ms = min(RENEW_MS, owner.next_ms - owner.database.clock.now_ms())
        if wait_ms > 0 and not self._look:
            owner.woken.wait(wait_ms / 1000)

    def _refuse(self, seconds: float) -> None:
        """While the database is left alone, what is handed in for it is told so at once."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._halted.is_set():
            self._owner.refuse()
            self._owner.woken.wait(min(left, _RETRY_SECONDS))
