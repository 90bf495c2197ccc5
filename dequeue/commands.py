"""Lets a process that needs its changes applied own a database, if no service does."""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from fairlane.dequeue.asks import Asks
from fairlane.dequeue.crew import Crew
from fairlane.dequeue.owner import Owner
from fairlane.dequeue.presence import present
from fairlane.dequeue.scheduler.filing import file_pending
from fairlane.dequeue.scheduler.rounds import is_behind
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.owners import Deposed, Ownership, serving_owner
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.events import LAST_MS

_POLL_SECONDS = 0.02
_PATIENCE_MS = 60_000  # with no arrival being applied
_UNFILED = 200  # items that may be left for the next owner to load
_STAND_IN_SECONDS = 0.5


def apply_arrivals(
    backend: Backend,
    database: Database,
    has_ended: Callable[[Ownership], bool] | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> None:
    """Return once all that has been handed to the database's owner so far is applied."""
    clock, goal = database.clock, database.engine.read(read_sequence)
    if database.engine.read(read_applied) >= goal:
        return
    with nullcontext(has_ended) if has_ended else present(backend) as ended:
        shares, process = Shares(0, b"", nullcontext()), backend.rng.randbytes(8).hex()
        asks = Asks(shares, lambda: None)
        crew = Crew(process, shares, asks, clock.now_ms(), serves=False, has_ended=ended)
        owner = Owner(backend, database, crew)
        reached, since_ms = -1, clock.now_ms()
        try:
            while (applied := database.engine.read(read_applied)) < goal or _is_behind(owner):
                with suppress(Deposed):  # a service carries on
                    if owner.step() or applied != reached:
                        reached, since_ms = applied, clock.now_ms()
                if clock.now_ms() - since_ms > _PATIENCE_MS:
                    raise Unavailable(f"the owner of database `{database.name}` applies nothing")
                pause(0 if owner.state else _POLL_SECONDS)
            # A run of short-lived owners would each load these, and never keep them long enough.
            with suppress(Unavailable):
                while owner.state and owner.state.unfiled > _UNFILED:
                    owner.run(partial(file_pending, until_ms=LAST_MS, most=_UNFILED))
        finally:
            owner.release()


def _is_behind(owner: Owner) -> bool:
    return owner.state is not None and is_behind(owner.state)


def stand_in(backend: Backend, database: Database, halted: threading.Event) -> None:
    """One turn of a processor's watch: while no service owns its database, it applies the arrivals.

    They are applied in order, so a pile of them would delay every account once a service is back.
    """

    def is_needed(tx: Transaction) -> bool:
        vacant = serving_owner(tx, database.clock.now_ms()) is None
        return vacant and read_applied(tx) < read_sequence(tx)

    def pause(seconds: float) -> None:
        if halted.wait(seconds):
            raise Unavailable("the processor is stopping")

    if database.engine.read(is_needed):
        apply_arrivals(backend, database, pause=pause)
    else:
        halted.wait(_STAND_IN_SECONDS)
