"""Looks for what is left of an account, in every key and value."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span

SECRET = "s3cret"


def traces(engines, account):
    """Rows with the account's name or SECRET, or under its digest, but for the erase's stamp."""
    node = layout.account_id(account)
    return [
        (name, key, value[:200])
        for name, engine in engines.items()
        for key, value in engine.read(lambda tx: tx.scan(Span(b"", b"\xff", 1 << 20)))
        if any(word.encode() in key + value for word in (account, SECRET))
        or (key[1:].startswith(node) and key != layout.ACCOUNTS + node + layout.ERASED)
    ]
