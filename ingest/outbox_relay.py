"""Publishes the rows of an application's outbox table, and deletes them. Needs psycopg."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from fairlane.ingest.outbox_table import OutboxTable, event_in
from fairlane.ingest.publisher import Publisher
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import Enqueue
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_RECORD_BYTES

logger = logging.getLogger(__name__)

# Finds the rows that were written with no NOTIFY.
_POLL_SECONDS = 1.0
# PostgreSQL ends the session of a relay that is frozen in its turn, so that another can go on.
_TURN_MS = 30_000
_LOCK_CLASS = 0x464C4F42  # keeps our advisory locks apart from the application's
_CONNECTION_DEFAULTS = {
    "application_name": "fairlane outbox",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "tcp_user_timeout": 30_000,
}

_Row = tuple[int, UUID, bytes | None]  # its number, id and event


class OutboxRelay:
    """A row is deleted only once the log has it, and its id makes a second publish harmless.

    Relays take turns, so that rows reach the log in the order in which they were committed.
    """

    def __init__(self, url: str, table: OutboxTable, publisher: Publisher) -> None:
        try:
            settings: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # its message may quote the password
            raise InvalidInput(
                "the database's URL is malformed; write it as postgresql://USER@HOST:PORT/DATABASE"
            ) from None
        self._conninfo = make_conninfo(**settings)
        self._table = table
        self._publisher = publisher
        self._connection: psycopg.Connection[Any] | None = None

    def step(self, wait: float = _POLL_SECONDS) -> int:
        """Relay one batch and return its size. If there is none, wait for a commit."""
        try:
            connection = self._connection or self._connect()
            count = self._relay(connection)
            # This also empties psycopg's list of the notifications that came meanwhile.
            list(connection.notifies(timeout=0 if count else wait, stop_after=1))
        except psycopg.Error as error:
            self.close()
            reason = error.diag.message_primary or " ".join(str(error).split())
            if isinstance(error, psycopg.ProgrammingError):
                raise Refused(f"cannot use the table {self._table.quoted}: {reason}") from None
            raise Unavailable(f"PostgreSQL: {reason}") from None
        except Refused:
            self.close()
            raise
        return count

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self) -> psycopg.Connection[Any]:
        # This cursor sends a statement as one message. The limit on a turn does not run between
        # the several messages of the usual one.
        self._connection = connection = psycopg.connect(
            self._conninfo, autocommit=True, cursor_factory=psycopg.ClientCursor
        )
        # Whatever the database's default, a turn must see what the last turn deleted.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection.execute(f"""
            SET idle_in_transaction_session_timeout = {_TURN_MS};
            SET tcp_user_timeout = {_TURN_MS};
            SET synchronous_commit = on;
            SELECT set_config(
                'client_encoding', replace(getdatabaseencoding(), 'SQL_ASCII', 'UTF8'), false
            );
        """)
        connection.execute(self._table.listen)
        with self._turn(connection):
            self._refuse_namesakes(connection)
            # Even with IF NOT EXISTS, creating needs rights that relaying does not.
            found = connection.execute("SELECT to_regclass(%s)", [self._table.quoted]).fetchone()
            if found == (None,):
                connection.execute(self._table.create)
                logger.info("created the table %s", self._table.quoted)
        logger.info("relaying the table %s", self._table.quoted)
        return connection

    @contextmanager
    def _turn(self, connection: psycopg.Connection[Any]) -> Iterator[None]:
        """Replies in a turn must be small: PostgreSQL ends no session that it is sending to."""
        with connection.transaction():
            lock = f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, hashtext(%s))"
            connection.execute(lock, [self._table.channel])
            yield

    def _refuse_namesakes(self, connection: psycopg.Connection[Any]) -> None:
        """Another schema's table may be the application's, or another installation's."""
        if self._table.has_schema:
            return
        tables = connection.execute(self._table.namesakes).fetchall()
        if not all(in_use for in_use, _ in tables):
            choices = " or ".join(f"`--table {name}`" for _, name in tables[:5])
            raise Refused(
                f"the application's search_path may lead to another {self._table.quoted} than "
                f"the relay's; name the table that it writes to, with {choices}"
            )

    def _relay(self, connection: psycopg.Connection[Any]) -> int:
        # A row can be visible before it is durable. Locking it is a write, so this commit waits
        # for the disk, and the row's own commit lies before this one in PostgreSQL's log.
        with self._turn(connection):
            versions = dict(connection.execute(self._table.lock_oldest).fetchall())
            if not versions:
                self._refuse_namesakes(connection)  # a migration may have made one since
                return 0
        rows = self._read(connection, list(versions))
        with self._turn(connection):
            # Between the turns, a row may have been relayed by another relay, or edited.
            locked = dict(connection.execute(self._table.lock, [list(versions)]).fetchall())
            self._publish(connection, [x for x in rows if locked.get(x[0]) == versions[x[0]]])
        return len(versions)

    def _read(self, connection: psycopg.Connection[Any], numbers: list[int]) -> list[_Row]:
        cursor = psycopg.Cursor[Any](connection)
        return cursor.execute(self._table.read, [numbers], binary=True).fetchall()

    def _publish(self, connection: psycopg.Connection[Any], rows: list[_Row]) -> None:
        events: dict[int, Enqueue] = {}
        encoding = connection.info.encoding
        for number, id, stored in rows:
            try:
                events[number] = self._parse(id, stored, encoding)
            except (InvalidInput, UnicodeDecodeError) as error:
                # The reason may quote a character that the database's encoding lacks, or a NUL.
                reason = ascii(str(error))[1:-1][:MAX_ERROR_CHARS]
                connection.execute(self._table.set_aside, [reason, number])
                logger.warning("set aside row %d of %s: %s", number, self._table.quoted, reason)
        if events:
            self._publisher.publish(list(events.values()), bulk=False, accepted=True)
            connection.execute(self._table.delete, [list(events)])

    def _parse(self, id: UUID, stored: bytes | None, encoding: str) -> Enqueue:
        if stored is None:
            raise InvalidInput(f"the event is over {MAX_RECORD_BYTES} bytes")
        event = parse_event(event_in(stored.decode(encoding)))
        if not isinstance(event, Enqueue):
            raise InvalidInput("the outbox takes only enqueues, which are safe to publish twice")
        self._publisher.check(event)
        event.id = event.id or id.hex
        return event
