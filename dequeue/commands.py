"""Lets a command that needs its changes applied own a database, if no service does."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from fairlane.dequeue.asks import Asks
from fairlane.dequeue.owner import Crew, Owner
from fairlane.dequeue.scheduler.rounds import is_behind
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.fdb_layer.arrivals import read_applied, read_sequence
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.owners import Ownership
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import Unavailable

_POLL_SECONDS = 0.02
_PATIENCE_MS = 60_000  # with no arrival being applied


def apply_arrivals(
    backend: Backend,
    database: Database,
    has_ended: Callable[[Ownership], bool] = lambda _: False,
    pause: Callable[[float], object] = time.sleep,
) -> None:
    """Return once all that has been handed to the database's owner so far is applied."""
    shares = Shares(0, b"", nullcontext())
    crew = Crew(backend.rng.randbytes(8).hex(), shares, Asks(shares, lambda: None), "", has_ended)
    owner, clock = Owner(backend, database, crew, serves=False), database.clock
    goal = database.engine.read(read_sequence)
    reached, since_ms = -1, clock.now_ms()
    try:
        while (applied := database.engine.read(read_applied)) < goal or _is_behind(owner):
            if applied != reached:
                reached, since_ms = applied, clock.now_ms()
            if owner.step():
                since_ms = clock.now_ms()
            elif clock.now_ms() - since_ms > _PATIENCE_MS:
                raise Unavailable(f"the owner of database `{database.name}` applies nothing")
            elif not owner.state:
                pause(_POLL_SECONDS)
    finally:
        owner.release()


def _is_behind(owner: Owner) -> bool:
    return owner.state is not None and is_behind(owner.state)
