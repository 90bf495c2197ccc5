"""The SQL of the outbox table, which is in the application's PostgreSQL database."""

import re

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.limits import MAX_RECORD_BYTES

DEFAULT_TABLE = "fairlane_outbox"
BATCH_ROWS = 1_000

_BATCH_BYTES = 8 << 20
# PostgreSQL cuts a name at 63 bytes, and the index's name adds a suffix to the table's.
_NAME = re.compile(r"(?:[a-z_][a-z0-9_]{0,62}\.)?([a-z_][a-z0-9_]{0,54})")


class OutboxTable:
    def __init__(self, name: str) -> None:
        if not (match := _NAME.fullmatch(name)):
            raise InvalidInput(
                f"`{name[:100]}` cannot name the outbox table; use at most 55 lower-case letters, "
                "digits and underscores, after a schema and a dot if you like"
            )
        self.channel = match[1]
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
        # Rows are deleted, and no position is kept, so a row that commits late is still found.
        # An event that no record could hold comes as NULL.
        self.oldest = f"""
            SELECT number, id, CASE WHEN size <= {MAX_RECORD_BYTES} THEN event END
            FROM (
                SELECT *, sum(size) OVER (ORDER BY number) - size AS bytes_before
                FROM (
                    SELECT number, id, event, octet_length(event) AS size FROM {table}
                    WHERE error IS NULL ORDER BY number LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED
                ) AS oldest
            ) AS sized
            WHERE bytes_before < {_BATCH_BYTES} ORDER BY number
        """
        self.delete = f"DELETE FROM {table} WHERE number = ANY(%s::bigint[])"
        self.set_aside = f"UPDATE {table} SET error = %s WHERE number = %s"

    def insert(self, placeholder: str) -> str:
        """PostgreSQL sends the notification only when the transaction commits."""
        return (
            f"WITH added AS (INSERT INTO {self.quoted} (event) VALUES ({placeholder})) "
            f"SELECT pg_notify('{self.channel}', '')"
        )
