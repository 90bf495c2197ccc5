"""`Engine.notify` for LMDB, which says only that something has been committed."""

import threading
import time
from collections.abc import Callable
from functools import partial

from fairlane.fdb_layer.engines.lmdb_environment import Environment
from fairlane.schemas.errors import FairlaneError

# After comparing the keys it rests this many times as long, so that many keys slow no other work.
_REST = 20
_BACKSTOP_SECONDS = 2.0
_POLL_SECONDS = 0.02  # where other processes' commits cannot be heard

_Callback = Callable[[], object]


class Notifier:
    """One thread compares all the keys after a commit. It runs only while there are any."""

    def __init__(
        self, environment: Environment, read: Callable[[list[bytes]], list[bytes | None]]
    ) -> None:
        self._environment = environment
        self._read = read
        self._lock = threading.Lock()
        self._waiting: dict[object, tuple[bytes, bytes | None, _Callback]] = {}
        self._running = False

    def add(self, key: bytes, changed: _Callback) -> _Callback:
        (value,), ticket = self._read([key]), object()
        with self._lock:
            self._waiting[ticket] = key, value, changed
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="notifier", daemon=True).start()
        return partial(self._remove, ticket)

    def _remove(self, ticket: object) -> None:
        with self._lock:
            self._waiting.pop(ticket, None)

    def _run(self) -> None:
        environment = self._environment
        while True:
            commits, began = environment.commits, time.thread_time()
            with self._lock:
                waiting = self._waiting.copy()
                if not waiting:
                    self._running = False
                    return
            try:
                values = self._read([key for key, _, _ in waiting.values()])
                pairs = zip(waiting.items(), values, strict=True)
                fired = [ticket for (ticket, (_, seen, _)), value in pairs if value != seen]
                pause = _BACKSTOP_SECONDS if environment.listen() else _POLL_SECONDS
            except FairlaneError:  # the callers meet it when they read
                fired, pause = list(waiting), 0
            spent = time.thread_time() - began
            for ticket in fired:
                self._remove(ticket)
                waiting[ticket][2]()
            time.sleep(_REST * spent)
            with environment.committed:
                if commits == environment.commits:
                    environment.committed.wait(pause)
