"""The durable timer: have a handler called for a subject of an account at a given time.

A timer only asks its handler to look, so a repeated or outdated one is harmless. It is derived
from stored state: set it wherever that state is merged, and a move or a replay, which go through
the same merge, will set it in the account's new database. See `dequeue/scheduler/timers.py`.
"""

from typing import NamedTuple

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction

# The timers are looked at this often, so only one that is due sooner needs to send a signal.
POLL_MS = 2_000

PURGE_PAGE = b"c"  # the subject is a scope

PAUSE_END = b"p"  # the subject is a scope
RESUME = b"r"  # the same; its schedules may no longer be paused
TICK = b"s"  # the subject is a schedule


class Timer(NamedTuple):
    kind: bytes  # one byte, which names its handler
    due_ms: int
    subject: bytes  # starts with its account's id, as the id of any scope or item does

    @classmethod
    def at(cls, key: bytes) -> "Timer":
        return cls(key[1:2], layout.time_at(key, 2), key[2 + layout.TIME_BYTES :])

    @property
    def key(self) -> bytes:
        return layout.TIMERS + self.kind + layout.time(self.due_ms) + self.subject

    @property
    def account(self) -> bytes:
        return self.subject[: layout.ACCOUNT_BYTES]


class Timers:
    """One transaction's changes. Each is a single write, with no read and no conflict."""

    def __init__(self, tx: Transaction, now_ms: int) -> None:
        self.busy_since_ms = now_ms  # for a handler: since when timers have fired with no break
        self._tx = tx
        self._now_ms = now_ms
        self._signalled = False

    def set(self, kind: bytes, due_ms: int, subject: bytes) -> None:
        self._tx.set(Timer(kind, due_ms, subject).key, b"")
        if due_ms < self._now_ms + 2 * POLL_MS and not self._signalled:
            self._signalled = True
            self._tx.add(layout.TIMER_SIGNAL, 1)

    def cancel(self, kind: bytes, due_ms: int, subject: bytes) -> None:
        """Optional: it saves the row's space, and a call that would find nothing to do."""
        self._tx.clear(Timer(kind, due_ms, subject).key)
