"""What a database keeps to tell when it or its log has gone back, and to say so afterwards."""

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import require_ready, update_status
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.messages import pack

_KEPT = 20


class Serials(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's serial is its time, raised if need be so that no two are the same.

    The log's latest lies from `confirmed` to `issued`, unless one of the two has gone back.
    """

    issued: int = 0
    confirmed: int = 0
    confirmed_ms: int = 0  # when; serials stay ahead of a clock that has been set back
    copied_ms: int | None = None  # set while this is an older copy that has yet to catch up


class Setback(Struct, array_like=True):
    at_ms: int
    text: str


_decode_serials = msgspec.msgpack.Decoder(Serials).decode
_decode_setbacks = msgspec.msgpack.Decoder(list[Setback]).decode


def read_serials(tx: Transaction) -> Serials:
    value = tx.get(layout.SERIALS)
    return _decode_serials(value) if value else Serials()


def write_serials(tx: Transaction, serials: Serials) -> None:
    tx.set(layout.SERIALS, pack(serials))


def require_caught_up(tx: Transaction, database: str) -> None:
    if read_serials(tx).copied_ms is not None:
        raise Unavailable(
            f"database `{database}` is an older copy that has not caught up with its log; "
            "`fairlane doctor` says what it needs"
        )


def read_setbacks(tx: Transaction) -> list[Setback]:
    value = tx.get(layout.SETBACKS)
    return _decode_setbacks(value) if value else []


def ask_for_snapshot(unit: UnitOfWork) -> int:
    """A replay needs one from after a setback. Return the setback's time."""
    status = require_ready(unit.tx, unit.database.name)
    at_ms = max(unit.now_ms, status.setback_ms + 1, status.snapshot_started_ms)
    update_status(unit.tx, unit.database.name, setback_ms=at_ms)
    return at_ms


def note_setback(unit: UnitOfWork, text: str) -> None:
    """Keep it for the operator."""
    setbacks = [*read_setbacks(unit.tx), Setback(ask_for_snapshot(unit), text)]
    unit.tx.set(layout.SETBACKS, pack(setbacks[-_KEPT:]))
