"""Enqueueing inside the application's own PostgreSQL transaction."""

import inspect
import json
import re
import secrets
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol, Unpack, overload

from fairlane.ingest.calls import enqueue_fields
from fairlane.ingest.encoding import to_event
from fairlane.ingest.outbox_table import DEFAULT_TABLE, OutboxTable
from fairlane.runtime.tracing import current_traceparent
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.events import Event
from fairlane.schemas.functions import Data, EnqueueOptions, In, Named

__all__ = ["Outbox"]

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class _AsyncConnection(Protocol):
    def execute(self, statement: Any, parameters: Any, /) -> Coroutine[Any, Any, Any]: ...


class Outbox:
    """Writes events to a table, from which `fairlane outbox` publishes those that commit.

    It holds no connection and reads no configuration, so one may serve a whole program.
    """

    def __init__(self, table: str = DEFAULT_TABLE) -> None:
        """`table` may name a schema, as in `jobs.outbox`."""
        self._table = OutboxTable(table)

    @property
    def create_sql(self) -> str:
        """The statements that create the table if it is missing, for a migration."""
        return self._table.create

    @overload
    def enqueue(  # type: ignore[overload-overlap]
        self,
        connection: _AsyncConnection,
        account: str,
        function: Named[None, Any],
        **options: Unpack[EnqueueOptions],
    ) -> Awaitable[str]: ...

    @overload
    def enqueue(  # type: ignore[overload-overlap]
        self,
        connection: _AsyncConnection,
        account: str,
        function: Named[In, Any],
        data: Data[In],
        **options: Unpack[EnqueueOptions],
    ) -> Awaitable[str]: ...

    @overload
    def enqueue(
        self,
        connection: object,
        account: str,
        function: Named[None, Any],
        **options: Unpack[EnqueueOptions],
    ) -> str: ...

    @overload
    def enqueue(
        self,
        connection: object,
        account: str,
        function: Named[In, Any],
        data: Data[In],
        **options: Unpack[EnqueueOptions],
    ) -> str: ...

    def enqueue(
        self, connection: object, account: str, function: Named, data: Any = None, **options: Any
    ) -> str | Awaitable[str]:
        """Add an item if the connection's transaction commits, and return its id.

        `connection` is psycopg's, SQLAlchemy's (or a session) or Django's. With an async one,
        await the call. `options` are those of `Producer.enqueue`. InvalidInput is raised before
        any statement is sent, so the transaction can go on.
        """
        fields = enqueue_fields(account, function, data, options)
        if fields.get("id") is None:
            fields["id"] = secrets.token_hex(16)
        fields.setdefault("traceparent", current_traceparent())
        written = self._insert(connection, to_event(fields))
        return _after(written, fields["id"]) if inspect.isawaitable(written) else fields["id"]

    def _insert(self, connection: Any, event: Event) -> object:
        # In ASCII, which a database in any encoding can hold. The relay undoes the escapes.
        row = _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], encode_event(event).decode())
        kind = type(connection)
        libraries = {each.__module__.partition(".")[0] for each in kind.__mro__}
        if "sqlalchemy" in libraries and hasattr(connection, "execute"):
            if hasattr(connection, "session_factory"):  # a scoped session
                connection = connection()
            if hasattr(connection, "run_sync"):
                return connection.run_sync(self._insert_with_sqlalchemy, row)
            return self._insert_with_sqlalchemy(connection, row)
        if "psycopg" in libraries and hasattr(connection, "execute"):
            cursors = getattr(connection, "cursor_factory", kind).__mro__
            raw = any(each.__name__ in ("RawCursor", "AsyncRawCursor") for each in cursors)
            return connection.execute(self._table.insert("$1" if raw else "%s"), [row])
        if "django" in libraries and hasattr(connection, "cursor"):
            with connection.cursor() as cursor:
                return cursor.execute(self._table.insert("%s"), [row])
        raise InvalidInput(
            f"`connection` is of type {kind.__name__}; give the psycopg 3, SQLAlchemy or Django "
            "connection, or the SQLAlchemy session, that has the transaction"
        )

    def _insert_with_sqlalchemy(self, connection: Any, row: str) -> object:
        from sqlalchemy import exc, text

        statement = text(self._table.insert(":event"))
        try:
            return connection.execute(statement, {"event": row})
        except exc.UnboundExecutionError:
            bind = {"bind": self._bind(connection)}
            return connection.execute(statement, {"event": row}, bind_arguments=bind)

    def _bind(self, session: Any) -> object:
        """For a session with no default bind: its PostgreSQL database that has the table."""
        from sqlalchemy import func, select

        binds = session.binds if hasattr(session, "binds") else session._Session__binds  # 2.0
        found = [
            each for each in dict.fromkeys(binds.values()) if each.dialect.name == "postgresql"
        ]
        if len(found) > 1:
            has_table = select(func.to_regclass(self._table.quoted).is_not(None))
            found = [x for x in found if session.scalar(has_table, bind_arguments={"bind": x})]
        if len(found) != 1:
            raise InvalidInput(
                f"the session has no default bind, and {len(found)} of its binds have the table "
                f"{self._table.quoted}; give the connection that has the transaction, as in "
                '`session.connection(bind_arguments={"mapper": Order})`'
            )
        return found[0]


async def _after(written: Awaitable[object], id: str) -> str:
    await written
    return id
