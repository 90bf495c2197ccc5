"""Clients that outlive a fork or a spawn, by being made afresh in each process."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class PerProcess(Generic[T]):
    """Holds one value for each process, made on first use. A pickled copy holds none yet.

    A forked child has its parent's sockets and locks, but not the threads that serve them. So it
    never uses, closes or frees its parent's value: freeing a Kafka client would wait for ever.
    """

    def __init__(self, make: Callable[[], T], close: Callable[[T], object]) -> None:
        self._make = make
        self._close = close
        self._closed = False
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._make()
                    if self._closed:
                        self.close()
        return self._values[pid]

    def close(self) -> None:
        self._closed = True
        if os.getpid() in self._values:
            self._close(self._values[os.getpid()])

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make, self._close)

    # The defaults keep both functions at hand while the interpreter shuts down.
    def __del__(self, getpid: Callable[[], int] = os.getpid, keep: Any = _keep_for_ever) -> None:
        for pid, value in self._values.items():
            if pid != getpid():
                keep(value)
