"""Has the clients that a child inherits connect again, once their sockets have been cut.

Only those are here that would fail first. Pools such as urllib3's and redis-py's notice for
themselves. Nothing connects until it is used, and no library is imported.
"""

import gc
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from fairlane.executor import psycopg_sessions
from fairlane.executor.handlers import logger


class Clients:
    """Made just before the fork. It keeps them alive, so that none says goodbye for the program."""

    def __init__(self) -> None:
        objects = _all_objects()
        by_kind = defaultdict(list)
        for each in objects:
            by_kind[id(type(each))].append(each)  # A class may be unhashable.

        def instances(path: str) -> list[Any]:
            module, _, name = path.rpartition(".")
            base = getattr(sys.modules.get(module), name, None)
            groups = (x for x in by_kind.values() if id(base) in map(id, type(x[0]).__mro__))
            return [each for group in groups for each in group]

        sessions = psycopg_sessions.read(instances("psycopg.BaseConnection"), objects)
        self._steps: list[tuple[Callable[[Any], object], Any]] = [
            *((psycopg_sessions.restore_when_used, each) for each in sessions),
            *((step, each) for path, step in _STEPS for each in instances(path)),
        ]
        # A helper process that is asked and answers through pipes is a connection too.
        self.pipes = [
            pipe.fileno()
            for each in instances("subprocess.Popen")
            if getattr(each, "stdin", None) and getattr(each, "stdout", None)
            for pipe in (each.stdin, each.stdout)
            if not pipe.closed
        ]
        # An event loop's own socket pair is no connection, and must not be reported as one.
        self.wakeups = [
            end.fileno()
            for each in instances("asyncio.selector_events.BaseSelectorEventLoop")
            for end in (getattr(each, "_ssock", None), getattr(each, "_csock", None))
            if end
        ]

    def reconnect(self) -> None:
        for step, client in self._steps:
            try:
                step(client)
            except Exception:
                logger.exception("a child process cannot reconnect a %s", type(client).__name__)


def _all_objects() -> list[Any]:
    objects = gc.get_objects()
    if not any(each is sys.modules for each in objects):  # `gc.freeze` has hidden the older ones
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def _invalidate(connection: Any) -> None:
    if connection.dialect.name == "sqlite" or connection.closed or connection.invalidated:
        return
    if not psycopg_sessions.will_restore(connection.connection.driver_connection):
        # There is nothing left to close, and an async driver would log an error for trying.
        connection.dialect.do_terminate = lambda _: None
        try:
            connection.invalidate()
        finally:
            del connection.dialect.do_terminate


def _roll_back_session(session: Any) -> None:
    transaction = session.get_transaction()
    if transaction and any(each.invalidated for each, *_ in transaction._connections.values()):
        session.rollback()


def _roll_back(connection: Any) -> None:
    if connection.invalidated:
        connection.rollback()


def _replace_pool(engine: Any) -> None:
    if engine.dialect.name != "sqlite":
        engine.dispose(close=False)


def _forget_django_connection(wrapper: Any) -> None:
    if wrapper.vendor != "sqlite":
        getattr(wrapper, "_connection_pools", {}).clear()
        if wrapper.in_atomic_block or not psycopg_sessions.will_restore(wrapper.connection):
            wrapper.connection, wrapper.in_atomic_block = None, False


def _guard_sqlite_transaction(connection: Any) -> None:
    """A SQLite connection stays usable, unless its commit would write the program's changes."""
    sqlite3 = sys.modules["sqlite3"]
    with suppress(sqlite3.ProgrammingError):  # It is closed, or only for another thread.
        if connection.in_transaction:
            cursor = sqlite3.Cursor(connection)
            if any(path for _, _, path in cursor.execute("pragma database_list")):
                connection.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)


def _replace_process_pool(pool: Any) -> None:
    """Its queues are shared, and every child would number its calls from 0."""
    given = (pool._max_workers, pool._mp_context, pool._initializer, pool._initargs)
    base = sys.modules["concurrent.futures.process"].ProcessPoolExecutor
    base.__init__(pool, *given, max_tasks_per_child=pool._max_tasks_per_child)


def _guard_shared_position(file: Any) -> None:
    """Other processes move the position of a file that is written in place. Logs do not mind."""
    if file.closed or not file.writable() or "a" in file.mode:
        return

    def refuse(*_: object) -> NoReturn:
        raise OSError(f"child processes share the file {file.name!r}; open it in the lifespan")

    def seek(offset: int, whence: int = os.SEEK_SET) -> object:
        stays = not offset and whence != os.SEEK_SET  # or goes to the end
        return type(file).seek(file, offset, whence) if stays else refuse()

    file.read = file.readall = file.readinto = file.truncate = refuse
    file.seek = seek


# In this order: SQLAlchemy takes up a lost connection again only after a rollback.
_STEPS: list[tuple[str, Callable[[Any], object]]] = [
    ("sqlalchemy.engine.Connection", _invalidate),
    ("sqlalchemy.orm.Session", _roll_back_session),
    ("sqlalchemy.engine.Connection", _roll_back),
    ("sqlalchemy.engine.Engine", _replace_pool),
    ("django.db.backends.base.base.BaseDatabaseWrapper", _forget_django_connection),
    ("sqlite3.Connection", _guard_sqlite_transaction),
    ("redis.connection.AbstractConnection", lambda each: each.disconnect()),
    ("http.client.HTTPConnection", lambda each: setattr(each, "sock", None)),
    ("logging.handlers.SocketHandler", lambda each: setattr(each, "sock", None)),
    ("logging.handlers.SysLogHandler", lambda each: setattr(each, "socket", None)),
    ("io.FileIO", _guard_shared_position),
    ("concurrent.futures.process.ProcessPoolExecutor", _replace_process_pool),
    (
        "multiprocessing.pool.Pool",
        lambda each: setattr(each, "_state", "CLOSE"),
    ),  # or it would hang
    ("multiprocessing.util.ForkAwareLocal", lambda each: vars(each).clear()),  # a manager's proxies
]
