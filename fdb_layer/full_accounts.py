"""The owner's lists of accounts that have reached their `max_queued`, and of full mailboxes."""

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Transaction
from fairlane.schemas.flows import Full, FullMailbox, full_of

_decode = msgspec.msgpack.Decoder(tuple[str, int]).decode
_decode_mailbox = msgspec.msgpack.Decoder(FullMailbox).decode


def read_full(tx: Transaction) -> dict[bytes, tuple[str, int]]:
    """By each one's id, its name and its limit."""
    rows = tx.scan(layout.under(layout.FULL, 1 << 30), snapshot=True)
    return {key[len(layout.FULL) :]: _decode(value) for key, value in rows}


def full_accounts(database: Database, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> dict[str, int]:
    """Each one's limit, by its name."""
    return dict(database.engine.read(read_full, timeout=timeout).values())


def all_full(database: Database, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Full:
    """Its accounts and its mailboxes."""
    spans = [layout.under(space, 1 << 30) for space in (layout.FULL, layout.FULL_MAILBOXES)]
    accounts, mailboxes = database.engine.read(
        lambda tx: tx.scan_many(spans, snapshot=True), timeout=timeout
    )
    return full_of(
        dict(_decode(value) for _, value in accounts),
        [_decode_mailbox(value) for _, value in mailboxes],
    )
