"""One LMDB folder, as this process shares it among its threads and with other processes."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, ClassVar

import lmdb

from fairlane.fdb_layer.engines.file_changes import FileChanges

# Address space only: the file grows as it fills.
INITIAL_MAP_BYTES = 1 << 30

_MAX_READERS = 1024
_READER_CHECK_SECONDS = 5.0
_LOCK_POLL_SECONDS = (0.0002, 0.002)  # the first pause and the longest


class Busy(Exception):
    """A lock was not free before the deadline."""


class Environment:
    """LMDB lets a process open a folder only once, so all handles to it share one of these."""

    _open: ClassVar[dict[Path, "Environment"]] = {}
    _open_lock = threading.Lock()

    @classmethod
    def acquire(cls, path: Path) -> "Environment":
        path = path.resolve()
        with cls._open_lock:
            if path not in cls._open:
                cls._open[path] = cls(path)
            cls._open[path]._handles += 1
            return cls._open[path]

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.commits = 0  # rises with each that this process hears of
        self._listening: bool | None = None
        self.committed = threading.Condition()
        with ExitStack() as stack:
            self._writer_file = stack.enter_context((path / "writer.lock").open("ab"))
            self._turn_file = stack.enter_context((path / "turn.lock").open("ab"))
            self._env = stack.enter_context(
                lmdb.open(str(path), map_size=INITIAL_MAP_BYTES, max_readers=_MAX_READERS)
            )
            self._env.reader_check()
            self._resources = stack.pop_all()
        self._handles = 0
        self._writer = threading.Lock()
        self._readers_checked_at = time.monotonic()
        self._gate = threading.Condition()
        self._active = 0
        self._draining = 0

    def release(self, deadline: float) -> None:
        with self._open_lock:
            self._handles -= 1
            if not self._handles:
                with self._alone(deadline):
                    del self._open[self.path]
                    self._resources.close()

    @contextmanager
    def begin(self, write: bool, deadline: float) -> Iterator["lmdb.Transaction[bytes]"]:
        """Commits on a clean exit."""
        with ExitStack() as stack:
            if write:
                self._lock_writer(stack, deadline)
            with self._gate:
                if not self._gate.wait_for(lambda: not self._draining, _left(deadline)):
                    raise Busy
                self._active += 1
            stack.callback(self._leave)
            # A killed reader keeps old pages from being used again.
            if write and time.monotonic() > self._readers_checked_at + _READER_CHECK_SECONDS:
                self.drop_dead_readers()
            yield stack.enter_context(self._env.begin(write=write))
        if write:
            with suppress(OSError, ValueError):  # the commit stands, and watchers also poll
                os.utime(self._writer_file.fileno())
            if not self._listening:
                self._note_commit()

    def listen(self) -> bool:
        """Start to hear of other processes' commits, and say whether that is possible here."""
        with self.committed:
            if self._listening is None:
                self._listening = False
                with suppress(OSError):
                    changes = FileChanges(self.path / "writer.lock", self._note_commit)
                    self._resources.callback(changes.close)
                    self._listening = True
            return self._listening

    def _note_commit(self) -> None:
        with self.committed:
            self.commits += 1
            self.committed.notify_all()

    def drop_dead_readers(self) -> int:
        self._readers_checked_at = time.monotonic()
        return self._env.reader_check()

    def grow(self, deadline: float) -> None:
        """Double the map. LMDB raises that to what another process has filled, if that is more."""
        with self._alone(deadline):
            self._env.set_mapsize(2 * self._env.info()["map_size"])

    def _lock_writer(self, stack: ExitStack, deadline: float) -> None:
        # LMDB's own lock has no timeout, so a frozen writer would hang everyone else for ever.
        if not self._writer.acquire(timeout=_left(deadline)):
            raise Busy
        stack.callback(self._writer.release)
        # Whoever waits holds the turn, so a busy process cannot take the lock straight back.
        _lock_file(self._turn_file, deadline)
        try:
            _lock_file(self._writer_file, deadline)
            stack.callback(fcntl.flock, self._writer_file, fcntl.LOCK_UN)
        finally:
            fcntl.flock(self._turn_file, fcntl.LOCK_UN)

    def _leave(self) -> None:
        with self._gate:
            self._active -= 1
            if self._draining:
                self._gate.notify_all()

    @contextmanager
    def _alone(self, deadline: float) -> Iterator[None]:
        """The map may move or close only while this process has no transaction."""
        with self._gate:
            self._draining += 1
            try:
                if not self._gate.wait_for(lambda: not self._active, _left(deadline)):
                    raise Busy
                yield
            finally:
                self._draining -= 1
                self._gate.notify_all()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _lock_file(file: BinaryIO, deadline: float) -> None:
    pause, longest = _LOCK_POLL_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not _left(deadline):
                raise Busy from None
        time.sleep(pause)
        pause = min(pause * 1.2, longest)
