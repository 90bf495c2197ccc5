"""Lets a process on embedded databases know that their last owner has ended, without waiting.

Each process that may own them shares a lock on one file, and loses it however it ends.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from fairlane.fdb_layer.owners import Ownership
from fairlane.processors.backend import Backend


@contextmanager
def present(backend: Backend) -> Iterator[Callable[[Ownership], bool]]:
    """Yields `Crew.has_ended`. Enter it before the crew's `started_ms` is read.

    If the file cannot be used, the last owner's term is simply waited out.
    """
    folders = sorted(each.path for each in backend.config.databases.values() if each.path)
    alone_ms = -1  # when no other process had the lock
    with ExitStack() as stack:
        with suppress(OSError):
            if folders:
                file = stack.enter_context((folders[0] / "owners.lock").open("ab"))
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    alone_ms = backend.clock.now_ms()
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield lambda holder: holder.started_ms < alone_ms
