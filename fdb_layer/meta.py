"""Rows about the database as a whole: its format, its status and its cursors."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.messages import pack
from fairlane.schemas.stamps import Cursor, Cursors, Fingerprint, PartitionCursors
from fairlane.schemas.topology import Topology

_MAX_CURSORS = 100_000

# Values of the format row.
CURRENT = b"%d" % layout.FORMAT_VERSION
MIGRATING = b"+" + CURRENT


class Status(Struct, frozen=True, omit_defaults=True):
    ready: bool = False  # False while a replay fills it
    directory: bool = False  # whether it holds every assignment
    prepared_ms: int = 0
    snapshot_started_ms: int = 0
    snapshot_done_ms: int = 0  # the start of the last one that was finished
    rebuilt_ms: int = 0  # when a replay last filled it
    snapshot_held_ms: int | None = None  # of the oldest held event in a snapshot of format 1
    setback_ms: int = 0  # when it was last found out of step with its log

    @property
    def lacks_snapshot(self) -> bool:
        """Whether the database may have something that a replay would not find in the log."""
        return self.setback_ms >= max(1, self.snapshot_done_ms)


class _CursorRow(Struct, array_like=True):
    """It begins as a `Cursor` does, so whoever needs only the lowest reads it as one."""

    offset: int
    index: int
    time_ms: int
    all: PartitionCursors | None = None  # while accounts are behind
    last: Fingerprint | None = None


_decode_cursor_row = msgspec.msgpack.Decoder(_CursorRow).decode
_decode_status = msgspec.msgpack.Decoder(Status).decode
_decode_topology = msgspec.msgpack.Decoder(Topology).decode
decode_cursor = msgspec.msgpack.Decoder(Cursor).decode


def read_status(tx: Transaction, database: str) -> Status | None:
    """None for an empty database."""
    version, status = tx.get_many([layout.FORMAT, layout.STATUS], snapshot=True)
    return status_in(version, status, database)


def status_in(version: bytes | None, status: bytes | None, database: str) -> Status | None:
    check_format(version, database)
    return _decode_status(status) if status else None


def check_format(version: bytes | None, database: str) -> None:
    if version is None or version == CURRENT:
        return
    check_not_newer(version, database)
    if version == MIGRATING:
        raise Unavailable(
            f"database `{database}` is being migrated to format version {layout.FORMAT_VERSION}; "
            "if that was cut off, run `fairlane init` again"
        )
    raise Unavailable(
        f"database `{database}` has format version {int(version)}; "
        f"run `fairlane init` to migrate it to version {layout.FORMAT_VERSION}"
    )


def check_not_newer(version: bytes | None, database: str) -> None:
    if version is not None and int(version) > layout.FORMAT_VERSION:
        raise Refused(
            f"database `{database}` has format version {int(version)}, and this release reads up "
            f"to version {layout.FORMAT_VERSION}; upgrade Fairlane"
        )


def require_ready(tx: Transaction, database: str) -> Status:
    status = read_status(tx, database)
    if status is None:
        raise Unavailable(
            f"database `{database}` is empty; run `fairlane init`, or "
            f"`fairlane replay --into {database}` if it has lost its data"
        )
    if not status.ready:
        raise Unavailable(f"database `{database}` waits for `fairlane replay` to finish")
    return status


def update_status(tx: Transaction, database: str, **changes: object) -> Status:
    tx.conflict(layout.STATUS)
    old = read_status(tx, database)
    if old is None:
        tx.set(layout.FORMAT, CURRENT)
    status = replace(old or Status(), **changes)
    tx.set(layout.STATUS, pack(status))
    return status


def read_topology(tx: Transaction) -> Topology | None:
    value = tx.get(layout.TOPOLOGY)
    return _decode_topology(value) if value else None


def read_cursor(tx: Transaction, partition: bytes) -> Cursor:
    value = tx.get(layout.CURSORS + partition)
    return decode_cursor(value) if value else Cursor()


def write_cursor(tx: Transaction, partition: bytes, cursor: Cursor) -> None:
    """If accounts were behind, the other accounts' events from here on are applied again."""
    tx.set(layout.CURSORS + partition, pack(cursor))


def read_cursors(tx: Transaction) -> Cursors:
    return {key[len(layout.CURSORS) :]: decode_cursor(value) for key, value in cursor_rows(tx)}


def cursor_rows(tx: Transaction) -> list[Row]:
    return tx.scan(layout.under(layout.CURSORS, _MAX_CURSORS), snapshot=True)


def read_partitions(tx: Transaction, partitions: Sequence[bytes]) -> list[PartitionCursors]:
    return list(map(_cursors_in, tx.get_many([layout.CURSORS + each for each in partitions])))


def read_all_partitions(tx: Transaction) -> dict[bytes, PartitionCursors]:
    return {key[len(layout.CURSORS) :]: _cursors_in(value) for key, value in cursor_rows(tx)}


def _cursors_in(value: bytes | None) -> PartitionCursors:
    row = _decode_cursor_row(value) if value else _CursorRow(0, 0, 0)
    return row.all or PartitionCursors(Cursor(row.offset, row.index, row.time_ms), last=row.last)


def write_partition(tx: Transaction, partition: bytes, cursors: PartitionCursors) -> None:
    low = cursors.lowest
    whole = cursors if cursors.behind else None
    row = _CursorRow(low.offset, low.index, low.time_ms, whole, cursors.last)
    tx.set(layout.CURSORS + partition, pack(row))
