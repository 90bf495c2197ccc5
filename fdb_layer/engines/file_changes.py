"""Tells a process at once that another has touched a file. Linux only: it uses inotify."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

_IN_ATTRIB = 0x4


class FileChanges:
    """Calls `changed`, on a thread of its own, after `os.utime` on the file by any process.

    Raises OSError on other systems, and when the user's inotify instances are used up.
    """

    def __init__(self, path: Path, changed: Callable[[], None]) -> None:
        if sys.platform != "linux":
            raise OSError("no inotify")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = _checked(self._libc.inotify_init1(os.O_CLOEXEC))
        try:
            self._watch = _checked(
                self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_ATTRIB)
            )
        except OSError:
            os.close(self._descriptor)
            raise
        self._closed = False
        self._closing = threading.Lock()
        threading.Thread(target=self._listen, args=[changed], name="changes", daemon=True).start()

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._libc.inotify_rm_watch(self._descriptor, self._watch)  # which sends a last event

    def _listen(self, changed: Callable[[], None]) -> None:
        while os.read(self._descriptor, 4096) and not self._closed:
            changed()
        with self._closing:
            os.close(self._descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
