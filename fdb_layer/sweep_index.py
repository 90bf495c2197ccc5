"""The index of what the sweeper may one day remove, in order of time.

An entry is the key of a record or a result, or starts with a scope's prefix. It only asks the
sweeper to look, so a repeated or outdated entry is harmless, and only the sweeper removes one.
The marker of an item needs none, since the sweeper also takes the oldest entries of `search/`.
"""

from collections import defaultdict

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.schemas.messages import pack

_ROW_ENTRIES = 500

# Entries that expire within the same twentieth of the dedupe window share a row.
_BUCKETS_PER_WINDOW = 20

decode_entries = msgspec.msgpack.Decoder(list[bytes]).decode


class SweepIndex:
    """Gathers one transaction's entries into as few rows as hold them."""

    def __init__(self, window_ms: int) -> None:
        self._bucket_ms = max(1, window_ms // _BUCKETS_PER_WINDOW)
        self._entries: dict[bytes, int] = {}

    def add(self, key: bytes, needed_until_ms: int) -> None:
        self._entries[key] = needed_until_ms

    def write(self, tx: Transaction, nonce: bytes) -> None:
        buckets: dict[int, dict[bytes, int]] = defaultdict(dict)
        for key, until_ms in self._entries.items():
            buckets[until_ms // self._bucket_ms][key] = until_ms
        for entries in buckets.values():
            write_entries(tx, layout.SWEEP_INDEX, entries, nonce)


def write_entries(tx: Transaction, prefix: bytes, entries: dict[bytes, int], nonce: bytes) -> None:
    """File them all under the latest of their times."""
    keys, name = list(entries), prefix + layout.time(max(0, *entries.values())) + nonce
    for number, start in enumerate(range(0, len(keys), _ROW_ENTRIES)):
        tx.set(name + number.to_bytes(2), pack(keys[start : start + _ROW_ENTRIES]))
