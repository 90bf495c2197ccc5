"""The list of accounts that have reached their `max_queued`, which the owner keeps."""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Transaction

_decode = msgspec.msgpack.Decoder(tuple[str, int]).decode


def read_full(tx: Transaction) -> dict[bytes, tuple[str, int]]:
    """By each one's id, its name and its limit."""
    rows = tx.scan(layout.under(layout.FULL, 1 << 30), snapshot=True)
    return {key[len(layout.FULL) :]: _decode(value) for key, value in rows}


def full_accounts(database: Database, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> dict[str, int]:
    """Each one's limit, by its name."""
    return dict(database.engine.read(read_full, timeout=timeout).values())
