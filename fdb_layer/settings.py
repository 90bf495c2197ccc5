"""The rows of a scope: an account, environment, function, key or total limit."""

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span, Transaction
from fairlane.schemas.defaults import NOTHING_INHERITED, Inherited
from fairlane.schemas.messages import Rules
from fairlane.schemas.settings import Bucket, Configured, Settings, settings_of

decode_configured = msgspec.msgpack.Decoder(Configured).decode
decode_bucket = msgspec.msgpack.Decoder(Bucket | None).decode

Fields = dict[bytes, bytes]

# More than any scope has fields, so that one read gets them and the first of a queue's items.
SCOPE_ROWS = 10


def scope_span(node: bytes) -> Span:
    return layout.under(layout.scope_prefix(node), SCOPE_ROWS)


def fields_in(node: bytes, rows: Iterable[Row]) -> Fields:
    size = len(node) + 2
    return {key[-1:]: value for key, value in rows if len(key) == size}


@lru_cache(maxsize=4096)
def settings_in(value: bytes | None, inherited: Inherited = NOTHING_INHERITED) -> Settings:
    if not value:
        return inherited.settings
    return settings_of(inherited.values | decode_configured(value).values())


def rules_in(row: Row) -> Rules | None:
    """What one field of a scope says, if it is one that travels."""
    key, value = row
    node, field = key[1:-1], key[-1:]
    if field == layout.SETTINGS:
        return Rules(node, decode_configured(value))
    bucket = decode_bucket(value) if field == layout.BUCKET else None
    return Rules(node, bucket=bucket) if bucket else None


def add_backlog(tx: Transaction, node: bytes, filed: int, dead: int) -> None:
    """To an account's or a function's counters. The third counts changes, for the audit."""
    tx.add(layout.scope_prefix(node) + layout.BACKLOG, layout.counters(filed, dead, 1), 24)


def rules_of(node: bytes, fields: Fields) -> Rules:
    configured, bucket = fields.get(layout.SETTINGS), fields.get(layout.BUCKET)
    return Rules(
        node,
        decode_configured(configured) if configured else None,
        decode_bucket(bucket) if bucket else None,
    )
