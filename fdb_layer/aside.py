"""Accounts that are set aside because their work made a round fail, and what is kept for them."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.errors import Refused
from fairlane.schemas.messages import pack

RESULT, ARRIVAL = b"\x00", b"\x01"  # what is kept, in the order in which it is applied

LONGEST_RETRY_MS = 600_000

_MOST_ROWS = 1 << 16


class Fault(Struct, frozen=True, array_like=True):
    account: str  # its id in hex, if its name cannot be read
    error: str
    retry_ms: int
    unreadable: bool = False  # whether the cause is a row that cannot be decoded

    @property
    def text(self) -> str:
        return (
            f"Account `{self.account}` is set aside, because scheduling it failed ({self.error}). "
            "Its events and results are kept, and it is tried again. Run `fairlane check --repair`."
        )


_decode = msgspec.msgpack.Decoder(Fault).decode


def read_faults(tx: Transaction, account: bytes = b"") -> dict[bytes, Fault]:
    rows = tx.scan(layout.under(layout.ASIDE + account, _MOST_ROWS), snapshot=True)
    return {key[1:]: _decode(value) for key, value in rows}


def write_fault(tx: Transaction, account: bytes, fault: Fault) -> None:
    tx.set(layout.ASIDE + account, pack(fault))


def retry_all(tx: Transaction) -> None:
    """As soon as the owner has loaded the database again."""
    for account, fault in read_faults(tx).items():
        write_fault(tx, account, replace(fault, retry_ms=0))


def keep(tx: Transaction, account: bytes, kind: bytes, name: bytes, value: bytes) -> None:
    """It replaces what was kept under that name."""
    prefix = layout.KEPT + account + kind + name
    tx.clear_range(prefix, layout.end_of(prefix))
    for chunk, start in enumerate(range(0, len(value), layout.CHUNK_BYTES)):
        tx.set(prefix + chunk.to_bytes(2), value[start : start + layout.CHUNK_BYTES])


def is_kept(tx: Transaction, account: bytes, kind: bytes, name: bytes = b"") -> bool:
    return bool(tx.scan(layout.under(layout.KEPT + account + kind + name, 1), snapshot=True))


def take_kept(tx: Transaction, account: bytes) -> tuple[bytes, bytes, bytes] | None:
    """Remove the first, and return its kind, name and value."""
    if not (rows := tx.scan(layout.under(layout.KEPT + account, 1))):
        return None
    prefix, start = rows[0][0][:-2], 1 + layout.ACCOUNT_BYTES
    if len(rows[0][1]) == layout.CHUNK_BYTES:
        rows = tx.scan(layout.under(prefix, _MOST_ROWS))
    tx.clear_range(layout.KEPT + account, layout.after(rows[-1][0]))
    return prefix[start : start + 1], prefix[start + 1 :], b"".join(value for _, value in rows)


def unreadable_faults(tx: Transaction) -> list[Fault]:
    return [fault for fault in read_faults(tx).values() if fault.unreadable]


def require_readable(tx: Transaction) -> None:
    """A snapshot would replace the last one from which a damaged row can be restored."""
    for fault in unreadable_faults(tx):
        raise Refused(f"a snapshot would leave out a row that cannot be read. {fault.text}")
