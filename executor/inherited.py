"""Parts a fork from the sockets and files of the program that it is a copy of.

Processes that share a connection read each other's replies. So the fork server cuts every
connection that it inherits, whatever library made it, and `reconnecting` helps those that it knows
to make new ones. Descriptors are replaced and never closed, or an object that still holds the
number would reach whichever file was given it next.
"""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

# Linux's comes first: it is there even in a container that has no /dev/fd.
_DESCRIPTORS = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
_STANDARD = (0, 1, 2)

# From SQLite's file format: the length and start of what an open connection keeps locked.
_SQLITE_DATABASE_LOCK = (510, 0x4000_0002)
_SQLITE_SHM_LOCK = (1, 128)


class Descriptors:
    """Made just before the fork."""

    def __init__(self) -> None:
        self._files = {
            number: (status, place)
            for number, status in _open_descriptors()
            if stat.S_ISREG(status.st_mode) and (place := _own_place(number)) is not None
        }
        self._dead: os.stat_result | None = None

    def cut(self, pipes: list[int], spared: list[int]) -> None:
        """In the fork server: make its connections and `pipes` look closed by their other ends."""
        outputs = [status for number, status in _open_descriptors(True) if number in (1, 2)]
        with _no_default_timeout():
            numbers = pipes + [
                number
                for number, status in _open_descriptors()
                if stat.S_ISSOCK(status.st_mode)
                and number not in spared
                and not any(os.path.samestat(status, each) for each in outputs)
                and _is_connection(number)
            ]
        dead, peer = socket.socketpair()
        peer.close()
        with dead:
            self._dead = os.fstat(dead.fileno())
            for number in numbers:
                os.dup2(dead.fileno(), number, inheritable=False)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        _keep_sqlite_logs()

    def reopen_files(self) -> None:
        """In a child: take a position of its own in each file, where the program's was."""
        for number, (status, place) in self._files.items():
            with suppress(OSError):  # It has been closed since, or this user may not open it.
                if os.path.samestat(status, os.fstat(number)):
                    flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                    own = os.open(f"{_DESCRIPTORS}/{number}", flags)
                    os.lseek(own, place, os.SEEK_SET)
                    os.dup2(own, number, inheritable=os.get_inheritable(number))
                    os.close(own)

    def any_still_cut(self) -> bool:
        """Whether something in this child holds on to a connection that was cut."""
        dead = self._dead
        return dead is not None and any(os.path.samestat(x, dead) for _, x in _open_descriptors())


def _open_descriptors(standard: bool = False) -> Iterator[tuple[int, os.stat_result]]:
    for number in map(int, os.listdir(_DESCRIPTORS)):
        if standard or number not in _STANDARD:
            with suppress(OSError):  # the listing's own, or one that a thread has closed
                yield number, os.fstat(number)


def _own_place(number: int) -> int | None:
    """None for a file that is written in place: only a shared position keeps its writers apart."""
    with suppress(OSError):
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        if flags & os.O_ACCMODE == os.O_RDONLY or flags & os.O_APPEND:
            return os.lseek(number, 0, os.SEEK_CUR)
    return None


def _is_connection(number: int) -> bool:
    """Datagrams, as to syslog or statsd, do not mix."""
    with closing(socket.SocketType(fileno=os.dup(number))) as probe, suppress(OSError):
        return probe.type in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
    return True


@contextmanager
def _no_default_timeout() -> Iterator[None]:
    """With one, Python makes a socket non-blocking as it wraps it, in the program too."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        yield
    finally:
        socket.setdefaulttimeout(timeout)


def _keep_sqlite_logs() -> None:
    """Hold the locks that an inherited connection in WAL mode believes it has.

    A fork inherits no locks. The program would take itself for the last user when it closed the
    database, and delete the write-ahead log to which the children are still committing.
    """
    numbers = {}
    for number, _ in _open_descriptors():
        with suppress(OSError):
            numbers[os.readlink(f"{_DESCRIPTORS}/{number}")] = number
    for path, number in numbers.items():
        if f"{path}-shm" in numbers:
            fcntl.lockf(number, fcntl.LOCK_SH, *_SQLITE_DATABASE_LOCK)
            fcntl.lockf(numbers[f"{path}-shm"], fcntl.LOCK_SH, *_SQLITE_SHM_LOCK)
