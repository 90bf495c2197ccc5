"""One LMDB folder, as this process shares it among its threads and with other processes."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import ClassVar

import lmdb

from fairlane.fdb_layer.engines.file_changes import FileChanges
from fairlane.fdb_layer.engines.writer_lock import Busy, WriterLock

# Address space only: the file grows as it fills.
INITIAL_MAP_BYTES = 1 << 30

_MAX_READERS = 1024
_READER_CHECK_SECONDS = 5.0
_FORK_SECONDS = 5.0
_UNLOCKED = nullcontext()


class Environment:
    """LMDB lets a process open a folder only once, so all handles to it share one of these."""

    _open: ClassVar[dict[Path, "Environment"]] = {}
    _open_lock = threading.Lock()

    _forking = ExitStack()

    @classmethod
    def acquire(cls, path: Path) -> "Environment":
        path = path.resolve()
        with cls._open_lock:
            if path not in cls._open:
                cls._open[path] = cls(path)
            cls._open[path]._handles += 1
            return cls._open[path]

    @classmethod
    def _before_fork(cls) -> None:
        """LMDB forbids a child to use its parent's handle, so close each until it is next used."""
        cls._open_lock.acquire()
        cls._forking.callback(cls._open_lock.release)
        for each in cls._open.values():
            each._leave_parent()
            with suppress(Busy):
                cls._forking.enter_context(each._alone(time.monotonic() + _FORK_SECONDS))
                each._close_map()

    @classmethod
    def _after_fork(cls) -> None:
        cls._forking.close()
        for each in list(cls._open.values()):
            each._leave_parent()

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.commits = 0  # rises with each that this process hears of
        self._handles = 0
        self._start()
        self._lock: WriterLock | None = WriterLock(path)
        self._map()

    def _start(self) -> None:
        self.committed = threading.Condition()
        self._env: lmdb.Environment | None = None
        self._lock = None
        self._changes: FileChanges | None = None
        self._listening: bool | None = None
        self._writer = threading.Lock()
        self._readers_checked_at = time.monotonic()
        self._gate = threading.Condition()
        self._active = 0
        self._draining = 0
        self._pid = os.getpid()

    def _leave_parent(self) -> None:
        """Also called on use, since a server that forks from C runs no fork handlers.

        An inherited map is only dropped: closing it would free the parent's reader slots.
        """
        if self._pid != os.getpid():
            if self._lock:
                self._lock.close()  # or the two would hold the lock as one
            self._start()

    def _map(self) -> lmdb.Environment:
        if self._env is None:
            self._env = lmdb.open(
                str(self.path), map_size=INITIAL_MAP_BYTES, max_readers=_MAX_READERS
            )
            self._env.reader_check()
        return self._env

    def _close_map(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    def release(self, deadline: float) -> None:
        self._leave_parent()
        with self._open_lock:
            self._handles -= 1
            if not self._handles:
                with self._alone(deadline):
                    del self._open[self.path]
                    self._close_map()
                    for each in (self._lock, self._changes):
                        if each:
                            each.close()

    @contextmanager
    def begin(self, write: bool, deadline: float) -> Iterator["lmdb.Transaction[bytes]"]:
        """Commits on a clean exit."""
        self._leave_parent()
        with self.no_writers(deadline) if write else _UNLOCKED:
            env = self._enter(deadline)
            try:
                # A killed reader keeps old pages from being used again.
                if write and time.monotonic() > self._readers_checked_at + _READER_CHECK_SECONDS:
                    self.drop_dead_readers()
                with env.begin(write=write) as txn:
                    yield txn
            finally:
                self._leave()
        if write and self._lock:
            self._lock.announce_commit()
            if not self._listening:
                self._note_commit()

    @contextmanager
    def no_writers(self, deadline: float) -> Iterator[None]:
        """Keep every thread and process from writing."""
        self._leave_parent()
        writer = self._writer
        if not writer.acquire(timeout=_left(deadline)):
            raise Busy
        try:
            self._lock = lock = self._lock or WriterLock(self.path)
            lock.acquire(deadline)
            try:
                yield
            finally:
                lock.release()
        finally:
            writer.release()

    def copy(self, txn: "lmdb.Transaction[bytes]", folder: Path) -> None:
        """Write all that an open transaction sees into an empty folder."""
        self._map().copy(str(folder), compact=True, txn=txn)

    @classmethod
    def in_use(cls, path: Path) -> bool:
        """Whether any process has the folder open. Each holds a shared lock on LMDB's lock file."""
        if path.resolve() in cls._open:  # closing that file here would drop this process's locks
            return True
        try:
            with open(path / "lock.mdb", "r+b") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def listen(self) -> bool:
        """Start to hear of other processes' commits, and say whether that is possible here."""
        self._leave_parent()
        with self.committed:
            if self._listening is None:
                self._listening = False
                with suppress(OSError):
                    self._changes = FileChanges(self.path / "writer.lock", self._note_commit)
                    self._listening = True
            return self._listening

    def _note_commit(self) -> None:
        with self.committed:
            self.commits += 1
            self.committed.notify_all()

    def drop_dead_readers(self) -> int:
        self._readers_checked_at = time.monotonic()
        with self._gate:
            return self._map().reader_check()

    def grow(self, deadline: float) -> None:
        """Double the map. LMDB raises that to what another process has filled, if that is more."""
        with self._alone(deadline):
            self._map().set_mapsize(2 * self._map().info()["map_size"])

    def _enter(self, deadline: float) -> lmdb.Environment:
        with self._gate:
            if self._draining and not self._gate.wait_for(
                lambda: not self._draining, _left(deadline)
            ):
                raise Busy
            if not self._handles:
                raise lmdb.Error("it is closed")
            env = self._map()
            self._active += 1
            return env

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


os.register_at_fork(
    before=Environment._before_fork,
    after_in_parent=Environment._after_fork,
    after_in_child=Environment._after_fork,
)
