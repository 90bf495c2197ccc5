"""Has the clients that a child inherits connect again, once their sockets have been cut.

Only those are here that would fail first. Pools such as urllib3's and redis-py's notice for
themselves. Nothing connects until it is used, and no library is imported.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fairlane.executor.handlers import logger

# SQL that repeats a session's `SET`s. The two that say who the user is are not in `pg_settings`.
_SESSION_SETTINGS = b"""
    select string_agg(format('select set_config(%L, %L, false)', name, current_setting(name)), ';')
    from unnest(
        array(select name from pg_settings where source = 'session' and name !~ '^transaction_')
        || '{session_authorization, role}'
    ) as name
"""


class Clients:
    """Made just before the fork. It keeps them alive, so that none says goodbye for the program."""

    def __init__(self) -> None:
        objects = _all_objects()
        kinds = {id(kind): kind for kind in map(type, objects)}  # A class may be unhashable.

        def instances(path: str) -> list[Any]:
            module, _, name = path.rpartition(".")
            base = getattr(sys.modules.get(module), name, None)
            matching = {key for key, kind in kinds.items() if id(base) in map(id, kind.__mro__)}
            return [each for each in objects if id(type(each)) in matching] if matching else []

        self._steps = [(step, each) for path, step in _STEPS for each in instances(path)]
        for each in instances("psycopg.BaseConnection"):
            with suppress(Exception):  # It is broken in the program too.
                if settings := _session_settings(each):
                    self._steps.append((_reset_when_used, (each, settings)))
        # A helper process that is asked and answers through pipes is a connection too.
        self.pipes = [
            pipe.fileno()
            for each in instances("subprocess.Popen")
            if getattr(each, "stdin", None) and getattr(each, "stdout", None)
            for pipe in (each.stdin, each.stdout)
            if not pipe.closed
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
    if connection.dialect.name != "sqlite" and not connection.closed:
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
        wrapper.connection, wrapper.in_atomic_block = None, False


def _guard_sqlite_transaction(connection: Any) -> None:
    """A SQLite connection stays usable, unless its commit would write the program's changes."""
    sqlite3 = sys.modules["sqlite3"]
    with suppress(sqlite3.ProgrammingError):  # It is closed, or only for another thread.
        if connection.in_transaction:
            cursor = sqlite3.Cursor(connection)
            if any(path for _, _, path in cursor.execute("pragma database_list")):
                connection.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)


def _session_settings(connection: Any) -> bytes | None:
    """None if the program is in the middle of something on this psycopg connection."""
    lock, libpq = connection.lock, connection.pgconn
    is_async = hasattr(lock, "__aenter__")  # and so cannot be taken while this call has its loop
    if lock.locked() if is_async else not lock.acquire(blocking=False):
        return None
    try:
        if connection.info.transaction_status.name not in ("IDLE", "INTRANS"):
            return None
        settings: bytes | None = libpq.exec_(_SESSION_SETTINGS).get_value(0, 0)
        return settings
    finally:
        if not is_async:
            lock.release()


def _reset_when_used(found: tuple[Any, bytes]) -> None:
    """In place, since the program's cursors hold on to it. All of its I/O goes through `wait`."""
    connection, settings = found

    def wait(*arguments: Any, **options: Any) -> Any:
        del connection.wait
        libpq = connection.pgconn
        libpq.reset()
        if error := libpq.error_message or libpq.exec_(settings).error_message:
            libpq.finish()
            raise connection.OperationalError(error.decode(errors="replace"))
        libpq.nonblocking = 1
        connection._prepared.clear()
        connection._prepared._to_flush.clear()  # or it would deallocate the next statement too
        return connection.wait(*arguments, **options)

    connection.wait = wait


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
    ("multiprocessing.util.ForkAwareLocal", lambda each: vars(each).clear()),  # a manager's proxies
]
