"""Reading a database's copy of the defaults, which a process keeps until its version changes."""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.defaults import NO_DEFAULTS, Default, DefaultsTable

_ALL_ROWS = 1 << 20

_decode = msgspec.msgpack.Decoder(Default).decode


class DefaultsCache:
    """Safe to share between threads. A version is random, so none is ever seen twice."""

    def __init__(self) -> None:
        self._latest = b"", NO_DEFAULTS

    def at(self, version: bytes, tx: Transaction) -> DefaultsTable:
        """`version` is what this transaction has read, or empty if the database has none."""
        if not version:
            return NO_DEFAULTS
        known, table = self._latest
        if known != version:
            rows = tx.scan(layout.under(layout.DEFAULTS, _ALL_ROWS), snapshot=True)
            table = DefaultsTable(_decode(value) for _, value in rows)
            self._latest = version, table
        return table
