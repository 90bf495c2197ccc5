"""The SQL of the outbox table, which is in the application's PostgreSQL database."""

import json
import re

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.limits import MAX_RECORD_BYTES

DEFAULT_TABLE = "fairlane_outbox"
BATCH_ROWS = 1_000

_BATCH_BYTES = 8 << 20
_ROW_BYTES = 3 * MAX_RECORD_BYTES  # escapes make text up to three times as long
# PostgreSQL cuts a name at 63 bytes, and the index's name adds a suffix to the table's.
_NAME = re.compile(r"(?:[a-z_][a-z0-9_]{0,62}\.)?([a-z_][a-z0-9_]{0,54})")
# A run of escapes beyond ASCII. An escaped backslash is matched too, so that it starts no escape.
_ESCAPES = re.compile(r"\\\\|((?:\\u(?!00[0-7])[0-9a-fA-F]{4})+)")


def event_in(row: str) -> bytes:
    """A row's JSON in UTF-8, without the escapes that a database in another encoding needs.

    The limits on size count UTF-8, so an event that fits would not fit with its escapes.
    """
    plain = _ESCAPES.sub(lambda run: json.loads(f'"{run[1]}"') if run[1] else run[0], row)
    return plain.encode(errors="backslashreplace")  # half of a pair stays an escape


class OutboxTable:
    def __init__(self, name: str) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise InvalidInput(
                f"`{name[:100]}` cannot name the outbox table; use at most 55 lower-case letters, "
                "digits and underscores, after a schema and a dot if you like"
            )
        self.channel = match[1]
        self.has_schema = "." in name
        self.quoted = table = ".".join(f'"{part}"' for part in name.split("."))
        self.create = (
            f"CREATE TABLE IF NOT EXISTS {table} (\n"
            "    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,\n"
            "    id uuid NOT NULL DEFAULT gen_random_uuid(),\n"
            "    created timestamptz NOT NULL DEFAULT now(),\n"
            "    event text NOT NULL,\n"
            "    error text\n"
            ");\n"
            f'CREATE INDEX IF NOT EXISTS "{self.channel}_waiting" ON {table} (number)\n'
            "    WHERE error IS NULL;\n"
        )
        self.listen = f'LISTEN "{self.channel}"'
        # Each table of this name, and whether it is the one that this session would use.
        self.namesakes = f"""
            SELECT pg_table_is_visible(oid), relnamespace::regnamespace || '.' || relname
            FROM pg_class WHERE relname = '{self.channel}' AND relpersistence <> 't' ORDER BY 2
        """
        # Rows are deleted, and no position is kept, so a row that commits late is still found.
        # A row's version is the transaction that last wrote it.
        self.lock_oldest = f"""
            SELECT number, version
            FROM (
                SELECT *, sum(size) OVER (ORDER BY number) - size AS bytes_before
                FROM (
                    SELECT number, xmin AS version, octet_length(event) AS size FROM {table}
                    WHERE error IS NULL ORDER BY number LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED
                ) AS oldest
            ) AS sized
            WHERE bytes_before < {_BATCH_BYTES}
        """
        listed = f"FROM {table} WHERE number = ANY(%s::bigint[])"
        # As stored, so that a byte which is no character fails its row and not the whole query.
        # An event that no record could hold comes as NULL.
        self.read = f"""
            SELECT number, id, CASE WHEN octet_length(event) <= {_ROW_BYTES}
                THEN convert_to(event, getdatabaseencoding()) END
            {listed} ORDER BY number
        """
        self.lock = f"SELECT number, xmin {listed} FOR UPDATE SKIP LOCKED"
        self.delete = f"DELETE {listed}"
        self.set_aside = f"UPDATE {table} SET error = %s WHERE number = %s"

    def insert(self, placeholder: str) -> str:
        """PostgreSQL sends the notification only when the transaction commits."""
        return (
            f"WITH added AS (INSERT INTO {self.quoted} (event) VALUES ({placeholder})) "
            f"SELECT pg_notify('{self.channel}', '')"
        )
