"""Starts a dequeue service's threads. Each database has its own, so an outage stalls no other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from fairlane.dequeue.maintenance.chores import Chores
from fairlane.dequeue.owner import RENEW_MS, Owner
from fairlane.dequeue.service import DequeueService
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.owners import Deposed
from fairlane.runtime.retries import RetryPacer, repeat
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 2.0
_RETRY_SECONDS = 0.25


def start_threads(service: DequeueService, supervisor: Supervisor) -> None:
    service.crew.stopwatch, service.has_threads = time.monotonic, True
    for name, owner in service.owners.items():
        rounds = _Rounds(service, owner, supervisor.halted)
        supervisor.wake_at_finish(rounds.wake)
        order = service.order_watches[name]
        supervisor.wake_at_finish(order.woken.set)
        chores = Chores(service.backend, owner, supervisor.halted)
        for _ in range(2):  # one begins a round while the other commits the last
            supervisor.start(f"scheduling {name}", rounds.run)
        for activity, step in (
            ("watching", rounds.watch),
            ("keeping the order of", partial(order.run, supervisor.halted)),
            ("relaying and moving", chores.relay_and_move),
            ("firing the timers of", chores.fire_timers),
            ("sweeping", chores.clean_up),
            ("indexing the waits of", chores.clean_wait_index),
            ("sampling", chores.sample),
        ):
            title = f"{activity} {name}"
            supervisor.start(title, partial(repeat, title, step, supervisor.halted))


class _Rounds:
    def __init__(self, service: DequeueService, owner: Owner, halted: threading.Event) -> None:
        self._service = service
        self._owner = owner
        self._halted = halted
        self._pacer = RetryPacer(f"scheduling {owner.database.name}")
        self._leading = threading.Lock()  # its holder waits for work, and decides the next round
        self._look = True
        self._read = threading.Event()  # set once what a watch saw has been read
        self._signal: bytes | None = None  # as last seen; it changes with the owner

    def run(self) -> None:
        try:
            while not self._halted.is_set():
                with ExitStack() as lead:
                    lead.enter_context(self._leading)
                    try:
                        self._step(lead.close)
                        self._pacer.succeeded()
                    except Deposed as error:
                        logger.warning("%s", error)
                    except Unavailable as error:
                        self._refuse(self._pacer.failed(error))
        finally:
            self._service.crew.stopping = True
            self._owner.release()

    def watch(self) -> None:
        owner, engine = self._owner, self._owner.database.engine
        owner.check_fences()
        seen = {layout.OWNER_SIGNAL: self._signal}
        sequence, owning = owner.sequence, owner.state is not None
        if owning:
            seen[layout.SEQUENCE] = sequence.to_bytes(8, "little") if sequence else None
        engine.watch(seen, _WATCH_SECONDS if owning else _RETRY_SECONDS)
        if owning and not self._halted.is_set():
            self._read.clear()
            self._look = True
            owner.woken.set()
            self._read.wait(_WATCH_SECONDS)
        # An owner that has arrivals to apply learns from its commits if it has been replaced.
        if owner.sequence == sequence:
            signal = engine.read(lambda tx: tx.get(layout.OWNER_SIGNAL))
            if signal != self._signal:
                self._signal = signal
                self._verify_all()

    def wake(self) -> None:
        self._owner.woken.set()
        self._read.set()

    def _step(self, on_decided: Callable[[], object]) -> None:
        owner = self._owner
        wait_ms = min(RENEW_MS, owner.next_ms - owner.database.clock.now_ms())
        if wait_ms > 0 and not (self._look or self._halted.is_set()):
            owner.woken.wait(wait_ms / 1000)
        if self._halted.is_set():
            return
        look, self._look = self._look, False
        try:
            owner.step(look, on_decided=on_decided)
        finally:
            if look:
                self._read.set()

    def _verify_all(self) -> None:
        """A service that has gained one database may now gather the others."""
        for each in self._service.owners.values():
            if each is self._owner or each.state is None:
                each.verify()

    def _refuse(self, seconds: float) -> None:
        """While the database is left alone, what is handed in for it is told so at once."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._halted.is_set():
            self._owner.refuse()
            if self._owner.state:
                return  # another thread has loaded it again
            self._owner.woken.wait(min(left, _RETRY_SECONDS))
