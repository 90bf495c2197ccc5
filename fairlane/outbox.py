"""Enqueueing inside the application's own PostgreSQL transaction."""

import inspect
import secrets
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol, overload

from fairlane.ingest.encoding import to_event
from fairlane.ingest.outbox_table import DEFAULT_TABLE, OutboxTable
from fairlane.runtime.tracing import current_traceparent
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.events import Event

__all__ = ["Outbox"]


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
    def enqueue(
        self,
        connection: _AsyncConnection,
        account: str,
        function: str,
        data: Any = None,
        **options: Any,
    ) -> Awaitable[str]: ...

    @overload
    def enqueue(
        self, connection: object, account: str, function: str, data: Any = None, **options: Any
    ) -> str: ...

    def enqueue(
        self, connection: object, account: str, function: str, data: Any = None, **options: Any
    ) -> str | Awaitable[str]:
        """Add an item if the connection's transaction commits, and return its id.

        `connection` is psycopg's, SQLAlchemy's (or a session) or Django's. With an async one,
        await the call. `options` are those of `Producer.enqueue`. InvalidInput is raised before
        any statement is sent, so the transaction can go on.
        """
        fields = options | {"type": "enqueue", "account": account, "function": function}
        if fields.get("id") is None:
            fields["id"] = secrets.token_hex(16)
        fields.setdefault("traceparent", current_traceparent())
        written = self._insert(connection, to_event(fields | {"data": data}))
        return _after(written, fields["id"]) if inspect.isawaitable(written) else fields["id"]

    def _insert(self, connection: Any, event: Event) -> object:
        row = encode_event(event).decode()
        kind = type(connection)
        libraries = {each.__module__.partition(".")[0] for each in kind.__mro__}
        if "sqlalchemy" in libraries and hasattr(connection, "execute"):
            from sqlalchemy import text

            return connection.execute(text(self._table.insert(":event")), {"event": row})
        if "psycopg" in libraries and hasattr(connection, "execute"):
            return connection.execute(self._table.insert("%s"), [row])
        if "django" in libraries and hasattr(connection, "cursor"):
            with connection.cursor() as cursor:
                return cursor.execute(self._table.insert("%s"), [row])
        raise InvalidInput(
            f"`connection` is of type {kind.__name__}; give the psycopg 3, SQLAlchemy or Django "
            "connection, or the SQLAlchemy session, that has the transaction"
        )


async def _after(written: Awaitable[object], id: str) -> str:
    await written
    return id
