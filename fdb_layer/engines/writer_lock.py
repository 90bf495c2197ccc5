"""Lets one process at a time write to an LMDB folder.

LMDB's own lock has no timeout, so a suspended writer would hang everyone else for ever.
"""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

_POLL_SECONDS = (0.0002, 0.002)  # the first pause and the longest
_TURN_SECONDS = 0.1
_PATIENCE_SECONDS = 1.0  # after which a holder that is suspended is not waited for


class Busy(Exception):
    """A lock was not free before the deadline. The message, if any, names its holder."""


class WriterLock:
    """For one thread at a time. The file holds the id of the process that last took the lock."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "writer.lock"
        with ExitStack() as stack:
            self._writer, self._turn = (
                stack.enter_context(open(path, "r+b", buffering=0, opener=_creating))
                for path in (self.path, folder / "turn.lock")
            )
            self.close = stack.pop_all().close
        self._turn_stuck = False

    def acquire(self, deadline: float) -> None:
        # Whoever waits holds the turn, so a busy process cannot take the lock straight back. That
        # is only for fairness, so a waiter that has been suspended is passed over.
        patience = 0 if self._turn_stuck else _TURN_SECONDS
        self._turn_stuck = not _lock(
            self._turn.fileno(), min(deadline, time.monotonic() + patience)
        )
        try:
            while not _lock(
                self._writer.fileno(), min(deadline, time.monotonic() + _PATIENCE_SECONDS)
            ):
                holder, suspended = self._holder()
                if suspended or time.monotonic() >= deadline:
                    raise Busy(holder)
        finally:
            fcntl.flock(self._turn, fcntl.LOCK_UN)
        with suppress(OSError):  # a full disk must not stop the write that would free it
            os.pwrite(self._writer.fileno(), b"%10d" % os.getpid(), 0)

    def release(self) -> None:
        fcntl.flock(self._writer, fcntl.LOCK_UN)

    def announce_commit(self) -> None:
        with suppress(OSError, ValueError):  # the commit stands, and watchers also poll
            os.utime(self._writer.fileno())

    def _holder(self) -> tuple[str, bool]:
        pid = os.pread(self._writer.fileno(), 10, 0).strip().decode(errors="replace")
        if not pid.isdigit():
            return "", False
        with suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")
            if rest.startswith(("T", "t")):
                return (
                    f"process {pid} ({name.partition('(')[2]}), which is suspended; "
                    f"resume it with `fg` or `kill -CONT {pid}`, or end it"
                ), True
        return f"process {pid}; if that is suspended or in a debugger, resume it or end it", False


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _lock(descriptor: int, deadline: float) -> bool:
    pause, longest = _POLL_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
        else:
            return True
        time.sleep(pause)
        pause = min(pause * 1.2, longest)
